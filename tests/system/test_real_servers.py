import numpy as np
import pytest
from real_servers import find_free_ports, find_server_python, start_server
from victims import get_outcomes

from fissure.engine import ServerError, evaluate, verify

SERVER_OPTIONS = {"mlserver": {"input": "pixels:FP32:N,3,8,10"}, "triton": {}}
OPTIONS = {"preprocess": "unit", "eps": "3/255", "budget": 100}


@pytest.fixture(params=SERVER_OPTIONS)
def server(request):
    if not (find_server_python(request.param) / ".ready").exists():
        pytest.skip(f"{request.param} is not installed; run `make servers`")
    return request.param


def test_server_results_match_local_results_across_restart(server, small_run):
    local_run, ports = small_run.run(out=small_run.directory / "local"), find_free_ports(3)
    options = OPTIONS | SERVER_OPTIONS[server] | {"out": small_run.output_directory}
    with (
        start_server(server, small_run.model, ports=ports) as url,
        pytest.raises(ServerError, match="cap of 300"),
    ):
        evaluate(url, small_run.data, max_queries=300, **options)
    with pytest.raises(ServerError, match="cannot be reached"):
        evaluate(url, small_run.data, **options)
    with start_server(server, small_run.model, ports=ports):
        remote_run = evaluate(url, small_run.data, **options)
        assert verify(remote_run, url).passed
    assert remote_run.results == local_run.results and 0 < local_run.summary["fooled"] < 30
    assert small_run.read_adversarial_images() == small_run.read_adversarial_images(local_run.directory)
    assert remote_run.summary["preflight"]["facts"]["server"].startswith(
        "JSON" if SERVER_OPTIONS[server] else "binary"
    )


def test_top_k_name_server_matches_local_predictions(server, small_run):
    label_names = np.char.add("Kind ", small_run.labels.astype(str))
    with start_server(server, small_run.model, top_k=2) as url:
        remote_run = evaluate(url, small_run.data, labels=label_names, **OPTIONS | SERVER_OPTIONS[server])
    local_run = small_run.run()
    assert [remote_run.get_class_name(result.prediction).lower() for result in remote_run.results] == [
        f"kind {result.prediction}" for result in local_run.results
    ]
    assert [result[1] for result in get_outcomes(remote_run)] == [
        result.status for result in local_run.results
    ]
