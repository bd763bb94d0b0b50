"""Start-up and shutdown of the inference servers that `make servers` installs."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import urllib3
from run_fixture import restore_sigint

SUPPORT_DIRECTORY = Path(__file__).parent


def find_server_python(server):
    return SUPPORT_DIRECTORY.parents[1] / f".venv-{server}"


def find_free_ports(port_count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(port_count)
        ]


@contextmanager
def start_server(server, model, top_k=0, ports=None):
    """Start `server` on loopback with `model`, and yield the model's URL."""
    ports, bin_directory = ports or find_free_ports(3), find_server_python(server) / "bin"
    url = f"http://127.0.0.1:{ports[0]}/v2/models/victim"
    command = [
        bin_directory / "python",
        SUPPORT_DIRECTORY / "servers" / f"run_{server}.py",
        Path(model).absolute(),
        top_k,
        *ports,
    ]
    with tempfile.TemporaryDirectory() as directory, (Path(directory) / "log").open("w") as log:
        environment = {"PATH": f"{bin_directory}:{os.environ['PATH']}", "HOME": directory}
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=directory,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=restore_sigint,
        )
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(url):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.1)
            yield url
        finally:
            process.send_signal(signal.SIGINT)  # Triton has its own process group, which only it can stop
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(url):
    try:
        return urllib3.request("GET", f"{url}/ready", retries=False, timeout=2).status == 200
    except urllib3.exceptions.HTTPError:
        return False
