"""Tests of the attacks that `auto` selects, and of plans with several attacks."""

from collections import Counter

import numpy as np
import pytest
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels, write_linear_generator

from fissure.engine import InputError, evaluate

VICTIM = LinearVictim.create_random()
IMAGES, LABELS = VICTIM.generate_images(40)


def run_attack(model=VICTIM, **options):
    return evaluate(model, IMAGES, **{"labels": LABELS, "eps": "3/255", "budget": 60} | options)


@pytest.mark.parametrize(
    ("feedback", "surrogate", "expected_attack"),
    [
        ("scores", False, "mosaic"),
        ("label", False, "rays"),
        ("scores", True, "guided"),
        ("label", True, "guided"),
    ],
)
def test_auto_results_equal_those_of_selected_attack(tmp_path, feedback, surrogate, expected_attack):
    options = {
        "feedback": feedback,
        "surrogates": [VICTIM.save_surrogate(tmp_path / "s.onnx", 2)] * surrogate,
    }
    auto_run = run_attack(**options)
    assert auto_run.summary["auto"].startswith(expected_attack) and auto_run.summary["verdict"] == "complete"
    assert get_outcomes(auto_run) == get_outcomes(run_attack(attack=expected_attack, **options))


def test_label_feedback_hides_scores_from_attack():
    def predict_cube_root(batch):
        return np.cbrt(VICTIM(batch))

    assert get_outcomes(run_attack(feedback="label")) == get_outcomes(
        run_attack(predict_cube_root, feedback="label")
    )
    assert get_outcomes(run_attack()) != get_outcomes(run_attack(predict_cube_root))
    assert run_attack(attack="square", feedback="label").summary["verdict"] == "inconclusive"


def test_multiple_attacks_give_worst_case_with_separate_budgets(tmp_path, ort_row_counts):
    model = VICTIM.save(tmp_path / "m.onnx")
    combined_run = run_attack(model, attack=["nes", "square"], preprocess="unit")
    assert count_reported_rows(combined_run) == ort_row_counts.total
    nes_results, square_results = (run_attack(attack=name).results for name in ("nes", "square"))
    for result, nes_result, square_result in zip(
        combined_run.results, nes_results, square_results, strict=True
    ):
        expected = (
            ("fooled", nes_result.queries)
            if nes_result.status == "fooled"
            else (square_result.status, 60 + square_result.queries)
        )
        assert (result.status, result.queries) == expected
    fooled_by = Counter(result.attack for result in combined_run.results if result.status == "fooled")
    assert combined_run.summary["fooled_by"] == fooled_by and len(fooled_by) == 2


def test_image_is_unfinished_until_last_attack_fails(tmp_path):
    call_count = 0

    def predict_until_interrupt(batch):
        nonlocal call_count
        call_count += 1
        if call_count == 100:  # the first attack takes 60 calls
            raise KeyboardInterrupt
        return VICTIM(batch)

    options = {"attack": ["nes", "square"], "batch_size": 40}
    with pytest.raises(KeyboardInterrupt):
        run_attack(predict_until_interrupt, out=tmp_path, **options)
    csv_text = (tmp_path / "results.csv").read_text()
    assert ",held," not in csv_text and ",unfinished,60," in csv_text
    assert get_outcomes(run_attack(out=tmp_path, **options)) == get_outcomes(run_attack(**options))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"attack": ["auto", "mosaic"]}, "given twice"),
        ({"parameters": {"opening": 2}}, "auto has no parameter opening"),
        ({"attack": "energy", "parameters": {"p": 1}}, "It has: basis"),
        ({"attack": "square", "prior": "x.npz"}, "uses no --prior"),
        ({"attack": "mosaic", "surrogates": "x.onnx"}, "uses no --surrogate"),
        ({"attack": "guided"}, "needs --surrogate"),
        ({"attack": "mosaic", "parameters": {"without": "circles"}}, "without must be a proper subset"),
        ({"attack": ["square", "energy"], "parameters": {"hopeless": "batch"}}, "must come first"),
        ({"feedback": "logits"}, "scores, label, or top1"),
    ],
    ids=str,
)
def test_invalid_attack_options_raise_input_error(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_attack(**options)


@pytest.mark.parametrize("attack", ["auto", ["auto", "square"], ["square", "auto"]], ids=str)
def test_search_without_boundary_fails_gate_in_any_attack_order(attack):
    clean_pixels = to_nchw_pixels(IMAGES)

    def predict_nearest_label(batch):
        """Return the one-hot label of the nearest clean image."""
        nearest_indices = np.square(batch[:, None] - clean_pixels).sum((2, 3, 4)).argmin(1)
        return np.eye(4, dtype=np.float32)[
            np.where(np.ptp(batch, (1, 2, 3)) > 0.9, LABELS[0], LABELS[nearest_indices])
        ]

    options = {"eps": "2/255", "budget": 60, "min_robust_accuracy": 0.1}
    summary = evaluate(predict_nearest_label, IMAGES, labels=LABELS, attack=attack, **options).summary
    assert "never reached the decision boundary" in summary["doubts"][0] and not summary["gate"]["passed"]


def test_prior_is_passed_only_to_attack_of_matching_kind(tmp_path):
    prior = write_linear_generator(tmp_path / "tremba.npz", VICTIM.shape)
    summary = run_attack(attack=["auto", "tremba"], prior=prior).summary
    assert (
        summary["fooled_by"]["mosaic"] == run_attack().summary["fooled"] > 0
        and "tremba" in summary["fooled_by"]
    )
