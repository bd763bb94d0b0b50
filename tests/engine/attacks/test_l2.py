"""Tests of attacks with `--norm l2`."""

import numpy as np
import pytest
from devices import HostAccelerator, use_device
from mock_server import MockServer
from PIL import Image
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, compare, evaluate, load_run, verify

VICTIM = LinearVictim.create_random((3, 6, 8), classes=2)
IMAGES, LABELS = VICTIM.generate_images(12, spread=60)
# For two classes, the smallest L2 norm is the margin over the norm of its gradient.
EXACT_DISTANCES = np.abs(np.diff(VICTIM(to_nchw_pixels(IMAGES)))).ravel() / np.linalg.norm(
    np.diff(VICTIM.weights) * 255 / 256
)


def run_attack(model=VICTIM, **options):
    return evaluate(model, IMAGES, labels=LABELS, **{"norm": "l2", "eps": 0.15, "budget": 40} | options)


@pytest.mark.parametrize("options", [{}, {"pixels": "float", "target": "random"}], ids=str)
def test_search_approaches_the_exact_minimum(options):
    """A random direction would reach about a twelfth of the optimal loss decrease."""
    run = run_attack(budget=600, **options)
    is_fooled = np.array([result.status == "fooled" for result in run.results])
    is_reachable, is_unreachable = EXACT_DISTANCES < 0.6 * 0.15, EXACT_DISTANCES > 1.05 * 0.15
    assert is_reachable.sum() >= 3 and is_unreachable.any()
    assert is_fooled[is_reachable].all() and not is_fooled[is_unreachable].any()
    assert all(0.14 < result.distance <= 0.15 for result in run.results if result.status == "fooled")


def create_green_magenta_wave(pixels):
    return np.reshape([-1, 2, -1], (3, 1, 1)) * np.cos(np.arange(72) * 2 * np.pi / 27) * np.ones_like(pixels)


def compute_anisotropy(pixels):
    return sum(np.roll(pixels, shift, 1) - np.roll(pixels, shift, 2) for shift in (-1, 1))


@pytest.mark.parametrize("create_gradient", [create_green_magenta_wave, compute_anisotropy])
def test_photo_search_finds_typical_gradient_in_few_queries(create_gradient):
    """The boundary is at half of eps. A generic search of 15,552 dimensions needs thousands of queries."""
    images = np.random.default_rng(0).integers(118, 139, (1, 72, 72, 3)).astype(np.uint8)
    gradient = create_gradient((pixels := to_nchw_pixels(images))[0]).ravel()
    weights = np.outer(gradient / np.linalg.norm(gradient), [1, 0])

    def classify(batch):
        return (batch - pixels).reshape(len(batch), -1) @ weights + [0.5, 0]

    assert evaluate(classify, images, norm="l2", eps=1, budget=200, trust_setup=True).summary["fooled"] == 1


def mirror_margin(batch):
    """Return scores with VICTIM's label and a margin that increases towards the decision boundary."""
    margins = np.diff(VICTIM(batch))
    return np.hstack([margins * 0, np.where(margins > 0, 1, -1) * (100 - np.abs(margins))])


def round_margin(batch):
    """Round the margin away from 0 to a multiple of 0.25, which preserves the label."""
    margins = np.diff(VICTIM(batch))
    return np.hstack([margins * 0, np.sign(margins) * np.ceil(np.abs(margins) * 4) / 4])


def create_noisy_model():
    rng = np.random.default_rng(0)
    return lambda batch: VICTIM(batch) + rng.normal(0, 0.05, (len(batch), 2))


@pytest.mark.parametrize(
    ("create_model", "options", "expected_attack"),
    [
        (lambda: mirror_margin, {}, "label-check"),
        (lambda: VICTIM, {"feedback": "label"}, "mosaic-label"),
        (lambda: round_margin, {}, "mosaic-es"),
        (create_noisy_model, {}, "mosaic-es"),
    ],
    ids=["misleading", "label-only", "rounded", "noisy"],
)
def test_defended_model_is_not_reported_as_robust(create_model, options, expected_attack):
    run = run_attack(create_model(), budget=1200, min_robust_accuracy=0.75, workers=1, **options)
    is_fooled = np.array([result.status == "fooled" for result in run.results])
    assert is_fooled[EXACT_DISTANCES < 0.6 * 0.15].all() and run.summary["fooled_by"][expected_attack]
    assert not run.summary["gate"]["passed"]


def test_label_check_marks_explicit_attack_on_mirrored_margin_inconclusive():
    summary = run_attack(mirror_margin, attack="mosaic", budget=1024).summary
    assert summary["verdict"] == "inconclusive" and "label-only search fooled" in summary["doubts"][0]


def test_results_are_equal_on_an_accelerator_and_a_server(tmp_path):
    expected_outcomes = get_outcomes(run_attack(preprocess="unit"))
    with use_device(HostAccelerator()):
        assert (
            get_outcomes(run_attack(VICTIM.save(tmp_path / "m.onnx"), preprocess="unit")) == expected_outcomes
        )
    with MockServer(VICTIM, (-1, *VICTIM.shape)) as server:
        run = run_attack(server.url, workers=2, preprocess="unit")
    assert get_outcomes(run) == expected_outcomes and count_reported_rows(run) == server.row_count


def test_command_line_run_is_verified_compared_and_reported(fissure, small_run):
    exit_status, stdout, _ = fissure(*small_run.command, "--norm", "l2", "--eps", "0.1,1.5")
    assert exit_status == 0 and "eps 1.5 (L2)" in stdout
    run = load_run(small_run.output_directory)
    assert verify(run).passed and "1.5 in the L2 norm" in (run.directory / "report.html").read_text()
    with pytest.raises(InputError, match="has --norm l2, but"):
        compare(run, small_run.run(out=None))
    result = next(result for result in run.parts[0].results if result.file)
    path, clean_image = run.directory / "eps-0.1" / result.file, small_run.images[int(result.image)]
    assert np.linalg.norm((np.array(Image.open(path), int) - clean_image) / 255) == pytest.approx(
        result.distance, 1e-4
    )
    Image.fromarray(clean_image + 2).save(path)
    assert "its L2 distance from the clean image is 0.1215" in verify(run).mismatches[0].problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "l1"}, "Choose linf or l2"),
        ({"eps": None}, "needs --eps"),
        ({"eps": -1}, "--eps is -1"),
        ({"eps": "min"}, "does not support --eps min"),
        ({"jpeg_quality": 90}, "does not support --perturb source"),
        ({"attack": "gfcs", "norm": "linf"}, "gfcs does not support --norm linf"),
        ({"parameters": {"sigma": 0}, "attack": "mosaic-label"}, "sigma and rate must be"),
        ({"parameters": {"without": "flips"}, "attack": "mosaic"}, "no parameter without. It has: opening"),
        ({"attack": "rays"}, "rays does not support --norm l2"),
    ],
)
def test_unsupported_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run_attack(**options)
