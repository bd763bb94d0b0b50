import json
import shutil
import signal
import ssl
import subprocess
import time

import numpy as np
import pytest
from devices import VARIANTS, get_attack_options
from mock_server import Handler, MockServer, create_error_responder
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import InputError, ServerError, evaluate, inspect, load_run, verify
from fissure.engine.victim import throttle
from fissure.engine.victim.remote import client, tensors
from fissure.engine.victim.remote.outputs import OutputSelection, select_outputs

OPTIONS = {"preprocess": "unit", "eps": "3/255", "budget": 100}
SECRET = "s3cr3t-t0ken"
FAULTS = {
    "429": (create_error_responder(429), "returned HTTP 429"),
    "503": (create_error_responder(503), "returned HTTP 503"),
    "not ready": (create_error_responder(400, "Model is not ready"), "not ready"),
    "stall": (Handler.delay_response, "timed out after"),
    "trickle": (Handler.send_slowly, "timed out after"),
    "cut": (Handler.send_truncated_body, "closed the connection"),
    "hang-up": (Handler.drop_connection, "closed the connection"),
    "malformed": (Handler.send_malformed_body, "invalid response"),
    "wrong width": (Handler.send_wrong_class_count, "3 scores per image, expected 4|invalid response"),
    "wrong rows": (Handler.send_wrong_row_count, "invalid response"),
}


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(throttle, "_INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.delenv(client.TOKEN_VARIABLE, raising=False)


@pytest.fixture
def server(small_run):
    with MockServer(small_run.victim) as server:
        yield server


@pytest.fixture
def run_attack(server, small_run):
    return lambda **options: evaluate(
        server.url, small_run.data, **{"out": small_run.output_directory} | OPTIONS | options
    )


@pytest.fixture
def expected_results(small_run):
    return small_run.run(out=small_run.directory / "local").results


def test_remote_results_match_local_and_query_count_matches_server(
    run_attack, server, expected_results, caplog
):
    run = run_attack()
    assert run.results == expected_results
    assert count_reported_rows(run) == server.row_count
    assert (run.summary["other_queries"]["padding"], run.summary["other_queries"]["retried"]) == (0, 1)
    assert "sends the server 6,390 queries" in caplog.text


@pytest.mark.parametrize("fault", FAULTS)
def test_transient_fault_is_retried_and_counted_separately(run_attack, server, expected_results, fault):
    server.select_fault = lambda request_number, batch_size: (
        FAULTS[fault][0] if request_number in (8, 40, 41, 70) else None
    )
    run = run_attack(timeout=1 if fault in ("stall", "trickle") else 60)
    assert run.results == expected_results
    assert count_reported_rows(run) == server.row_count
    assert run.summary["other_queries"]["retried"] >= 5


@pytest.mark.parametrize("fault", FAULTS)
def test_persistent_fault_stops_run_and_resume_completes_it(
    run_attack, server, small_run, expected_results, fault
):
    server.select_fault = lambda request_number, batch_size: FAULTS[fault][0] if request_number > 90 else None
    with pytest.raises(ServerError, match=FAULTS[fault][1]) as error_info:
        run_attack(timeout=1 if fault in ("stall", "trickle") else 60, retries=1)
    assert (
        "\x1b" not in str(error_info.value)
        and load_run(small_run.output_directory).summary["verdict"] == "unfinished"
    )
    server.select_fault = lambda request_number, batch_size: None
    run = run_attack()
    assert run.results == expected_results
    assert count_reported_rows(run) == server.row_count and run.summary["other_queries"]["abandoned"] == 0


def test_nan_output_is_recorded_as_error(run_attack, server, expected_results):
    server.select_fault = lambda request_number, batch_size: (
        Handler.send_nan_scores if request_number in range(50, 60) else None
    )
    summary = run_attack().summary
    assert summary["errors"] > 0 and summary["verdict"] == "unfinished"
    assert run_attack().results == expected_results


@pytest.mark.parametrize(
    ("name", "parameters"), [row for row in VARIANTS if "hopeless" not in row[1]], ids=str
)
def test_every_attack_resumes_after_max_queries_without_repeating_queries(
    run_attack, server, small_run, name, parameters
):
    options = {"parameters": parameters, "budget": 40, "eps": "2/255", "limit": 6, "workers": 2}
    options |= get_attack_options(name, small_run.victim, small_run.directory)
    reference_run, stop_count = small_run.run(out=None, **options), 0
    while True:
        initial_row_count = server.row_count
        try:
            run = run_attack(max_queries=90, **options)
            break
        except ServerError:
            stop_count += 1
            assert server.row_count - initial_row_count <= 90 and stop_count < 20
    assert stop_count and get_outcomes(run) == get_outcomes(reference_run)
    assert count_reported_rows(run) == server.row_count and run.summary["other_queries"]["abandoned"] == 0


@pytest.mark.parametrize(
    "rejection", [create_error_responder(413), create_error_responder(400), Handler.drop_connection]
)
def test_batch_size_shrinks_after_rejection(run_attack, server, expected_results, rejection):
    server.select_fault = lambda request_number, batch_size: rejection if batch_size > 5 else None
    run = run_attack(workers=1)
    assert run.results == expected_results and count_reported_rows(run) == server.row_count
    assert sum(batch_size > 5 for batch_size in server.batch_sizes) <= 4


def test_max_batch_size_is_not_exceeded(run_attack, server):
    server.config = {"max_batch_size": 3}
    run_attack(workers=1, batch_size=20)
    assert max(server.batch_sizes) == 3


def test_max_rate_and_retry_after_are_respected(run_attack, server):
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(429, Retry_After="1") if request_number == 1 else None
    )
    run_attack(max_rate=200, limit=8)
    assert server.request_times[1] - server.request_times[0] >= 1
    assert (
        server.request_times[-1] - server.request_times[1]
        >= (sum(server.batch_sizes[1:]) - 2 * max(server.batch_sizes)) / 200
    )


def test_excessive_retry_after_stops_run(run_attack, server):
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(503, Retry_After="3600") if request_number > 60 else None
    )
    with pytest.raises(ServerError, match="Retry-After of 3,600 s"):
        run_attack()


def test_concurrent_requests_equal_worker_count(run_attack, server, small_run):
    in_flight, concurrency_samples = [], []

    def predict_slowly(batch):
        in_flight.append(None)
        concurrency_samples.append(len(in_flight))
        time.sleep(0.02)
        in_flight.pop()
        return small_run.victim(batch)

    server.predict = predict_slowly
    run_attack(workers=3, budget=10)
    assert max(concurrency_samples) == 3


def test_model_version_change_stops_run_and_prevents_resume(run_attack, server):
    server.select_fault = lambda request_number, batch_size: (
        setattr(server, "version", "2") if request_number == 80 else None
    )
    with pytest.raises(ServerError, match="from version '1'"):
        run_attack()
    with pytest.raises(InputError, match="Cannot resume"):
        run_attack()


@pytest.mark.parametrize(
    ("shape", "datatype", "flags"),
    [
        ((-1, 8, 10, 3), "UINT8", {}),
        ((4, 3, 8, 10), "FP16", {"preprocess": "unit"}),
        ((-1, -1, -1, 3), "FP64", {"preprocess": "byte"}),
    ],
)
def test_input_tensor_matches_server_metadata(small_run, shape, datatype, flags):
    def predict(batch):
        assert shape[0] in (-1, len(batch))
        return small_run.victim(batch.transpose(0, 3, 1, 2) / 255 if shape[-1] == 3 else batch)

    with MockServer(predict, shape, datatype) as server:
        run = evaluate(server.url + "/infer", small_run.data, eps="3/255", budget=100, **flags)
    assert get_outcomes(run) == get_outcomes(small_run.run()) and count_reported_rows(run) == server.row_count


def test_query_count_is_exact_after_failure_between_fixed_batches(small_run):
    options = OPTIONS | {"out": small_run.output_directory, "batch_size": 12, "workers": 1, "retries": 0}
    with MockServer(small_run.victim, (4, 3, 8, 10), "FP32") as server:
        for success_count in (60, 61, 62):
            last_ok_request = len(server.batch_sizes) + success_count
            server.select_fault = lambda request_number, batch_size, last_ok_request=last_ok_request: (
                create_error_responder(503) if request_number > last_ok_request else None
            )
            with pytest.raises(ServerError):
                evaluate(server.url, small_run.data, **options)
        assert count_reported_rows(load_run(small_run.output_directory)) == server.row_count


def test_output_without_batch_axis_is_ignored():
    outputs = {"logits": np.zeros((4, 10), np.float32), "version": np.array([1])}
    assert select_outputs(outputs, 4, None) == OutputSelection("logits", None, 10)


def test_server_without_metadata_requires_input_flag(run_attack, server, expected_results):
    server.metadata = {"inputs": []}
    with pytest.raises(InputError, match="pass --input NAME:TYPE:SHAPE"):
        run_attack()
    with pytest.raises(InputError, match="--input is 'pixels'"):
        run_attack(input="pixels")
    assert run_attack(input="serving:0:fp32:-1,3,8,10").results == expected_results


def test_outputs_are_selected_or_raise_input_error(server, small_run):
    def describe_outputs(outputs, **flags):
        server.predict = lambda batch: {
            name: transform(small_run.victim(batch)) for name, transform in outputs.items()
        }
        return inspect(server.url, preprocess="unit", **flags).facts["output"]

    def get_label(scores):
        return scores.argmax(1)

    assert describe_outputs({"label": get_label, "y": np.array}) == "label, y: logits of 4 classes"
    assert (
        describe_outputs({"rank": lambda scores: np.argsort(-scores), "y": np.array})
        == "y: logits of 4 classes"
    )
    assert describe_outputs({"features": np.abs, "logits": np.array}) == "logits: logits of 4 classes"
    assert describe_outputs({"label": get_label}) == "label: label"
    assert describe_outputs({"label": lambda scores: get_label(scores).astype(str)}) == "label: label"
    top_1_outputs = {"label": get_label, "p": lambda scores: scores.max(1)}
    assert describe_outputs(top_1_outputs, output="label,p").endswith("as a top-k list")
    for outputs in (
        top_1_outputs,
        {"a": np.array, "b": np.abs},
        {"boxes": lambda scores: scores.reshape(-1, 2, 2)},
    ):
        with pytest.raises(InputError, match="--output NAME"):
            describe_outputs(outputs)


def test_binary_tensors_follow_the_specification():
    values = np.arange(6, dtype=np.float16).reshape(2, 3)
    body, headers = tensors.encode_request("x", "FP16", values.T, ["y"], binary=True)
    header_length = int(headers[tensors.JSON_LENGTH_HEADER])
    assert body[header_length:] == values.T.tobytes()
    assert json.loads(body[:header_length])["inputs"][0]["parameters"] == {"binary_data_size": 12}

    def build_tensor_spec(name, datatype, byte_count):
        return {
            "name": name,
            "datatype": datatype,
            "shape": [2],
            "parameters": {"binary_data_size": byte_count},
        }

    json_header = json.dumps(
        {
            "outputs": [
                build_tensor_spec("a", "BF16", 4),
                build_tensor_spec("b", "BYTES", 11),
                build_tensor_spec("c", "INT8", 2),
            ]
        }
    )
    body, headers = (
        json_header.encode() + b"....\x03\0\0\0cat\0\0\0\0\x07\xff",
        {tensors.JSON_LENGTH_HEADER: len(json_header)},
    )
    outputs, _ = tensors.decode_response(body, headers)
    assert {name: array.tolist() for name, array in outputs.items()} == {"b": [b"cat", b""], "c": [7, -1]}
    with pytest.raises(ValueError, match="1 values"):
        tensors.decode_response(body[:-1], headers)


def test_token_is_sent_and_never_logged_or_stored(fissure, server, small_run, monkeypatch, caplog):
    monkeypatch.setenv(client.TOKEN_VARIABLE, SECRET + "\n")
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(500, f"Bearer {SECRET} is odd") if request_number > 70 else None
    )
    exit_status, stdout, stderr = fissure("attack", server.url, *small_run.command[2:], "--retries", 1)
    assert exit_status == 3 and "[token] is odd" in stderr and "Traceback" not in stderr
    assert set(server.tokens) == {f"Bearer {SECRET}"}
    stored_bytes = b"".join(
        path.read_bytes() for path in small_run.output_directory.rglob("*") if path.is_file()
    )
    assert SECRET not in stdout + stderr + caplog.text and SECRET.encode() not in stored_bytes


def test_only_same_origin_redirects_are_followed(
    run_attack, server, small_run, expected_results, monkeypatch
):
    monkeypatch.setenv(client.TOKEN_VARIABLE, SECRET)
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(307, Location="/v2/models/victim/infer") if request_number == 30 else None
    )
    assert run_attack().results == expected_results
    with MockServer(small_run.victim) as other_server:
        server.select_fault = lambda request_number, batch_size: create_error_responder(
            307, Location=f"{other_server.url}/infer?key={SECRET}"
        )
        with pytest.raises(InputError, match=r"redirects to 'http://127[^?]+infer'"):
            run_attack()
    assert other_server.tokens == []


def test_verify_requires_explicit_server_url(run_attack, server):
    run, initial_row_count = run_attack(), server.row_count
    with pytest.raises(InputError, match="give its URL as --model"):
        verify(run)
    assert server.row_count == initial_row_count
    assert verify(run, server.url).passed
    server.predict = LinearVictim.create_random(seed=5)
    assert not verify(run, server.url).passed


@pytest.mark.parametrize(
    ("url", "token", "message"),
    [
        (f"http://me:{SECRET}@127.0.0.1/v2/models/m", "", "no user or query"),
        (f"http://127.0.0.1/v2/models/m?key={SECRET}", "", "no user or query"),
        (f"http://127.0.0.1:{SECRET}/v2/models/m", "", "URL is invalid"),
        (f"http://127.0.0.1/predict?key={SECRET}", "", "no user or query"),
        ("http://models.invalid/predict", SECRET, "unencrypted"),
        ("grpc://127.0.0.1/v2/models/m", "", "must have the form"),
        ("http://127.0.0.1/v2/models/m", f"{SECRET}\nX: y", "contains whitespace"),
        ("http://models.invalid/v2/models/m", SECRET, "unencrypted"),
    ],
)
def test_unsafe_url_or_token_raises_before_any_request(monkeypatch, url, token, message):
    monkeypatch.setenv(client.TOKEN_VARIABLE, token)
    monkeypatch.setattr(client.Client, "_send_request", lambda *_: pytest.fail("a request was made"))
    with pytest.raises(InputError, match=message) as error_info:
        inspect(url)
    assert SECRET not in str(error_info.value)


def test_untrusted_certificate_is_rejected(small_run, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key_path, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", key_path, "-out", certificate], check=True, capture_output=True
    )
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key_path)
    with MockServer(small_run.victim, tls=tls_context) as server:
        with pytest.raises(InputError, match="is not trusted"):
            inspect(server.url)
        assert server.tokens == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "4 classes" in inspect(server.url).facts["output"]


@pytest.mark.parametrize("success_count", [4, 90], ids=["preflight", "search"])
def test_sigint_interrupts_backoff_and_run_resumes(
    server, small_run, run_attack, expected_results, success_count
):
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(429, Retry_After="100") if request_number > success_count else None
    )
    small_run.model = server.url
    process = small_run.start_process()
    while "Retrying" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.wait(50) == 130
    server.select_fault = lambda request_number, batch_size: None
    assert run_attack().results == expected_results


def test_server_flags_raise_input_error_for_local_model(small_run):
    for options in ({"max_rate": 5}, {"retries": 0}, {"input": "x:FP32:N,3,8,10"}):
        with pytest.raises(InputError, match="applies only to a model URL"):
            small_run.run(**options)


def test_escaped_token_is_redacted(server, monkeypatch):
    monkeypatch.setenv(client.TOKEN_VARIABLE, "abcDEF123/xyz789secret==")
    server.select_fault = lambda request_number, batch_size: create_error_responder(
        401, "abcDEF123%2Fxyz789secret%3D%3D"
    )
    with pytest.raises(InputError, match=r"\[token]%2F\[token]%3D.*Check the token"):
        inspect(server.url)


def test_forbidden_config_endpoint_is_ignored(run_attack, expected_results, monkeypatch):
    original_get = Handler.do_GET
    monkeypatch.setattr(
        Handler,
        "do_GET",
        lambda self: (create_error_responder(403) if "config" in self.path else original_get)(self),
    )
    assert run_attack().results == expected_results


def test_backoff_also_delays_rate_limited_requests(run_attack, server):
    server.select_fault = lambda request_number, batch_size: (
        create_error_responder(429, Retry_After="1") if request_number == 30 else None
    )
    run_attack(max_rate=50, limit=8, budget=6)
    assert sum(0.3 < timestamp - server.request_times[29] < 1 for timestamp in server.request_times) == 0


def test_explicit_label_output_may_be_float(run_attack, server, small_run):
    def predict_top_2(batch):
        top_indices = np.argsort(-(scores := small_run.victim(batch)), kind="stable")[:, :2]
        return {
            "classes": top_indices.astype(np.float32),
            "scores": np.take_along_axis(scores, top_indices, 1),
        }

    server.predict = predict_top_2
    assert get_outcomes(run_attack(output="classes,scores")) == get_outcomes(small_run.run(out=None))


def test_gateway_timeout_during_start_up_is_retried_with_the_same_encoding(server):
    encodings = []

    def respond_with_timeout(handler):
        encodings.append((handler.headers["Content-Type"], handler.document.get("parameters")))
        create_error_responder(504)(handler)

    server.select_fault = lambda request_number, batch_size: (
        respond_with_timeout if request_number <= 3 else None
    )
    assert "4 classes" in inspect(server.url).facts["output"]
    assert encodings == [("application/octet-stream", {"binary_data_output": True})] * 3


@pytest.mark.parametrize(
    ("output", "kind"), [(None, "logits"), ("predict_proba", "logits"), ("predict", "label")]
)
def test_output_that_must_be_requested_by_name_is_used(server, small_run, monkeypatch, output, kind):
    def send_requested_outputs(handler):
        scores = handler.outputs["logits"]
        outputs = {"predict": scores.argmax(1)[:, None], "predict_proba": scores}
        names = [tensor["name"] for tensor in handler.document.get("outputs", [{"name": "predict"}])]
        handler.outputs = {name: outputs[name] for name in names}
        handler.send_body(200, handler.encode_body())

    monkeypatch.setattr(Handler, "send_outputs", send_requested_outputs)
    facts = inspect(server.url, small_run.data, preprocess="unit", output=output).facts
    assert f": {kind}" in facts["output"] and facts["sample accuracy"].startswith("100%")


def test_missing_versions_path_is_named_as_a_cause(server, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", create_error_responder(404))
    server.select_fault = lambda request_number, batch_size: create_error_responder(404)
    for flags in ({}, {"input": "x:FP32:N,3,8,10"}):
        with pytest.raises(InputError, match="no /versions path"):
            inspect(f"{server.url}/versions/1", **flags)
