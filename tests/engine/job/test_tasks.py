"""Tests of multi-label and embedding runs: criteria, input errors, stored files and CLI commands."""

import csv
import json
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_server import MockServer
from task_victims import (
    CASES,
    EMBEDDER,
    LABEL_NAMES,
    MIN_LEVELS,
    TAGGER,
    create_images,
    create_victim,
    load_saved_pixels,
)
from victims import LinearVictim, build_onnx_model, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, compare, evaluate, inspect, load_run, verify
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.tasks import format_label_set
from fissure.engine.device.cpu import Device
from fissure.engine.kernels.buffers import RUNNING
from fissure.engine.threat.criteria import EmbeddingCriterion, MultiLabelCriterion

IMAGES = create_images()[:-1]
OPTIONS = {"preprocess": "unit", "eps": "8/255", "budget": 100, "workers": 1, "batch_size": 4}
MULTILABEL_OPTIONS = OPTIONS | {"task": "multilabel", "class_names": LABEL_NAMES}
EMBEDDING_OPTIONS = OPTIONS | CASES["own-embedding"].options | {"trust_setup": True}
SIGMOID_HEAD = [("Sigmoid", [], {})]


def get_statuses(run):
    return [result.status for result in run.results]


def compute_kernel_margin(criterion, output, reference):
    slots = SlotPool(Device(), 1, AttackContext((1, 1, 1), 0, True, 1))
    slots.buffers.slot_states["state"], margins = RUNNING, np.zeros((1, 1), np.float32)
    criterion.bind_kernel(Device(), slots.buffers, output[None], reference.values[None], margins)(1)
    return margins[0, 0]


def create_vectors(*values):
    return st.lists(st.sampled_from(values), min_size=3, max_size=3).map(np.float32)


@given(
    create_vectors(0, 0.1, 0.25, 0.5, 0.9, 1, np.nan, np.inf),
    st.sets(st.integers(0, 2)),
    st.dictionaries(st.integers(0, 2), st.integers(-1, 1)),
    st.booleans(),
)
def test_label_kernel_matches_host_including_ties(output, labels, targets, is_probability):
    criterion = MultiLabelCriterion(3, (0.1, 0.5, 0.9), is_probability, not is_probability, targets=targets)
    reference = criterion.create_reference(output, format_label_set(labels))
    margin = compute_kernel_margin(criterion, output, reference)
    assert np.isnan(margin) != criterion.is_valid_output(output)
    assert np.isnan(margin) or (margin > 0) == criterion.predict(output, reference).class_index


@given(
    create_vectors(0, 1, -2, 3e5, 1e-6, np.nan, -np.inf), create_vectors(0, 1, -2, 5), st.floats(-0.9, 0.9)
)
def test_cosine_kernel_matches_host(output, reference_output, threshold):
    criterion = EmbeddingCriterion(3, threshold)
    reference = criterion.create_reference(reference_output, None)
    margin = compute_kernel_margin(criterion, output, reference)
    assert np.isnan(margin) != criterion.is_valid_output(output)
    if not np.isnan(margin):
        assert margin == pytest.approx(criterion.predict(output, reference).score - threshold, 2e-3, 1e-6)


@pytest.mark.parametrize(
    ("head", "options", "min_levels"),
    [
        ([], {}, MIN_LEVELS),
        (SIGMOID_HEAD, {}, MIN_LEVELS),
        # Each grey level lowers the logit of the label `cat` by 36 / 256, from 0.5605.
        ([], {"threshold": (0.6, 0.5, 0.5)}, 2),
        (SIGMOID_HEAD, {"threshold": "0.6,0.5,0.5"}, 2),
        (SIGMOID_HEAD, {"threshold": 0.6, "output_kind": "sigmoid"}, 2),
        ([], {"threshold": 0.2, "output_kind": "logit"}, 3),
        ([], {"threshold": -0.2}, 6),
        ([], {"target": "add:Dog"}, 5 * MIN_LEVELS),
        ([], {"target": "cat", "feedback": "label"}, MIN_LEVELS),
    ],
)
def test_thresholds_and_targets_give_known_minimal_eps(tmp_path, head, options, min_levels):
    model = TAGGER.save(tmp_path / "model.onnx", head=head)
    run = evaluate(model, IMAGES[:1], **MULTILABEL_OPTIONS | {"eps": "min", "budget": 600} | options)
    assert run.results[0].linf == min_levels / 255


def test_labels_determine_which_images_are_attacked():
    labels = [["cat", "hot dog"], ["cat"], ["hot dog"], ["cat", "dog", "hot dog"]]
    run = evaluate(TAGGER, IMAGES, labels=labels, **MULTILABEL_OPTIONS)
    assert get_statuses(run) == ["fooled"] + ["misclassified"] * 3
    assert (run.summary["clean_accuracy"], run.summary["robust_accuracy"]) == (0.25, 0)
    targeted_run = evaluate(TAGGER, IMAGES, labels=labels, target="hide:cat", **MULTILABEL_OPTIONS)
    assert [(result.image, result.status) for result in targeted_run.results] == [
        (name, "fooled") for name in "013"
    ]
    assert (targeted_run.summary["left_out"], targeted_run.summary["robust_accuracy"]) == (1, None)
    assert (
        evaluate(TAGGER, IMAGES, target="hide:dog", **MULTILABEL_OPTIONS).summary["verdict"] == "inconclusive"
    )


def test_multi_label_command_writes_verifiable_run(fissure, tmp_path):
    TAGGER.save("model.onnx", head=SIGMOID_HEAD)
    np.savez("data.npz", x=IMAGES, y=[[1, 0, 1]] * 3 + [[0, 0, 0]])
    (tmp_path / "classes.txt").write_text("=cat<b>\ndog\nhot dog\n")
    (tmp_path / "thresholds.json").write_text('{"dog": 0.5, "hot dog": 0.5, "=cat<b>": 0.6}')
    command = shlex.split(
        "attack model.onnx data.npz --task multilabel --classes classes.txt --threshold thresholds.json "
        "--preprocess unit --budget 100 --min-robust-accuracy 0.5 --eps"
    )
    assert fissure(*command, "1/255", "--out", "held")[0] == 0
    exit_status, stdout, _ = fissure(*command, "3/255", "--out", "run")
    assert exit_status == 1 and "above probability 0.5 to 0.6; the attack must change any label" in stdout
    with (tmp_path / "run" / "results.csv").open() as file:
        row = next(csv.DictReader(file))
    keys = "label_set", "prediction_set", "label_name", "prediction_name"
    assert [row[key] for key in keys] == ["0 2", "2", "'=cat<b>; hot dog", "hot dog"]
    report_html = (tmp_path / "run" / "report.html").read_text()
    assert (
        "<td>=cat&lt;b&gt;</td>\n<td>3 of 3</td>".replace("\n", "") in report_html
        and "cat<b>" not in report_html
    )

    run = load_run("run")
    assert run.get_adversarial_dataset()[0][1].tolist() == [1, 0, 1]
    assert "- `=cat<b>`: flipped in 3 of 3" in (tmp_path / "run" / "summary.md").read_text()
    rerun = evaluate(
        "model.onnx",
        "run/adversarial",
        labels="run/adversarial-labels.csv",
        **MULTILABEL_OPTIONS | {"threshold": 0.6},
    )
    assert [(result.label_set, result.status) for result in rerun.results] == [("0 2", "misclassified")] * 3
    assert fissure(*shlex.split(run.summary["command"])[1:])[0] == 1
    assert load_run("run-again").results == run.results
    (tmp_path / "thresholds.json").write_text("[0.6, 0.5, 0.4]")
    assert "criterion was" in fissure(*command, "3/255", "--out", "run")[2]
    assert fissure("verify", "run")[0] == 0
    for fields in ({"prediction_set": "1"}, {"label_set": "2"}, {"status": "misclassified"}):
        tampered_run = replace(run, results=[run.results[0]._replace(**fields), *run.results[1:]])
        assert not verify(tampered_run).passed


def test_label_ranking_orders_by_flip_count(tmp_path):
    victim = LinearVictim.create_random()
    victim.bias[1] += 1200
    images, _ = victim.generate_images(40)
    run = evaluate(victim, images, task="multilabel", eps="6/255", budget=60, out=tmp_path)
    flip_counts = np.zeros(4, int)
    for result, clean_image in zip(run.results, to_nchw_pixels(images), strict=True):
        if result.file:
            flip_counts += (victim(load_saved_pixels(run, result))[0] > 0) != (
                victim(clean_image[None])[0] > 0
            )
    report_html = (tmp_path / "report.html").read_text()
    html_offsets = [
        report_html.find(f"<td>label {label_index}</td><td>{flip_count} of 40</td>")
        for label_index, flip_count in enumerate(flip_counts)
        if flip_count
    ]
    assert len(html_offsets) >= 3 and min(html_offsets) > 0
    assert np.diff(flip_counts[flip_counts > 0][np.argsort(html_offsets)]).max() <= 0


def test_pairs_run_records_references_and_verifies(fissure, tmp_path):
    EMBEDDER.save("model.onnx")
    np.save("data.npy", create_images())
    (tmp_path / "pairs.csv").write_text("image,reference,match\n0,1,1\n0,4,0\n2,3,0\n4,4,1\n")
    options = EMBEDDING_OPTIONS | {"pairs": "pairs.csv", "out": "run"}
    run = evaluate("model.onnx", "data.npy", **options)
    assert [(r.image, r.reference, r.label, r.status, r.prediction) for r in run.results] == [
        ("0", "1", 1, "fooled", 0),
        ("0#2", "4", 0, "fooled", 1),
        ("2", "3", 0, "misclassified", 1),
        ("4", "4", 1, "held", 1),
    ]
    assert run.results[0].score <= EMBEDDING_OPTIONS["threshold"] < run.results[1].score
    assert load_run("run").results == run.results and run.summary["robust_accuracy"] == 0.25
    assert fissure("verify", "run")[0] == 0
    assert not verify(replace(run, results=[run.results[0]._replace(reference="4"), *run.results[1:]])).passed
    (tmp_path / "pairs.csv").write_text("image,reference,match\n0,2,1\n0,4,0\n2,3,0\n4,4,1\n")
    with pytest.raises(InputError, match="Cannot resume"):
        evaluate("model.onnx", "data.npy", **options)


def test_embedding_gate_comparison_and_transfer(tmp_path):
    model, gate_options = EMBEDDER.save(tmp_path / "model.onnx"), {"min_robust_accuracy": 0.5}
    strict_run = evaluate(model, IMAGES, **EMBEDDING_OPTIONS, **gate_options, out=tmp_path / "strict")
    loose_run = evaluate(model, IMAGES, **EMBEDDING_OPTIONS | gate_options | {"threshold": 0.3})
    assert [run.summary["gate"]["passed"] for run in (strict_run, loose_run)] == [False, True]
    _, entry = compare(strict_run, loose_run, out=tmp_path / "comparison.html")
    assert entry.differences["robust_accuracy"].value == 1
    assert "cosine 0.3" in (tmp_path / "comparison.html").read_text()
    with pytest.raises(InputError, match=r"has --task embedding, but .* multilabel"):
        compare(strict_run, evaluate(EMBEDDER, IMAGES, task="multilabel", **OPTIONS))
    for threshold, expected_count in ((0.8, 4), (0.3, 0)):
        transfer = verify(strict_run, EMBEDDER, IMAGES, threshold=threshold, trust_setup=True)
        assert (transfer.eligible, transfer.fooled) == (4, expected_count)
    with pytest.raises(InputError, match="needs --threshold"):
        verify(strict_run, EMBEDDER, IMAGES)


def test_multi_label_comparison_and_transfer_need_same_labels(tmp_path):
    model, labels = TAGGER.save(tmp_path / "model.onnx"), [[0, 2]] * 4
    run = evaluate(model, IMAGES, labels=labels, threshold=0.6, out=tmp_path / "run", **MULTILABEL_OPTIONS)
    with pytest.raises(InputError, match="different labels"):
        compare(run, evaluate(model, IMAGES, labels=[*labels[1:], [0]], **MULTILABEL_OPTIONS))
    with pytest.raises(InputError, match="own thresholds"):
        verify(run, TAGGER, IMAGES)
    with pytest.raises(InputError, match="run's order"):
        verify(run, TAGGER, IMAGES, threshold=0.6, class_names=LABEL_NAMES[::-1])
    assert [verify(run, TAGGER, IMAGES, threshold=threshold).fooled for threshold in (0.6, 0.2)] == [4, 0]


def test_resume_detects_change_of_callable_in_lowest_output(tmp_path):
    evaluate(TAGGER, IMAGES, out=tmp_path, **MULTILABEL_OPTIONS)
    with pytest.raises(InputError, match="the model has changed"):
        evaluate(
            lambda batch: TAGGER(batch) + np.float32([0, 1, 0]), IMAGES, out=tmp_path, **MULTILABEL_OPTIONS
        )


@pytest.mark.parametrize("name", ["two-targets", "forced-match"])
def test_server_eps_series_and_source_perturbation(name, tmp_path):
    case = CASES[name]
    options = OPTIONS | case.options | {"trust_setup": True}
    expected_run = evaluate(case.victim, case.images, **options)
    with MockServer(lambda batch: {"vector": case.victim(batch)}, (-1, 1, 6, 6)) as server:
        assert get_outcomes(evaluate(server.url, case.images, **options)) == get_outcomes(expected_run)
    large_images = case.images.repeat(2, axis=1).repeat(2, axis=2)
    options |= {
        "eps": ["3/255", "8/255"],
        "perturb": "source",
        "interpolation": "box",
        "out": tmp_path / "run",
    }
    run = evaluate(case.victim.save(tmp_path / "model.onnx"), large_images, **options)
    assert [row["fooled"] for row in run.summary["by_eps"]] == [0, 4]
    assert verify(run, data=large_images).passed


@pytest.mark.parametrize("name", ["any-label", "forced-match"])
def test_baseline_restarts_and_larger_budget(name, tmp_path):
    case, labels = CASES[name], {"labels": [[0, 2]] * 4} if name == "any-label" else {}
    options = OPTIONS | case.options | labels | {"eps": "3/255", "restarts": 2, "trust_setup": True}
    model = case.victim.save(tmp_path / "model.onnx")
    evaluate(model, case.images, out=tmp_path / "old", **options | {"budget": 10})
    assert evaluate(model, case.images, out=tmp_path / "old", **options).summary["mean_queries"] == 200
    options |= {"baseline": tmp_path / "old", "out": tmp_path / "new"}
    assert evaluate(model, case.images, **options | {"out": None}).summary["baseline"]["passed"]
    weaker_run = evaluate(model, case.images, **options | {"threshold": 0.6 if labels else 0.4})
    comparison = weaker_run.summary["baseline"]["change"]
    assert (comparison["pairing"], comparison["held_before"], comparison["held_after"]) == (
        "all-adversarial-images",
        4,
        0,
    )
    assert verify(weaker_run, data=case.images).passed
    replay_run = evaluate(case.victim, case.images, **options | {"baseline": weaker_run, "out": None})
    assert (replay_run.summary["baseline"]["replayed"], replay_run.summary["held"]) == (4, 4)


def test_bench_and_mitigations_accept_embedding_model(fissure):
    EMBEDDER.save("model.onnx")
    np.save("data.npy", IMAGES[:1])
    flags = shlex.split("model.onnx data.npy --task embedding --threshold 0.7 --preprocess unit --json")
    exit_status, stdout, _ = fissure("bench", *flags, "--seconds", 0.01, "--batch-size", 2)
    assert exit_status == 0 and json.loads(stdout)[0]["queries_per_second"] > 0
    stdout = fissure("mitigations", *flags, "--budget", 30, "--trust-setup", "--out", "runs")[1]
    assert json.loads(stdout)[0]["robust_accuracy"] == 0


def compute_percentages(batch):
    return 50 + 50 * np.tanh(TAGGER(batch) / 2)


def test_threshold_has_the_units_of_the_output(tmp_path):
    options = MULTILABEL_OPTIONS | {"eps": "min", "budget": 600, "output_kind": "logit"}
    assert evaluate(compute_percentages, IMAGES[:1], **options, threshold=60).results[0].linf == 2 / 255
    with pytest.raises(InputError, match="never negative"):
        evaluate(TAGGER.save(tmp_path / "model.onnx", head=SIGMOID_HEAD), IMAGES, **options)
    graph = TAGGER.build_graph(head=SIGMOID_HEAD)
    onnx.helper.set_model_props(graph, {"fissure": json.dumps({"output_kind": options.pop("output_kind")})})
    onnx.save(graph, tmp_path / "configured.onnx")
    run = evaluate(tmp_path / "configured.onnx", IMAGES[:1], **options, threshold=(0.4, 0.5, 0.5))
    assert run.results[0].linf == 7 / 255


def add_noise(batch, rng=np.random.default_rng(0)):  # noqa: B008
    return TAGGER(batch) + rng.normal(size=(len(batch), 3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TAGGER, MULTILABEL_OPTIONS | {"feedback": "top2"}, "does not support --feedback top2"),
        (TAGGER, MULTILABEL_OPTIONS | {"surrogates": ["timm:resnet18"]}, "does not support --surrogate"),
        (TAGGER, MULTILABEL_OPTIONS | {"target": "random"}, "does not support --target random"),
        (TAGGER, MULTILABEL_OPTIONS | {"target": "hide:owl"}, "no class is known for 'owl'"),
        (TAGGER, MULTILABEL_OPTIONS | {"target": "hide:cat,add:cat"}, "twice"),
        (TAGGER, MULTILABEL_OPTIONS | {"threshold": (0.5, 0.5)}, "has 2 values"),
        (TAGGER, MULTILABEL_OPTIONS | {"threshold": (0, 0.5, 0.5)}, "--output-kind logit"),
        (TAGGER, MULTILABEL_OPTIONS | {"threshold": "missing.csv"}, "existing file"),
        (TAGGER, MULTILABEL_OPTIONS | {"pairs": [(0, 1, 1)]}, "--pairs needs --task embedding"),
        (TAGGER, MULTILABEL_OPTIONS | {"min_robust_accuracy": 0.5}, "needs labels"),
        (TAGGER, OPTIONS | {"threshold": 0.5}, "pass --task multilabel or --task embedding"),
        (TAGGER, OPTIONS | {"labels": [[0, 2], [], [1], [0]]}, "pass --task multilabel"),
        (TAGGER, OPTIONS | {"labels": ["0|2", "1", "0 1", "[2]"]}, "pass --task multilabel"),
        (TAGGER, MULTILABEL_OPTIONS | {"labels": 5}, "its type is int"),
        (compute_percentages, MULTILABEL_OPTIONS, "never negative"),
        (compute_percentages, MULTILABEL_OPTIONS | {"threshold": 0.5}, "never negative"),
        (EMBEDDER, EMBEDDING_OPTIONS | {"pairs": [0, 1, 1]}, "each must be"),
        (add_noise, MULTILABEL_OPTIONS, "does not support a randomised model"),
        (lambda batch: [[("cat", 0.9)]] * len(batch), MULTILABEL_OPTIONS, "top-k list"),
        (EMBEDDER, EMBEDDING_OPTIONS | {"threshold": None}, "needs --threshold"),
        (EMBEDDER, EMBEDDING_OPTIONS | {"threshold": 80}, "Give a cosine similarity"),
        (EMBEDDER, EMBEDDING_OPTIONS | {"target": 1}, "does not support --target"),
        (EMBEDDER, EMBEDDING_OPTIONS | {"labels": [0] * 4}, "takes no labels"),
    ],
)
def test_unsupported_combination_raises_input_error(model, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, IMAGES, **options)


def test_model_without_task_is_rejected_with_task_flag_hint(tmp_path):
    victim = LinearVictim.create_random(classes=64)
    images, _ = victim.generate_images(16)
    for head, flag in ((SIGMOID_HEAD, "multilabel"), ([("Relu", [], {})], "embedding")):
        model = victim.save(tmp_path / "model.onnx", head=head)
        assert f"Pass --task {flag}" in inspect(model, images, preprocess="unit").refusal
        assert inspect(model, images, preprocess="unit", task="classification").refusal is None
        assert inspect(model, images, preprocess="unit", task=flag, threshold=0.9).refusal is None
        assert "does not infer it" in inspect(model, images, task=flag, threshold=0.9).refusal
    model.with_suffix(".fissure.json").write_text(json.dumps({"task": "embedding", "threshold": 0.9}))
    assert evaluate(model, images, preprocess="unit", eps=0).summary["task"] == "embedding"


def test_class_score_output_is_not_selected_as_embedding(tmp_path):
    nodes = [("Flatten", ["image"], "features", {}), ("MatMul", ["features", "matrix"], "logits", {})]
    outputs, path = {"features": (36,), "logits": (3,)}, tmp_path / "model.onnx"
    onnx.save(build_onnx_model(nodes, {"image": (1, 6, 6)}, outputs, {"matrix": np.ones((36, 3))}), path)
    with pytest.raises(InputError, match="would read logits"):
        evaluate(path, IMAGES, **EMBEDDING_OPTIONS)
    run = evaluate(path, IMAGES, output="features", **EMBEDDING_OPTIONS | {"eps": 0})
    assert run.summary["settings"]["output"]["classes"] == 36
    path = tmp_path / "clip.onnx"
    onnx.save(build_onnx_model(nodes, {"image": (1, 6, 6), "input_ids": (77,)}, outputs, {}), path)
    with pytest.raises(InputError, match="--classes FILE"):
        inspect(path)


def test_insensitive_label_near_its_threshold_does_not_prevent_success():
    # Label 1, which no perturbation can flip, determines the loss until label 0 is near its threshold.
    victim = create_victim([1, 0.001], np.array([36 * MIN_LEVELS - 0.5, 5]))
    victim.weights[:, 1] = 0.001 * (-1) ** np.arange(36)
    victim.bias[1] = 5
    run = evaluate(victim, IMAGES, **OPTIONS | {"task": "multilabel", "eps": "5/255", "budget": 1000})
    assert run.summary["fooled"] == 4


def test_uninformative_setup_is_inconclusive():
    victim = LinearVictim.create_random(classes=16)
    images, _ = victim.generate_images(32)
    labels, embedding_options = victim(to_nchw_pixels(images)) > 0, {"task": "embedding", "threshold": 0.9}

    def get_inconclusive_causes(model, **options):
        return " ".join(evaluate(model, images, eps=0, **options).summary["doubts"])

    def add_offset(offset):
        return lambda batch: victim(batch) + offset

    assert not get_inconclusive_causes(victim, task="multilabel", labels=labels) + get_inconclusive_causes(
        victim, **embedding_options
    )
    assert "their order" in get_inconclusive_causes(
        victim, task="multilabel", labels=np.roll(labels, 1, axis=1)
    )
    assert "almost the same output" in get_inconclusive_causes(add_offset(-1000), task="multilabel")
    assert "match black, white and noise" in get_inconclusive_causes(add_offset(1000), **embedding_options)
    assert "different sampled images match" in get_inconclusive_causes(add_offset(5), **embedding_options)
    pairs = [(index, index + index % 2, index % 2) for index in range(16)] + [(20, 20, 1)]
    assert "1 of 17 clean pairs" in get_inconclusive_causes(victim, pairs=pairs, **embedding_options)
