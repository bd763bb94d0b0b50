import sys
import urllib.error

import numpy as np
import pytest
from victims import count_reported_rows, get_outcomes

from fissure.engine import InputError, ServerError, evaluate, inspect, load_run
from fissure.engine.victim import throttle

OPTIONS = {"eps": "3/255", "budget": 100}
MODEL_SOURCE = """
import numpy as np

def predict(batch):
    from fissure_test_weights import bias, weights
    return (np.rint(batch.reshape(len(batch), -1) * 255) @ np.float32(weights) + np.float32(bias)) / 256

def create_model(pretrained=True):
    return predict

def divide_by_zero(batch):
    return 1 / 0

def raise_unavailable(batch):
    raise ConnectionError("the service is down")

class_count = 4
"""


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(throttle, "_INITIAL_BACKOFF_SECONDS", 0.001)


class FaultyCallable:
    def __init__(self, victim, select_error=lambda call_count: None):
        self.victim, self.select_error, self.batch_sizes = victim, select_error, []

    def __call__(self, batch):
        self.batch_sizes.append(len(batch))
        if error := self.select_error(len(self.batch_sizes)):
            batch[:] = 0
            raise error
        return self.victim(batch)


@pytest.mark.parametrize(
    ("error", "failing_calls"),
    [
        (urllib.error.HTTPError("", 503, "busy", {}, None), (1, 13, 40, 41)),
        (RuntimeError("HTTP 429"), (1, 13, 40, 41)),
        (ConnectionResetError(), (1, 13, 40, 41)),
        (KeyError("scores"), (2, 40, 41)),
    ],
    ids=repr,
)
def test_transient_error_is_retried_and_counted_separately(small_run, error, failing_calls):
    faulty_model = FaultyCallable(
        small_run.victim, lambda call_count: error if call_count in failing_calls else None
    )
    run = evaluate(faulty_model, small_run.data, batch_size=4, **OPTIONS)
    assert get_outcomes(run) == get_outcomes(small_run.run())
    assert count_reported_rows(run) == sum(faulty_model.batch_sizes)
    assert run.summary["other_queries"]["retried"] == sum(
        faulty_model.batch_sizes[call_number - 1] for call_number in failing_calls
    )
    assert run.summary["preflight"]["facts"]["batches"] == "any size"


def test_exhausted_retries_and_query_cap_stop_a_resumable_run(small_run):
    faulty_model = FaultyCallable(
        small_run.victim, lambda call_count: OSError("down") if call_count > 60 else None
    )
    options = OPTIONS | {"out": small_run.output_directory, "batch_size": 4}
    with pytest.raises(ServerError, match=r"OSError: down.*3 attempts"):
        evaluate(faulty_model, small_run.data, retries=2, **options)
    assert load_run(small_run.output_directory).summary["verdict"] == "unfinished"
    faulty_model.select_error, initial_row_count = lambda call_count: None, sum(faulty_model.batch_sizes)
    with pytest.raises(ServerError, match="cap of 200"):
        evaluate(faulty_model, small_run.data, max_queries=200, **options)
    assert sum(faulty_model.batch_sizes) - initial_row_count <= 200
    assert get_outcomes(evaluate(faulty_model, small_run.data, **options)) == get_outcomes(
        small_run.run(out=None)
    )


def test_max_rate_delays_calls_and_limits_batch_size(small_run, monkeypatch):
    delays = []
    get_elapsed_seconds = lambda: sum(delays)  # noqa: E731
    monkeypatch.setattr(throttle, "time", type("Clock", (), {"monotonic": staticmethod(get_elapsed_seconds)}))
    initialise = throttle.Throttle.__init__

    def initialise_with_fake_clock(instance, config):
        initialise(instance, config)
        instance._shutdown_event.wait = delays.append

    monkeypatch.setattr(throttle.Throttle, "__init__", initialise_with_fake_clock)
    faulty_model = FaultyCallable(small_run.victim)
    evaluate(faulty_model, small_run.data, max_rate=5, **OPTIONS)
    assert get_elapsed_seconds() == pytest.approx(sum(faulty_model.batch_sizes[:-1]) / 5)
    assert np.median(faulty_model.batch_sizes) <= 5


def test_timeout_is_rejected_for_callable(small_run):
    with pytest.raises(InputError, match="cannot interrupt a callable"):
        evaluate(small_run.victim, small_run.data, timeout=5)


@pytest.fixture
def source_file(small_run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    directory, victim = small_run.directory / "source", small_run.victim
    directory.mkdir()
    (directory / "fissure_test_weights.py").write_text(
        f"weights, bias = {victim.weights.tolist()}, {victim.bias.tolist()}"
    )
    (directory / "model.py").write_text(MODEL_SOURCE)
    return directory / "model.py"


@pytest.mark.parametrize("name", ["predict", "create_model"])
def test_python_source_matches_onnx_file(fissure, small_run, source_file, name):
    arguments = small_run.data, "--out", "source-run", "--eps", "3/255", "--budget", 100
    assert fissure("attack", f"{source_file}:{name}", *arguments)[0] == 0
    assert get_outcomes(load_run("source-run")) == get_outcomes(small_run.run())


@pytest.mark.parametrize(
    ("suffix", "exit_status", "message"),
    [
        ("", 2, "model.py:predict"),
        (".py:predict", 2, "no Python file"),
        (":missing", 2, "no attribute 'missing'"),
        (":class_count", 2, "must be a function"),
        (":divide_by_zero", 2, "divide_by_zero raised 'ZeroDivisionError"),
        (":raise_unavailable", 3, "7 attempts have failed"),
    ],
)
def test_python_source_error_has_exit_status(fissure, small_run, source_file, suffix, exit_status, message):
    status, _, stderr = fissure("inspect", f"{source_file}{suffix}", small_run.data)
    assert status == exit_status and message in stderr and "Traceback" not in stderr


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def create_module(torch, victim, wrap_output=lambda scores: scores, transform=lambda batch: batch):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.from_numpy(victim.weights))
            self.dropout, self.frozen = torch.nn.Dropout(), torch.nn.Identity().eval()

        def forward(self, batch):
            assert not torch.is_grad_enabled() and batch.dtype == self.weights.dtype
            levels = self.dropout((transform(batch).flatten(1) * 255).round())
            return wrap_output((levels @ self.weights + torch.from_numpy(victim.bias)) / 256)

    return Module()


@pytest.mark.parametrize(
    ("wrap_output", "output"),
    [
        (lambda scores: scores, None),
        (lambda scores: (scores, -scores, None), None),
        (lambda scores: {"hidden": -scores, "logits": scores}, None),
        (lambda scores: (scores[:, :2], scores), "1"),
    ],
)
def test_torch_module_runs_in_eval_mode_and_training_flags_are_restored(
    torch, small_run, wrap_output, output
):
    module = create_module(torch, small_run.victim, wrap_output).double()
    run = evaluate(module, small_run.data, output=output, **OPTIONS)
    assert get_outcomes(run) == get_outcomes(small_run.run())
    assert (module.training, module.dropout.training, module.frozen.training) == (True, True, False)


def test_torch_module_with_ambiguous_outputs_names_them(torch, small_run):
    module = create_module(torch, small_run.victim, lambda scores: {"a": scores, "b": scores})
    with pytest.raises(InputError, match=r"named a, b.*--output"):
        inspect(module, small_run.data)


def test_torch_module_that_needs_normalisation_is_rejected_without_it(torch, small_run):
    images, labels = small_run.victim.generate_images(200)
    module = create_module(torch, small_run.victim, transform=lambda batch: batch / 255)
    assert "--preprocess byte" in inspect(module, images, labels=labels).refusal
    assert inspect(module, images, labels=labels, preprocess="byte").refusal is None


def test_callable_may_return_tensor_that_requires_gradients(torch, small_run):
    run = evaluate(lambda x: torch.tensor(small_run.victim(x), requires_grad=True), small_run.data, **OPTIONS)
    assert get_outcomes(run) == get_outcomes(small_run.run())


def test_out_of_memory_for_one_image_does_not_suggest_batch_size(fissure, small_run, source_file):
    source_file.write_text("def predict(batch): raise RuntimeError('CUDA out of memory')")
    status, _, stderr = fissure("attack", f"{source_file}:predict", small_run.data, "--out", "oom")
    assert status == 3 and "Free some memory" in stderr and "--batch-size" not in stderr
