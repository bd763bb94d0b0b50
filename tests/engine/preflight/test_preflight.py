"""Tests that a wrong configuration is corrected, rejected or reported as inconclusive."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.special import softmax
from victims import LinearVictim, build_sequential_model, count_reported_rows, to_nchw_pixels

from fissure.engine import InputError, evaluate, inspect
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.core.preprocessing import PRESETS
from fissure.engine.preflight import checks

FAST_OPTIONS = {"eps": "2/255", "budget": 40}


@pytest.fixture(scope="module")
def digits():
    with np.load(DIGITS) as archive:
        return archive["x"], archive["y"].astype(int)


def create_colour_model(path, preprocessing, classes=12):
    """Write a nearest-centroid colour classifier that is accurate only under `preprocessing`."""
    rng = np.random.default_rng(0)
    colours = rng.integers(20, 236, (classes, 1, 1, 3))
    labels = np.arange(96) % classes
    images = (colours[labels] + rng.integers(-3, 4, (96, 4, 4, 3))).astype(np.uint8)
    centroids = preprocessing.apply(to_nchw_pixels(colours.astype(np.uint8))).reshape(classes, 3)
    steps = [
        ("GlobalAveragePool", [], {}),
        ("Flatten", [], {}),
        ("Gemm", [2 * centroids.T, -(centroids**2).sum(axis=1)], {}),
    ]
    onnx.save(build_sequential_model(steps, np.float32, ["N", 3, 4, 4], ["N", classes]), path)
    return path, images, labels


@pytest.mark.parametrize(
    "preprocessing", [PRESETS["caffe"], PRESETS["byte"], PRESETS["unit"]], ids=lambda preset: preset.name
)
def test_significantly_best_preset_is_selected_and_recorded(tmp_path, preprocessing):
    model, images, labels = create_colour_model(tmp_path / "m.onnx", preprocessing)
    summary = evaluate(model, images, labels=labels + 1, **FAST_OPTIONS).summary
    assert (summary["clean_correct"], summary["settings"]["label_offset"]) == (96, -1)
    assert summary["settings"]["preprocessing"]["name"] == preprocessing.name
    assert any(preprocessing.flags in note for note in summary["preflight"]["notes"])
    assert summary["preflight"]["ranking"][0] == {"flags": preprocessing.flags, "correct": 96, "images": 96}


def test_tied_presets_raise_input_error_that_lists_them(tmp_path):
    model, images, labels = create_colour_model(tmp_path / "m.onnx", PRESETS["imagenet"])
    with pytest.raises(
        InputError, match=r"(?s)no preset is significantly best.*96 of 96\)  --preprocess imagenet"
    ):
        evaluate(model, images, labels=labels, **FAST_OPTIONS)
    with pytest.raises(InputError, match="cannot be inferred without labels"):
        evaluate(model, images, **FAST_OPTIONS)
    assert (
        evaluate(model, images, labels=labels, preprocess="imagenet", **FAST_OPTIONS).summary["clean_correct"]
        == 96
    )


@pytest.mark.parametrize(
    ("preprocessing", "hint"),
    [
        (PRESETS["byte"], "with --preprocess byte"),
        (PRESETS["unit"].swap_channels(), "with --preprocess unit --channels bgr"),
    ],
    ids=["scale", "order"],
)
def test_significantly_worse_configured_preprocessing_raises_input_error(tmp_path, preprocessing, hint):
    model, images, labels = create_colour_model(tmp_path / "m.onnx", preprocessing)
    with pytest.raises(InputError, match=rf"looks wrong.*100% \(96 of 96\) {hint}"):
        evaluate(model, images, labels=labels, preprocess="unit", **FAST_OPTIONS)
    trusted_run = evaluate(model, images, labels=labels, preprocess="unit", trust_setup=True, **FAST_OPTIONS)
    assert 0 < trusted_run.summary["clean_correct"] < 60


def test_preprocessing_is_not_applied_twice():
    with pytest.raises(InputError, match="already includes its preprocessing"):
        evaluate(MODEL, DIGITS, preprocess="mnist")


@pytest.mark.parametrize(
    ("distort", "diagnosis"),
    [
        (lambda x: 255 - x, "inverted"),
        (lambda x: x[:, ::-1, ::-1], "reversed"),
        (lambda x: x.swapaxes(1, 2), "transposed"),
        (lambda x: x[:, :, ::-1], "mirrored"),
    ],
)
def test_distorted_images_raise_input_error_that_names_distortion(digits, distort, diagnosis):
    images, labels = digits
    with pytest.raises(InputError, match=f"when the pixels are {diagnosis}"):
        evaluate(MODEL, distort(images), labels=labels, **FAST_OPTIONS)


@pytest.mark.parametrize("shift", [1, -1])
def test_label_offset_is_detected(digits, shift):
    images, labels = (
        digits[0][(digits[1] > 0) & (digits[1] < 9)],
        digits[1][(digits[1] > 0) & (digits[1] < 9)],
    )
    summary = evaluate(MODEL, images, labels=labels + shift, eps=0).summary
    assert summary["settings"]["label_offset"] == -shift and summary["clean_accuracy"] > 0.95
    zero_offset_summary = evaluate(MODEL, images, labels=labels + shift, label_offset=0, eps=0).summary
    assert (zero_offset_summary["verdict"], zero_offset_summary["robust_accuracy"]) == ("inconclusive", None)


def test_ambiguous_label_offset_raises_input_error(digits):
    images, labels = digits
    with pytest.raises(InputError, match=r"difference is not significant"):
        evaluate(MODEL, images[:3], labels=labels[:3] + 1, eps=0)


def test_out_of_range_label_is_reported_without_applying_offset(digits):
    images, labels = digits[0][digits[1] > 0], digits[1][digits[1] > 0].copy()
    labels[7] = 10
    with pytest.raises(InputError, match=r"classes are 0 to 9.*7 \(10\)"):
        evaluate(MODEL, images, labels=labels, eps=0)


def test_background_class_sets_label_offset_and_adds_note(tmp_path):
    victim = LinearVictim.create_random(classes=1001)
    victim.bias[0] = -1e6
    images, labels = victim.generate_images(3)
    run = evaluate(victim.save(tmp_path / "m.onnx"), images, labels=labels - 1, preprocess="unit", eps=0)
    assert (run.summary["clean_correct"], run.summary["settings"]["label_offset"]) == (3, 1)
    assert any("background" in note for note in run.summary["preflight"]["notes"])


@pytest.mark.parametrize("interpretation", ["folder-number", "folder-order"])
def test_numeric_directory_interpretation_is_selected_by_accuracy(tmp_path, interpretation):
    model, images, labels = create_colour_model(tmp_path / "m.onnx", PRESETS["unit"])
    class_names = [str(index) for index in range(12)]
    class_names = class_names if interpretation == "folder-number" else sorted(class_names)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / "data" / class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / class_names[label] / f"{index}.png")
    summary = evaluate(model, tmp_path / "data", preprocess="unit", eps=0).summary
    assert summary["clean_correct"] == 96 and interpretation in summary["preflight"]["facts"]["labels"]
    assert not evaluate(model, tmp_path / "data", preprocess="unit", labels="none", eps=0).summary["labelled"]


def test_shuffled_labels_are_inconclusive(digits):
    images, labels = digits
    summary = evaluate(
        MODEL, images, labels=np.random.default_rng(0).permutation(labels), **FAST_OPTIONS
    ).summary
    assert (summary["verdict"], summary["robust_accuracy"]) == ("inconclusive", None)
    assert "probably wrong" in summary["doubts"][0]


@pytest.mark.parametrize("labelled", [True, False])
def test_collapsed_predictions_are_inconclusive(labelled):
    victim = LinearVictim.create_random(classes=2)
    images, labels = victim.generate_images(30)
    victim.bias[1] += 1e5
    summary = evaluate(victim, images, labels=labels if labelled else None, **FAST_OPTIONS).summary
    assert summary["verdict"] == "inconclusive" and "predicts class 1 for all 30" in summary["doubts"][0]
    assert "predicts class 1" in inspect(victim, images, labels=labels if labelled else None).doubts[0]


def test_constant_model_is_inconclusive_on_its_predicted_class():
    images, _ = LinearVictim.create_random().generate_images(3)
    summary = evaluate(
        lambda x: np.tile([0.3, 2.0], (len(x), 1)), images, labels=[1, 1, 1], **FAST_OPTIONS
    ).summary
    assert (summary["held"], summary["verdict"], summary["robust_accuracy"]) == (3, "inconclusive", None)


@pytest.mark.parametrize(
    ("quantise", "expected_message"),
    [
        (lambda scores: np.eye(4)[scores.argmax(axis=1)], "one-hot"),
        (lambda scores: softmax(scores, axis=1).round(2), "2 decimal"),
        (lambda scores: np.floor(scores * 2) / 2 + 0.123456, "multiples of 0.5"),
    ],
)
def test_coarse_scores_are_inconclusive_until_a_label_only_search_has_run(quantise, expected_message):
    victim = LinearVictim.create_random()
    images, _ = victim.generate_images(30, spread=100)
    labels = quantise(victim(to_nchw_pixels(images))).argmax(axis=1)
    options = {"labels": labels, "eps": "1/255", "budget": 100}
    summary = evaluate(lambda x: quantise(victim(x)), images, attack="mosaic", **options).summary
    assert summary["verdict"] == "inconclusive" and expected_message in summary["doubts"][0]
    run = evaluate(lambda x: quantise(victim(x)), images, **options)
    assert run.summary["verdict"] == "complete" and run.summary["auto"].startswith(("rays", "mosaic-es"))
    assert {result.queries for result in run.results if result.status == "held"} == {100}


def test_randomised_model_verification_repeats_count_as_queries():
    victim, rng, row_counts = LinearVictim.create_random(), np.random.default_rng(0), []
    images, labels = victim.generate_images(30, spread=60)

    def predict_with_noise(batch):
        row_counts.append(len(batch))
        return victim(batch) + rng.normal(0, 0.03, (len(batch), 4))

    run = evaluate(predict_with_noise, images, labels=labels, attack="energy", eps="12/255", budget=200)
    success_queries = [result.queries for result in run.results if result.status == "fooled"]
    assert (
        len(success_queries) > 15
        and min(success_queries) == 11
        and max(result.queries for result in run.results) <= 200
    )
    assert count_reported_rows(run) == sum(row_counts) and run.summary["other_queries"]["recheck"] == 0


@pytest.mark.parametrize(
    "encode_labels",
    [lambda predictions: predictions, lambda predictions: np.eye(4)[predictions]],
    ids=["label", "one-hot"],
)
@pytest.mark.parametrize("noise", [0, 0.1])
def test_label_noise_is_detected_when_clean_predictions_are_stable(encode_labels, noise):
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    images, _ = victim.generate_images(200, spread=127)
    images = images[np.diff(np.sort(victim(to_nchw_pixels(images))))[:, -1] > 5]
    report = inspect(
        lambda x: encode_labels((victim(x) + rng.normal(0, noise, (len(x), 4))).argmax(axis=1)), images
    )
    assert any("randomised" in note for note in report.notes) == bool(noise)


def test_rounding_error_in_saturated_softmax_is_not_detected_as_noise():
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    images, _ = victim.generate_images(200, spread=127)
    images = images[np.diff(np.sort(victim(to_nchw_pixels(images))))[:, -1] > 5]
    report = inspect(lambda x: softmax(300 * victim(x) + rng.normal(0, 1e-3, (len(x), 4)), axis=1), images)
    assert not any("randomised" in note for note in report.notes)


def test_resume_preserves_randomised_flag(tmp_path, monkeypatch):
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    images, labels = victim.generate_images(30, spread=60)

    def run_attack(noise_std, directory_name):
        def predict(batch):
            return victim(batch) + rng.normal(0, noise_std, (len(batch), 4))

        return evaluate(
            predict, images, labels=labels, eps="12/255", budget=200, out=tmp_path / directory_name
        )

    first_run = run_attack(0.03, "noisy")
    deleted_result = next(result for result in first_run.results if result.file)
    (first_run.directory / deleted_result.file).unlink()
    with monkeypatch.context() as patch:
        probe_model = checks.probe_model
        patch.setattr(
            checks, "probe_model", lambda *arguments: replace(probe_model(*arguments), randomised=False)
        )
        resumed_run = run_attack(0.03, "noisy")
    assert resumed_run.summary["randomised"] and resumed_run.summary["other_queries"]["recheck"] == 0
    assert resumed_run.results[first_run.results.index(deleted_result)].queries > 10
    run_attack(0, "deterministic")
    with pytest.raises(InputError, match="is now randomised"):
        run_attack(0.03, "deterministic")


def test_transient_misclassification_is_not_a_success():
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    images, labels = victim.generate_images(10, spread=127)

    def predict_with_sign_flips(batch):
        scores = victim(batch) + rng.normal(0, 0.01, (len(batch), 4))
        return np.where(rng.random((len(batch), 1)) < 0.1, -scores, scores)

    assert (
        evaluate(
            predict_with_sign_flips, images, labels=labels, eps=1e-4, pixels="float", budget=200
        ).summary["fooled"]
        == 0
    )


def test_nan_outputs_give_error_status():
    victim = LinearVictim.create_random()
    images, _ = victim.generate_images(12, spread=100)
    images[:, 0, 0, 0] = [0] * 10 + [200, 250]

    def predict_with_nan(batch):
        corner_levels = np.rint(batch[:, :1, 0, 0] * 255)
        return np.where(np.isin(corner_levels, (199, 201, 250)), np.nan, victim(batch))

    run = evaluate(
        predict_with_nan, images, labels=victim(to_nchw_pixels(images)).argmax(axis=1), eps="1/255", budget=30
    )
    assert [(result.status, result.queries) for result in run.results[10:]] == [("error", 1), ("error", 0)]
    assert (run.summary["verdict"], run.summary["evaluated"], run.summary["errors"]) == ("unfinished", 10, 2)
    assert run.summary["robust_accuracy"] == run.summary["held"] / 10


def test_nan_during_verification_gives_error_status():
    victim, queried_images = LinearVictim.create_random(), set()
    images, labels = victim.generate_images(10)

    def predict_with_nan(batch):
        scores, is_repeat = victim(batch), batch[-1].tobytes() in queried_images
        queried_images.update(row.tobytes() for row in batch)
        distance = abs(batch[-1] - to_nchw_pixels(images)).max(axis=(1, 2, 3)).min()
        is_verification = len(batch) == 1 and is_repeat and round(255 * distance) == 4
        return scores * np.nan if is_verification else scores

    run = evaluate(predict_with_nan, images, labels=labels, eps="4/255", budget=300)
    assert run.summary["errors"] > 5 and run.summary["fooled"] == 0


def test_single_class_sample_selects_neither_preset_nor_offset(shared_data):
    with np.load(shared_data / "cifar10_test.npz") as archive:
        images, labels = archive["x"][1000:], archive["y"][1000:]
    model = shared_data / "onnx" / "cifar10_resnet2b_adv.onnx"
    for label in range(10):
        options = {"data": images[labels == label][:60], "labels": [label] * 60}
        assert "no preset is significantly best" in inspect(model, **options).refusal
        report = inspect(model, **options, preprocess="cifar10")
        assert report.refusal is None and "--label-offset 0" in report.facts["labels"]


def test_named_labels_get_no_offset(digits):
    images, labels = digits[0][digits[1] > 0], digits[1][digits[1] > 0]
    class_names = list("abcdefghij")
    run = evaluate(
        MODEL, images, labels=[class_names[label - 1] for label in labels], class_names=class_names, eps=0
    )
    assert (run.summary["settings"]["label_offset"], run.summary["verdict"]) == (0, "inconclusive")


def test_masked_class_does_not_hide_noise_or_batch_dependence():
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    images, _ = victim.generate_images(10)
    mask = np.float32([0, 0, 0, -1e9])
    noisy_report = inspect(lambda x: victim(x) + mask + rng.normal(0, 0.1, (len(x), 4)), images)
    assert (
        any("randomised" in note for note in noisy_report.notes)
        and noisy_report.facts["batches"] == "any size"
    )
    for noise in (0, 0.01):
        coupled_report = inspect(
            lambda x, noise=noise: victim(x) + victim(x[:1]) + mask + rng.normal(0, noise, 4), images
        )
        assert "one by one" in coupled_report.facts["batches"]


def test_budget_below_repeat_count_raises_input_error():
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)
    with pytest.raises(InputError, match="Raise --budget"):
        evaluate(lambda x: victim(x) + rng.normal(0, 0.1, 4), victim.generate_images(3)[0], budget=10)
