import json

import numpy as np
import pytest
from PIL import Image
from victims import LinearVictim, to_nchw_pixels

from fissure.engine import InputError, evaluate, verify


def get_first_success(run):
    return next(result for result in run.results if result.status == "fooled")


@pytest.mark.parametrize("options", [{}, {"pixels": "float"}, {"target": 1}, {"eps": "1/255,3/255"}], ids=str)
def test_unmodified_run_passes(fissure, small_run, options):
    run = small_run.run(**options)
    success_count = sum(eps_run.summary["fooled"] for eps_run in run.parts or [run])
    exit_status, stdout, _ = fissure("verify", small_run.output_directory)
    assert exit_status == 0 < success_count and f"{success_count} saved images: no mismatch" in stdout


def write_image_beyond_eps(path, clean_image):
    image = np.array(Image.open(path))
    image[0, 0, 0] = clean_image[0, 0, 0] + 4
    Image.fromarray(image).save(path)


def write_non_adversarial_image(path, clean_image):
    """Write a non-adversarial image at the recorded distance, so that only the prediction check fails."""
    image = clean_image.copy()
    image[0, 0, 0] += 3
    Image.fromarray(image).save(path)


@pytest.mark.parametrize(
    ("modify_image", "expected_problem"),
    [
        (write_image_beyond_eps, "it is 4/255 from the clean image, and eps is 3/255"),
        (write_non_adversarial_image, "the model predicts"),
        (lambda path, _: path.unlink(), "no such file"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:60]), "Cannot read"),
        (lambda path, _: Image.new("RGB", (5, 5)).save(path), "5x5"),
    ],
)
def test_modified_image_fails(fissure, small_run, modify_image, expected_problem):
    result = max((r for r in small_run.run().results if r.file), key=lambda result: result.queries)
    modify_image(small_run.output_directory / result.file, small_run.images[int(result.image)])
    exit_status, stdout, _ = fissure("verify", small_run.output_directory, "--json")
    (mismatch,) = json.loads(stdout)["mismatches"]
    assert exit_status == 1 and mismatch["file"] == result.file and expected_problem in mismatch["problem"]


@pytest.mark.parametrize("eps", ["3/255", "2/255,3/255"])
@pytest.mark.parametrize(
    "overrides",
    [{"robust_accuracy": 0.99}, {"mean_queries": 99.0}, {"gate": {"minimum": 0.9, "passed": True}}],
    ids=str,
)
def test_modified_summary_fails(small_run, overrides, eps):
    summary = small_run.run(eps=eps, min_robust_accuracy=0.9).summary
    (small_run.output_directory / "summary.json").write_text(json.dumps(summary | overrides))
    assert [mismatch.file for mismatch in verify(small_run.output_directory).mismatches] == ["summary.json"]


def test_unmodified_run_of_randomised_model_passes(small_run):
    rng = np.random.default_rng(0)

    def predict_with_noise(batch):
        return small_run.victim(batch) + rng.normal(0, 0.15, (len(batch), 4))

    run = evaluate(
        predict_with_noise,
        small_run.images,
        labels=small_run.labels,
        eps="3/255",
        budget=300,
        out=small_run.output_directory,
    )
    verification = verify(run, predict_with_noise, small_run.images)
    assert verification.passed and verification.checked > 15


def test_file_path_outside_run_directory_is_a_mismatch(small_run):
    relative_path, csv_path = (
        get_first_success(small_run.run()).file,
        small_run.output_directory / "results.csv",
    )
    (small_run.output_directory / relative_path).rename(small_run.directory / "outside.png")
    csv_path.write_text(csv_path.read_text().replace(relative_path, "../outside.png"))
    assert "no such file" in verify(small_run.output_directory).mismatches[0].problem


def test_moved_files_pass_by_explicit_path_and_modified_data_fails(small_run):
    small_run.run()
    data_path, model_path = (
        small_run.data.rename(small_run.directory / "d.npz"),
        small_run.model.rename(small_run.directory / "n.onnx"),
    )
    with pytest.raises(InputError, match=r"no longer at .* --data"):
        verify(small_run.output_directory)
    verification = verify(small_run.output_directory, model_path, data_path)
    assert verification.passed and verification.other_model is None
    assert (
        "the data or the rows have changed"
        in verify(small_run.output_directory, model_path, small_run.images + 1).mismatches[0][1]
    )


def test_replaced_model_raises_input_error(small_run):
    small_run.run()
    LinearVictim.create_random(seed=1).save(small_run.model)
    with pytest.raises(InputError, match="has changed since the run"):
        verify(small_run.output_directory)


def test_other_model_reports_transfer_count(fissure, small_run):
    run, victim = small_run.run(), small_run.victim
    weights = victim.weights * (np.random.default_rng(0).random(victim.weights.shape) > 0.1)
    other_model = LinearVictim(weights, -128 * weights.sum(axis=0), victim.shape)
    successes = [result for result in run.results if result.file]
    adversarial_images = np.stack(
        [Image.open(small_run.output_directory / result.file) for result in successes]
    )
    image_indices = [int(result.image) for result in successes]
    is_clean_correct, is_adversarial_correct = (
        other_model(to_nchw_pixels(image_batch)).argmax(1) == small_run.labels[image_indices]
        for image_batch in (small_run.images[image_indices], adversarial_images)
    )
    assert 0 < sum(is_clean_correct & ~is_adversarial_correct) < sum(is_clean_correct) < len(successes)
    exit_status, stdout, _ = fissure(
        "verify", small_run.output_directory, "--model", other_model.save("o.onnx"), "--preprocess", "unit"
    )
    assert (
        exit_status == 0
        and f"{sum(is_clean_correct & ~is_adversarial_correct)} of {sum(is_clean_correct)} (" in stdout
    )


def test_run_of_callable_and_arrays_requires_both_as_arguments(small_run):
    run = evaluate(
        small_run.victim, small_run.images, labels=small_run.labels, budget=50, out=small_run.output_directory
    )
    with pytest.raises(InputError, match="was not a file"):
        verify(run)
    verification = verify(run, small_run.victim, small_run.images)
    assert verification.passed and verification.checked == run.summary["fooled"] > 0
    assert not verify(run, LinearVictim.create_random(seed=1), small_run.images).passed


def test_run_without_successes_verifies_clean_predictions(fissure, small_run):
    small_run.labels[0] = (small_run.labels[0] + 1) % 4
    small_run.run(eps=0, labels=small_run.labels)
    exit_status, stdout, _ = fissure("verify", small_run.output_directory)
    assert exit_status == 0 and "clean prediction of 30 " in stdout
    csv_path = small_run.output_directory / "results.csv"
    csv_path.write_text(csv_path.read_text().replace("misclassified", "held"))
    assert "says held" in dict(verify(small_run.output_directory).mismatches)["0"]


def test_run_without_successes_raises_for_other_model(small_run):
    small_run.run(eps=0)
    small_run.victim.bias[0] += 1
    with pytest.raises(InputError, match="no saved success"):
        verify(
            small_run.output_directory,
            small_run.victim.save(small_run.directory / "other.onnx"),
            preprocess="unit",
        )


def test_other_model_inherits_preprocessing_and_accepts_model_flags(fissure, small_run):
    run = small_run.run(preprocess=None, mean=1e-4, std=1.0, limit=6)
    graph = small_run.victim.build_graph()
    graph.doc_string = "a copy with another hash"
    (other_model_path := small_run.directory / "other.onnx").write_bytes(graph.SerializeToString())
    (class_names_path := small_run.directory / "names.txt").write_text("a\nb\nc\nd\n")
    flags = "--classes", class_names_path, "--resize", "stretch", "--interpolation", "bicubic"
    exit_status, stdout, _ = fissure("verify", run.directory, "--model", other_model_path, *flags)
    assert exit_status == 0 and "{0} of {0} (100.0%) transfer".format(run.summary["fooled"]) in stdout


def test_recorded_python_source_is_executed_only_on_request(small_run):
    (source_path := small_run.directory / "model.py").write_text("def predict(x): return x.mean(axis=(2, 3))")
    run = evaluate(f"{source_path}:predict", small_run.images, budget=20, out=small_run.output_directory)
    with pytest.raises(InputError, match="is Python code"):
        verify(run, data=small_run.images)
    assert verify(run, f"{source_path}:predict", small_run.images).passed
    with pytest.raises(InputError, match="--ray needs"):
        evaluate(f"{source_path}:predict", small_run.images, ray="local")
