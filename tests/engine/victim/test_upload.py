import numpy as np
import pytest
from upload_server import start_upload_server
from victims import count_reported_rows, get_outcomes

from fissure.engine import InputError, ServerError, evaluate, inspect, load_run, verify
from fissure.engine.victim import throttle
from fissure.engine.victim.partial_outputs import Vocabulary
from fissure.engine.victim.remote.client import TOKEN_VARIABLE
from fissure.engine.victim.remote.json_outputs import SelectionError, select_prediction

OPTIONS = {"eps": "3/255", "budget": 30, "limit": 8}
CLASS_NAMES = ("cat", "dog", "hen", "fox")
RECORDS = [{"label": "cat", "score": 0.25}, {"label": "dog", "score": 0.75}]


@pytest.fixture
def server(small_run, monkeypatch):
    monkeypatch.setattr(throttle, "_INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with start_upload_server(small_run.victim) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "flags"),
    [
        ("/multipart", {}),
        ("/photos", {"request_field": "photo"}),
        ("/v2/models/raw", {"request_format": "raw"}),
        ("/base64", {"request_format": "base64"}),
        ("/base64", {"request_format": "base64", "request_field": "instances.0.b64"}),
    ],
)
def test_upload_results_match_local_results_and_server_count(server, small_run, path, flags):
    run, expected_run = (
        evaluate(server.url + path, small_run.data, **OPTIONS, **flags),
        small_run.run(**OPTIONS),
    )
    assert get_outcomes(run) == get_outcomes(expected_run) and 0 < expected_run.summary["fooled"] < 8
    assert count_reported_rows(run) == server.row_count


def test_command_resumes_after_faults_and_verify_reuses_its_flags(fissure, server, small_run, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "s3cr3t")
    server.format_response = lambda scores: {"a": {"scores": dict(zip(CLASS_NAMES, scores, strict=True))}}
    server.select_status = lambda request_number: (
        504 if request_number in (1, 2) else 500 if request_number == 70 else 200
    )
    url, labels = f"{server.url}/base64", np.array(CLASS_NAMES)[small_run.labels]
    options = OPTIONS | {"request_format": "base64", "response_path": "a.scores", "out": "run"}
    with pytest.raises(ServerError, match="cap of 100"):
        evaluate(url, small_run.data, labels=labels, max_queries=100, **options)
    assert server.row_count <= 100 and load_run("run").summary["verdict"] == "unfinished"
    run = evaluate(url, small_run.data, labels=labels, **options)
    assert [row.status for row in run.results] == [
        row.status for row in small_run.run(out=None, **OPTIONS).results
    ]
    assert count_reported_rows(run) == server.row_count and server.tokens == {"Bearer s3cr3t"}
    assert fissure("verify", "run", "--model", url)[0] == 0
    server.format_response = lambda scores: {
        "a": {"scores": dict(zip(CLASS_NAMES, scores[::-1], strict=True))}
    }
    assert not verify(run, url).passed


def test_label_only_endpoint_matches_local_label_feedback(server, small_run):
    server.format_response = lambda scores: {"filename": "a.png", "class_id": int(np.argmax(scores))}
    options = OPTIONS | {"attack": "rays", "eps": "8/255"}
    run = evaluate(f"{server.url}/multipart", small_run.data, **options)
    assert get_outcomes(run) == get_outcomes(small_run.run(feedback="label", **options))
    assert run.summary["fooled"]


def test_rejected_request_names_server_message_and_flags(fissure, server, small_run, monkeypatch):
    def get_error_output(path, *flags):
        exit_status, _, stderr = fissure("inspect", server.url + path, small_run.data, *flags)
        assert exit_status == 2
        return stderr

    assert all(
        text in get_error_output("/photos/") for text in ("HTTP 422", '"photo"', "--request-field file")
    )
    assert "URL's path" in get_error_output("/missing")
    assert "--preprocess does not apply" in get_error_output("/multipart", "--preprocess", "imagenet")
    assert "no --request-field" in get_error_output(
        "/multipart", "--request-format", "raw", "--request-field", "a"
    )
    monkeypatch.setenv(TOKEN_VARIABLE, "s3cr3t")
    server.format_response = lambda scores: {"s3cr3t": {"logits": scores}, "age": {"logits": scores}}
    for flags in ((), ("--response-path", "colour")):
        assert "'age.logits'" in (error := get_error_output("/multipart", *flags)) and "s3cr3t" not in error
    with pytest.raises(InputError, match="--size H,W"):
        inspect(f"{server.url}/multipart")
    with pytest.raises(InputError, match="--response-path applies only to a model URL"):
        inspect(small_run.model, response_path="a")


@pytest.mark.parametrize(
    ("response", "path"),
    [
        ([0.25, 0.75], "."),
        ({"predictions": [[0, 1]], "latency": 0.5, "shape": [224, 224]}, "predictions"),
        ({"label": "dog", "confidence": 0.75, "probabilities": [0.25, 0.75]}, "probabilities"),
        ({"y": [0.25, 0.75], "box": [0.1, 0.2, 0.8, 0.9]}, "y"),
        ({"cat": -2.5, "dog": 3}, "."),
        ({"all": {"cat": 0.25, "dog": 0.75}, "speed": {"load": 1.5, "infer": 9.0}}, "all"),
        (RECORDS, "."),
        ([RECORDS], "."),
        ({"top": RECORDS[1], "top5": RECORDS, "model": {"name": "resnet"}}, "top5"),
        ({"predictions": [{"tagId": "a-1", "tagName": "dog", "probability": 0.75}]}, "predictions"),
        ({"result": [["dog", 0.75], ["cat", 0.25]]}, "result"),
        ({"data": {"classNames": ["cat", "dog"], "confidences": [0.25, 0.75]}}, "data"),
        ({"predictions": [{"labels": ["cat", "dog"], "scores": [0.25, 0.75]}]}, "predictions"),
        ({"class_id": 1, "confidence": 0.75}, "."),
        ({"filename": "image.png", "prediction": "dog", "time": 0.1}, "prediction"),
        ({"prediction": 1, "latency_ms": 12}, "prediction"),
        ({"predicted_class": "dog", "success": True}, "predicted_class"),
        ("dog", "."),
        ({"label": "dog", "confidence": 0.9, "box": [0.2, 0.3, 0.2, 0.3]}, "."),
        ({"label": "dog", "timings": {"pre": 0.31, "infer": 0.66}}, "label"),
    ],
    ids=str,
)
def test_prediction_is_found_in_common_responses(response, path):
    selection = select_prediction(response, None)
    outputs = selection.decode(response, Vocabulary(CLASS_NAMES))
    top_class = outputs.decision[0, 0] if outputs.is_list else outputs.raw.argmax() or outputs.raw[0, 0]
    assert (selection.path, top_class) == (path, 1)


@pytest.mark.parametrize(
    "response",
    [
        {"status": "queued", "id": 7},
        {"error": "no file"},
        {"colour": {"label": "red"}, "shape": {"label": "round"}},
        {"width": 224, "height": 224},
        {},
        None,
    ],
    ids=str,
)
def test_response_without_one_prediction_is_rejected(response):
    with pytest.raises(SelectionError):
        select_prediction(response, None)


@pytest.mark.parametrize("response", [{"scores": [0.5]}, {"scores": "cat"}, {"error": "busy"}], ids=str)
def test_response_that_differs_from_the_first_is_invalid(response):
    with pytest.raises(ValueError, match="scores"):
        select_prediction({"scores": [0.2, 0.8]}, None).decode(response, Vocabulary(None))


def test_single_score_may_be_written_as_integer():
    selection = select_prediction({"score": 0.75, "id": 3}, None)
    assert selection.decode({"score": 1}, Vocabulary(None)).raw.tolist() == [[1]]


@pytest.mark.parametrize("bias", [0, 2])
def test_label_inconsistent_with_scores_is_rejected(server, small_run, bias):
    def format_response(scores):
        return {"label": CLASS_NAMES[np.argmax(np.add(scores, [bias, 0, 0, 0]))], "scores": scores}

    server.format_response = format_response
    url = f"{server.url}/multipart"
    if bias:
        with pytest.raises(InputError, match="--response-path label to test its decision"):
            evaluate(url, small_run.data, **OPTIONS)
    else:
        assert get_outcomes(evaluate(url, small_run.data, **OPTIONS)) == get_outcomes(
            small_run.run(**OPTIONS)
        )
