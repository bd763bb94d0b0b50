import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from victims import get_outcomes, to_nchw_pixels

from fissure.engine import InputError, evaluate, inspect, load_run, verify
from fissure.engine.device.cpu import Device
from fissure.engine.kernels.slot_update import LOGITS, PROBABILITIES, OutputSpec, decode_output
from fissure.engine.kernels.top_k import select_top_scores

CLASS_NAMES = ["cat", "Hot dog", "=owl", "émeu"]
OPTIONS = {"eps": "3/255", "budget": 100}
OUTPUT_FORMATS = {
    "pairs": lambda pairs: pairs,
    "unsorted": lambda pairs: pairs[::-1],
    "mapping": dict,
    "records": lambda pairs: [{"label": name, "score": score} for name, score in pairs],
}


def create_top_k_model(victim, top_k, format_pairs=list, names=CLASS_NAMES):
    def predict(batch):
        scores = victim(batch)
        top_indices = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
        # The offset `index / 4096` breaks ties as argmax does, regardless of pair order.
        return [
            format_pairs([(names[index], row[index] - index / 4096) for index in order])
            for row, order in zip(scores, top_indices, strict=True)
        ]

    return predict


def select_top_k(scores, top_k):
    top_k_rows = np.zeros((1, 2 * top_k), np.float32)
    Device().bind(select_top_scores, np.float32([scores]), top_k_rows)(1)
    return top_k_rows[0]


@given(
    st.lists(st.integers(-5, 5), min_size=2, max_size=12),
    st.integers(1, 14),
    st.integers(0, 1),
    st.booleans(),
)
def test_top_k_loss_equals_full_loss_if_relevant_classes_are_listed(scores, top_k, reference_class, targeted):
    row, top_indices = select_top_k(scores, top_k), np.argsort(-np.array(scores), kind="stable")[:top_k]
    assert row[top_k : top_k + len(top_indices)].tolist() == top_indices.tolist()
    full_decoded = decode_output(
        np.float32(scores), reference_class, OutputSpec(LOGITS, np.float32(0), targeted)
    )
    top_k_decoded = decode_output(
        row, reference_class, OutputSpec(LOGITS, np.float32(0), targeted, top_k=top_k)
    )
    assert top_k_decoded[0] == full_decoded[0]
    if top_k >= len(scores) or (top_k > 1 and reference_class in top_indices and not targeted):
        assert top_k_decoded == pytest.approx(full_decoded, abs=1e-5)


def test_unlisted_scores_do_not_affect_loss():
    def compute_loss(scores, top_k, targeted):
        return decode_output(
            select_top_k(scores, top_k), 0, OutputSpec(PROBABILITIES, np.float32(0), targeted, top_k=top_k)
        )[1]

    assert (
        compute_loss([0.1, 0.5, 0.4], 2, True)
        == compute_loss([0.2, 0.45, 0.35], 2, True)
        > compute_loss([0.3, 0.5, 0.2], 2, True)
    )
    assert (
        compute_loss([0.6, 0.3, 0.1], 1, False)
        == compute_loss([0.6, 0.2, 0.2], 1, False)
        > compute_loss([0.5, 0.3, 0.2], 1, False)
    )
    assert (
        decode_output(select_top_k([1, np.nan, 2], 2), 0, OutputSpec(LOGITS, np.float32(0), False, top_k=2))[
            0
        ]
        == -1
    )


@pytest.mark.parametrize("form", OUTPUT_FORMATS)
def test_open_set_names_match_full_score_results(small_run, form):
    labels = [CLASS_NAMES[label].upper().replace(" ", "_") for label in small_run.labels]
    run = evaluate(
        create_top_k_model(small_run.victim, 2, OUTPUT_FORMATS[form]),
        small_run.images,
        labels=labels,
        out=small_run.output_directory,
        **OPTIONS,
    )
    full_score_run = evaluate(
        lambda batch: small_run.victim(batch) - np.arange(4) / 4096, small_run.data, **OPTIONS
    )
    assert [row[1:3] for row in get_outcomes(run)] == [row[1:3] for row in get_outcomes(full_score_run)]
    stored_run = load_run(small_run.output_directory)
    assert [stored_run.get_class_name(row.prediction) for row in stored_run.results] == [
        CLASS_NAMES[row.prediction] for row in full_score_run.results
    ]
    with (small_run.output_directory / "results.csv").open(encoding="utf-8") as file:
        assert {row["label_name"] for row in csv.DictReader(file)} == {"cat", "Hot dog", "'=owl", "émeu"}
    assert verify(run, create_top_k_model(small_run.victim, 2), small_run.images).passed


def test_known_class_names_keep_their_indices(small_run):
    truncated_run = small_run.run(feedback="top3", target="random", out=None)
    for names, flags in (
        (CLASS_NAMES, {"class_names": CLASS_NAMES}),
        (range(4), {"class_names": list("abcd")}),
    ):
        model = create_top_k_model(
            small_run.victim,
            4,
            lambda pairs: [(name, np.ceil(score * 256) / 256) for name, score in pairs],
            names,
        )
        run = evaluate(model, small_run.data, feedback="top3", target="random", **OPTIONS | flags)
        assert get_outcomes(run) == get_outcomes(truncated_run)
    assert get_outcomes(truncated_run) != get_outcomes(small_run.run(target="random", out=None))


def test_class_directories_and_named_target_work_with_open_set(small_run):
    for index, (image, label) in enumerate(zip(small_run.images, small_run.labels, strict=True)):
        (directory := small_run.directory / "photos" / "test" / CLASS_NAMES[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(directory / f"{index}.png")
    run = evaluate(
        create_top_k_model(small_run.victim, 3),
        small_run.directory / "photos",
        target="hot dog",
        eps="16/255",
        budget=300,
    )
    assert run.summary["left_out"] == (small_run.labels == 1).sum()
    assert {run.get_class_name(result.prediction) for result in run.results if result.status == "fooled"} == {
        "Hot dog"
    }


def test_name_output_selects_label_only_attack(small_run):
    run = evaluate(
        lambda batch: [CLASS_NAMES[index] for index in small_run.victim(batch).argmax(1)],
        small_run.images,
        **OPTIONS,
    )
    expected_run = small_run.run(feedback="label")
    assert (
        run.summary["fooled_by"]
        == expected_run.summary["fooled_by"]
        == {"rays": expected_run.summary["fooled"]}
    )
    assert [row.queries for row in run.results] == [row.queries for row in expected_run.results]


def test_target_absent_from_outputs_gives_inconclusive_verdict(small_run):
    run = evaluate(create_top_k_model(small_run.victim, 2), small_run.images, target="whale", **OPTIONS)
    assert run.summary["verdict"] == "inconclusive"


def test_variable_length_and_empty_lists_are_accepted(small_run):
    def filter_confident(pairs):
        return [(name, score) for name, score in pairs if score > 1]

    run = evaluate(
        create_top_k_model(small_run.victim, 4, filter_confident), small_run.images, eps="16/255", budget=200
    )
    assert "(no label)" in run.summary["open_classes"].values() and run.summary["success_rate"] > 0.8


@pytest.mark.parametrize("feedback", ["top0", "top101", "top", "top5 ", 5])
def test_invalid_feedback_raises_input_error(small_run, feedback):
    with pytest.raises(InputError, match="top1 to top100"):
        small_run.run(feedback=feedback)


def test_label_spelled_differently_from_model_output_is_flagged(large_run):
    labels = [["cat", "hot dog", "=owl", "emu"][label] for label in large_run.labels[:100]]
    summary = evaluate(
        create_top_k_model(large_run.victim, 2), large_run.images[:100], labels=labels, budget=5
    ).summary
    assert summary["robust_accuracy"] is None and "never predicts 'emu'" in summary["doubts"][0]


def test_resume_rejects_changed_label_only_model(small_run):
    def create_label_model(victim):
        return lambda batch: victim(batch).argmax(1)

    options = {"out": small_run.output_directory, "eps": "8/255", "budget": 300, "labels": "none"}
    first_run = evaluate(create_label_model(small_run.victim), small_run.data, **options)
    assert (
        evaluate(create_label_model(small_run.victim), small_run.data, **options).results == first_run.results
    )
    clean_images = to_nchw_pixels(small_run.images)

    def predict_hardened(batch):
        """Return the true label within L-inf distance 0.04 of a clean image, else the original label."""
        distances = np.abs(batch[:, None] - clean_images).max(axis=(2, 3, 4))
        return np.where(
            distances.min(1) < 0.04,
            small_run.labels[distances.argmin(1)],
            create_label_model(small_run.victim)(batch),
        )

    with pytest.raises(InputError, match="the model has changed"):
        evaluate(predict_hardened, small_run.data, **options)


def test_randomised_model_is_detected_from_name_outputs(small_run):
    rng = np.random.default_rng(0)
    report = inspect(
        lambda batch: [CLASS_NAMES[index] for index in rng.integers(0, 4, len(batch))], small_run.images
    )
    assert any("randomised" in note for note in report.notes)


def test_label_matching_part_of_output_name_is_flagged(small_run):
    model = create_top_k_model(small_run.victim, 2, names=["cat, Felis catus", *CLASS_NAMES[1:]])
    image_indices = [*np.flatnonzero(small_run.labels != 0), np.flatnonzero(small_run.labels == 0)[0]]
    summary = evaluate(
        model,
        small_run.images[image_indices],
        labels=np.take(CLASS_NAMES, small_run.labels[image_indices]),
        budget=5,
    ).summary
    assert "never predicts 'cat'" in summary["doubts"][0]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ('{"label": "cat"}', "more than a label"),
        ("0.93:3:cat", "more than a label"),
        ({"label": 3, "confidence": 0.9}, "must have the keys"),
    ],
)
def test_ambiguous_output_raises_input_error(small_run, output, message):
    with pytest.raises(InputError, match=message):
        inspect(lambda batch: [output] * len(batch), small_run.images)


@pytest.mark.parametrize(
    ("row", "output"),
    [
        ((3, 0.9), "probabilities, as a top-k list"),
        (["cat", 0.9], "probabilities, as a top-k list"),
        ((3.0, 0.9), "logits of 2 classes"),
        ([[3.0, 0.9]], "logits of 2 classes"),
    ],
)
def test_label_score_pair_is_distinguished_from_two_scores(small_run, row, output):
    assert inspect(lambda batch: [row] * len(batch), small_run.images).facts["output"].endswith(output)


def test_adversarial_examples_transfer_to_model_with_name_outputs(small_run):
    run = small_run.run(class_names=CLASS_NAMES)
    verification = verify(run, create_top_k_model(small_run.victim, 2))
    assert (
        verification.other_model and verification.fooled == verification.eligible == run.summary["fooled"] > 0
    )
