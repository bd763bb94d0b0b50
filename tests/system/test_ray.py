"""Each cluster has a separate driver process, because Ray reads its settings once per process."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
from real_servers import find_free_ports
from run_fixture import RunFixture

from fissure.engine import InputError, evaluate

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the ray extra is not installed")


def test_two_nodes_match_single_process_results_after_node_failure(tmp_path):
    script = Path(__file__).parents[1].joinpath("support", "check_ray_cluster.py")
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "An actor was lost" in process.stderr and "all checked" in process.stdout


def test_local_cluster_binds_to_loopback_and_cleans_up(tmp_path):
    from ray.thirdparty_files import psutil

    run_fixture, home_directory = RunFixture(tmp_path, 600), tmp_path / "home"
    home_directory.mkdir()
    process = run_fixture.start_process(
        "--ray", "local", "--json", env=os.environ | {"HOME": str(home_directory)}
    )
    # Sampled for the whole run, because a single sample can fall after the cluster's shutdown.
    children, listen_addresses = set(), set()
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                children.add(child)
                listeners = [socket for socket in child.net_connections() if socket.status == "LISTEN"]
                listen_addresses |= {socket.laddr.ip.removeprefix("::ffff:") for socket in listeners}
        time.sleep(0.1)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert listen_addresses == {"127.0.0.1"} and json.loads(stdout)["actors"] >= 1
    assert not psutil.wait_procs(children, timeout=30)[1] and not list(home_directory.rglob("auth_token"))
    run_fixture.assert_resumes()


def test_ray_with_callable_model_raises_input_error(small_run):
    with pytest.raises(InputError, match=r"--ray needs an \.onnx file"):
        evaluate(small_run.victim, small_run.data, ray="local")


def test_process_can_start_cluster_twice(small_run):
    model, data = str(small_run.model), str(small_run.data)
    call_source = f"evaluate({model!r}, {data!r}, preprocess='unit', budget=5, ray='local')"
    program = f"from fissure.engine import evaluate; assert {call_source}.results == {call_source}.results"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_local_cluster_ignores_earlier_import_and_uv_parent(tmp_path):
    program = """
import ray
from ray._private import ray_constants
from ray._private.runtime_env import uv_runtime_env_hook
from fissure.engine.cluster.connection import connect_to_cluster

uv_runtime_env_hook._get_uv_run_cmdline = lambda: ["uv", "run", "python"]
with connect_to_cluster("local"):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
    assert not ray.get_runtime_context().runtime_env.get("working_dir")
assert ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
"""
    environment = os.environ | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=environment)
    assert not list(tmp_path.rglob("auth_token"))


def test_closed_port_exits_2_with_connection_refused(small_run):
    process = small_run.start_process(
        "--ray", f"127.0.0.1:{find_free_ports(1)[0]}", env=os.environ | {"RAY_AUTH_TOKEN": "none"}
    )
    assert "Connection refused" in process.communicate(timeout=100)[1] and process.returncode == 2


@pytest.mark.parametrize("error_name", ["RayActorError", "NodeDiedError", "ObjectLostError"])
def test_lost_response_requeues_images_and_restarts_actor(monkeypatch, error_name):
    ray = pytest.importorskip("ray")
    driver = importlib.import_module("fissure.engine.cluster.driver")
    error_class = getattr(ray.exceptions, error_name)
    error = error_class.__new__(error_class)
    monkeypatch.setattr(ray, "get", Mock(side_effect=error))
    actor = driver.ActorHandle(Mock(), Mock(), Mock(), driver.ActorResponse(), {3: [3], 5: [5]})
    cluster, queue = Mock(actors=[actor]), MagicMock()
    driver.Dispatcher(cluster, 0, None, queue, 2, Mock(), Mock())._handle_response(actor)
    assert [call.args for call in queue.requeue.call_args_list] == [((3,),), ((5,),)]
    cluster.restart_actor.assert_called_once_with(actor, error)
