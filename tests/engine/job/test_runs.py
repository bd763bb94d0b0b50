"""Tests of run directories: their contents, and resuming without loss of finished results."""

import csv
import json
import os
import random
import signal
import sqlite3
import time

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import InputError, Result, evaluate
from fissure.engine.results.intervals import compute_wilson_interval
from fissure.engine.results.metrics import compute_metrics

requires_posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and limits")


def test_stored_files_match_returned_run_and_metrics_match_rows(small_run):
    small_run.labels[:2] = (small_run.labels[:2] + 1) % 4
    run = small_run.run(labels=small_run.labels)
    summary = json.loads((small_run.output_directory / "summary.json").read_text())
    rows = list(csv.DictReader((small_run.output_directory / "results.csv").open()))
    assert summary == run.summary
    assert [(row["image"], row["status"], int(row["queries"])) for row in rows] == [
        (str(index), r.status, r.queries) for index, r in enumerate(run.results)
    ]

    success_queries = [int(row["queries"]) for row in rows if row["status"] == "fooled"]
    query_counts = success_queries + [100] * (28 - len(success_queries))
    assert 3 < len(success_queries) < 28 and len(small_run.read_adversarial_images()) == len(success_queries)
    expected_metrics = {
        "verdict": "complete",
        "images": 30,
        "clean_correct": 28,
        "fooled": len(success_queries),
        "robust_accuracy": (28 - len(success_queries)) / 30,
        "success_rate": len(success_queries) / 28,
        "total_queries": sum(query_counts),
        "mean_queries": np.mean(query_counts),
        "mean_queries_fooled": np.mean(success_queries),
        "median_queries": np.median(query_counts),
    }
    assert {key: summary[key] for key in expected_metrics} == pytest.approx(expected_metrics)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 50), (7, 50), (50, 50), (480, 1000)])
def test_wilson_interval_matches_scipy(count, total):
    assert compute_wilson_interval(count, total) == pytest.approx(
        binomtest(count, total).proportion_ci(method="wilson")
    )


def test_targeted_and_unlabelled_runs_have_no_robust_accuracy(small_run):
    targeted_run = small_run.run(out=None, target=2, eps="8/255")
    assert (
        targeted_run.summary["left_out"]
        == (small_run.labels == 2).sum()
        == 30 - targeted_run.summary["images"]
        > 0
    )
    assert {r.prediction for r in targeted_run.results if r.status == "fooled"} == {2}
    unlabelled_run = evaluate(small_run.victim, small_run.images, eps="3/255", budget=100)
    assert get_outcomes(unlabelled_run) == get_outcomes(small_run.run(out=None))
    assert targeted_run.summary["robust_accuracy"] is unlabelled_run.summary["robust_accuracy"] is None


def test_targets_resolve_from_class_name_or_labels_file(small_run):
    named_run = small_run.run(out=None, target="Cat", class_names=["ant", "bee", "cat", "dog"])
    assert {result.target for result in named_run.results} == {2}
    csv_rows = "".join(f"{index},{label},{(label + 1) % 4}\n" for index, label in enumerate(small_run.labels))
    (small_run.directory / "labels.csv").write_text("image,label,target\n" + csv_rows)
    csv_run = small_run.run(out=None, target="labels", labels=small_run.directory / "labels.csv")
    assert [result.target for result in csv_run.results] == ((small_run.labels + 1) % 4).tolist()
    for target, expected_message in ((4, "0 to 3"), ("eel", "eel"), ("labels", "target column")):
        with pytest.raises(InputError, match=expected_message):
            small_run.run(out=None, target=target)


def test_limit_selects_seeded_sample_with_same_results_as_full_run(small_run):
    all_results, sampled_results = small_run.run(out=None).results, small_run.run(out=None, limit=8).results
    image_indices = [int(result.image) for result in sampled_results]
    assert (
        len(image_indices) == 8
        and image_indices != list(range(8))
        and sampled_results == [all_results[image_index] for image_index in image_indices]
    )
    assert [result.image for result in small_run.run(out=None, limit=8, seed=1).results] != list(
        map(str, image_indices)
    )


def test_resuming_complete_run_makes_no_search_queries(small_run, ort_row_counts):
    first_run = small_run.run()
    ort_row_counts.bound.clear()
    assert small_run.run(batch_size=3, workers=1).results == first_run.results
    assert ort_row_counts.bound == []


@pytest.mark.parametrize(
    "overrides",
    [
        {"eps": "4/255"},
        {"budget": 99},
        {"seed": 1},
        {"attack": "square"},
        {"attack": ["auto", "square"]},
        {"feedback": "label"},
        {"target": 1},
        {"pixels": "float"},
        {"limit": 5},
        {"labels": "none"},
        {"interpolation": "bicubic"},
    ],
    ids=str,
)
def test_resume_with_different_settings_raises_input_error(small_run, overrides):
    small_run.run()
    original_files = (
        (small_run.output_directory / "results.csv").read_bytes(),
        small_run.read_adversarial_images(),
    )
    with pytest.raises(InputError, match="Cannot resume"):
        small_run.run(**overrides)
    assert (
        (small_run.output_directory / "results.csv").read_bytes(),
        small_run.read_adversarial_images(),
    ) == original_files


def test_resume_with_changed_image_or_model_raises_input_error(small_run):
    small_run.run()
    small_run.images[4, 0, 0, 0] += 1
    np.savez(small_run.data, x=small_run.images, y=small_run.labels)
    with pytest.raises(InputError, match="4 has changed"):
        small_run.run()
    small_run.victim.bias[0] += 1
    small_run.victim.save(small_run.model)
    with pytest.raises(InputError, match="model_sha256"):
        small_run.run()


def test_resume_with_different_callable_raises_input_error(small_run):
    evaluate(small_run.victim, small_run.images, out=small_run.output_directory, budget=5)
    with pytest.raises(InputError, match="Cannot resume"):
        evaluate(
            LinearVictim.create_random(seed=1), small_run.images, out=small_run.output_directory, budget=5
        )


def test_unrelated_results_file_is_not_overwritten(small_run):
    small_run.output_directory.mkdir()
    (small_run.output_directory / "results.csv").write_text("unrelated")
    with pytest.raises(InputError, match="would be overwritten"):
        small_run.run()
    assert [path.name for path in small_run.output_directory.iterdir()] == ["results.csv"]


def test_corrupt_or_newer_store_raises_input_error(small_run):
    small_run.run()
    with sqlite3.connect(small_run.output_directory / "run.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(InputError, match="format 99"):
        small_run.run()
    (small_run.output_directory / "run.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(InputError, match="is corrupt"):
        small_run.run()


def test_resume_regenerates_missing_adversarial_images(small_run):
    deleted_path, truncated_path, *_ = (
        small_run.output_directory / result.file for result in small_run.run().results if result.file
    )
    deleted_path.unlink()
    truncated_path.write_bytes(b"")
    small_run.assert_resumes()


def test_corrupt_image_has_error_status_until_repaired(small_run):
    image_directory = small_run.directory / "photos"
    image_directory.mkdir()
    for name, image in zip(["=1+1", "b", "c"], small_run.images, strict=False):
        Image.fromarray(image).save(image_directory / f"{name}.png")
    valid_png = (image_directory / "c.png").read_bytes()
    (image_directory / "c.png").write_bytes(valid_png[:60])
    run_with_error = evaluate(small_run.victim, image_directory, out=small_run.output_directory, eps="20/255")
    assert [result.status for result in run_with_error.results] == ["fooled", "fooled", "error"]
    assert (run_with_error.summary["verdict"], run_with_error.summary["success_rate"]) == ("unfinished", 1)
    assert "\n'=1+1.png," in (small_run.output_directory / "results.csv").read_text()
    (image_directory / "c.png").write_bytes(valid_png)
    assert (
        evaluate(small_run.victim, image_directory, out=small_run.output_directory, eps="20/255").summary[
            "fooled"
        ]
        == 3
    )


@pytest.mark.parametrize("options", [{}, {"attack": "energy", "parameters": {"hopeless": "batch"}}], ids=str)
def test_interrupted_run_resumes_and_counts_every_row(large_run, ort_row_counts, options):
    def raise_interrupt(progress):
        if progress.done > 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        large_run.run(progress=raise_interrupt, batch_size=4, **options)
    summary = json.loads((large_run.output_directory / "summary.json").read_text())
    assert summary["verdict"] == "unfinished" and 0 < summary["unfinished"] < 1150
    assert count_reported_rows(large_run.run(**options)) == ort_row_counts.total
    large_run.assert_resumes(**options)


@requires_posix
def test_run_killed_after_random_delays_resumes_to_same_results(large_run):
    rng = random.Random(0)
    for image_count in sorted(rng.sample(range(1, 400), 3)):
        process = large_run.start_process("--batch-size", "2")
        large_run.wait_for_adversarial_images(image_count, process)
        time.sleep(rng.random() / 100)
        process.kill()
        process.communicate()
    with sqlite3.connect(large_run.output_directory / "run.sqlite") as database:
        (stored_count,) = database.execute("SELECT count(*) FROM results WHERE status = 'fooled'").fetchone()
    database.close()
    assert image_count - 4 <= stored_count
    large_run.assert_resumes()


@requires_posix
def test_sigint_exits_130_and_concurrent_run_is_rejected(large_run):
    process = large_run.start_process("--batch-size", "1")
    large_run.wait_for_adversarial_images(5, process)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(InputError, match="locked by another fissure process"):
            large_run.run()
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    _, stderr = process.communicate()
    assert process.returncode == 130 and "Traceback" not in stderr
    large_run.assert_resumes()


@requires_posix
def test_full_disk_exits_3_and_resumes(large_run):
    import resource

    large_run.run(out=None, limit=5)  # write the kernel cache before the file size limit applies
    process = large_run.start_process(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
    )
    _, stderr = process.communicate()
    assert process.returncode == 3 and "Free some space" in stderr and "Traceback" not in stderr
    assert large_run.read_adversarial_images()
    large_run.assert_resumes()


def test_time_limit_gives_unfinished_verdict_and_resumes(large_run):
    summary = large_run.run(time_limit=0.01, batch_size=1).summary
    assert summary["verdict"] == "unfinished" and summary["evaluated"] + summary["unfinished"] == 1200
    large_run.assert_resumes()


def test_interval_of_unfinished_run_includes_pending_images():
    results = [Result("a", 0, "fooled", 3)] * 15 + [Result("b", 0, "unfinished")] * 17
    summary = compute_metrics(results, 100, is_labelled=True, is_targeted=False, doubts=[])
    assert summary["robust_accuracy_interval"] == [0, compute_wilson_interval(17, 32)[1]]


def test_run_with_no_attackable_images_is_inconclusive(small_run):
    run = evaluate(
        small_run.victim,
        small_run.images[small_run.labels == 2],
        labels=[2] * (small_run.labels == 2).sum(),
        target=2,
    )
    assert (run.summary["verdict"], run.summary["images"]) == ("inconclusive", 0)


def test_output_directory_cannot_be_data_directory(small_run):
    with pytest.raises(InputError, match="the data itself"):
        evaluate(small_run.victim, small_run.directory, out=small_run.directory)


def test_last_image_uses_all_idle_cores(small_run, monkeypatch):
    from fissure.engine.device.network import BoundNetwork

    expected_results, thread_counts, set_thread_count = (
        small_run.run(out=None, limit=1, eps="1/255").results,
        [],
        BoundNetwork.set_thread_count,
    )
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setattr(
        "fissure.engine.scheduler.scheduler.Scheduler._should_reopen_session", lambda *_: True
    )
    monkeypatch.setattr(
        BoundNetwork,
        "set_thread_count",
        lambda self, thread_count: thread_counts.append(thread_count) or set_thread_count(self, thread_count),
    )
    assert small_run.run(out=None, limit=1, eps="1/255").results == expected_results
    assert thread_counts == [1, 4] * 2  # one pair for the search and one for the label check
