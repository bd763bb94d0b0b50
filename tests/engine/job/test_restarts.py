"""Tests of the `--restarts` and `--sample-seed` options."""

import numpy as np
import pytest
from interruptions import CountingVictim, copy_while_running, read_result_files
from victims import LinearVictim, count_reported_rows

from fissure.engine import InputError, evaluate, load_run, verify

OPTIONS = {"attack": "square", "budget": 12, "limit": 20}


def get_fooled_images(run):
    return {result.image for result in run.results if result.status == "fooled"}


def test_sample_seed_selects_the_sample_and_defaults_to_seed(small_run):
    def get_sample(**options):
        return [result.image for result in small_run.run(out=None, limit=8, eps=0, **options).results]

    assert get_sample(seed=1) == get_sample(seed=2, sample_seed=1) != get_sample(seed=2)
    small_run.run(seed=1, **OPTIONS)
    small_run.run(seed=1, sample_seed=1, **OPTIONS)
    with pytest.raises(InputError, match="sample_seed was None and is now 2"):
        small_run.run(seed=1, sample_seed=2, **OPTIONS)


def test_restarts_report_union_of_successes_and_per_seed_accuracy(small_run, ort_row_counts):
    small_run.run(seed=5, **OPTIONS)
    run = small_run.run(seed=5, restarts=3, **OPTIONS)
    assert ort_row_counts.total == count_reported_rows(run)
    single_runs = [small_run.run(out=None, seed=seed, sample_seed=5, **OPTIONS) for seed in (5, 6, 7)]
    assert get_fooled_images(run) == set().union(*map(get_fooled_images, single_runs))
    assert run.summary["fooled"] > max(single_run.summary["fooled"] for single_run in single_runs)
    assert [(row["seed"], row["robust_accuracy"]) for row in run.summary["restarts"]] == [
        (single_run.summary["settings"]["seed"], single_run.summary["robust_accuracy"])
        for single_run in single_runs
    ]
    assert {result.queries for result in run.results if result.status == "held"} == {36}
    assert len(small_run.read_adversarial_images()) == run.summary["fooled"] and verify(run).passed
    in_memory_run = small_run.run(out=None, seed=5, restarts=3, **OPTIONS)
    assert in_memory_run.load_adversarial_images().keys() == get_fooled_images(run)
    with pytest.raises(InputError, match="restarts was 3 and is now 2"):
        small_run.run(seed=5, restarts=2, **OPTIONS)


def test_larger_budget_continues_every_restart(small_run, ort_row_counts):
    small_run.run(restarts=2, budget=10, limit=20)
    run = small_run.run(restarts=2, budget=30, limit=20)
    assert ort_row_counts.total == count_reported_rows(run) and run.summary["other_queries"]["abandoned"] == 0
    fresh_run = small_run.run(restarts=2, budget=30, limit=20, out=small_run.directory / "fresh")
    assert run.results == fresh_run.results
    assert small_run.read_adversarial_images() == small_run.read_adversarial_images(fresh_run.directory)


def test_kill_during_a_restart_resumes_to_same_files(tmp_path):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(20)
    options = OPTIONS | {"labels": labels, "eps": "3/255", "restarts": 2}
    snapshot_directories = copy_while_running(
        victim, images, 10, out=tmp_path / "run", batch_size=4, **options
    )
    directory = next(
        snapshot_directory
        for snapshot_directory in snapshot_directories
        if any(snapshot_directory.glob("restart-2/adversarial/*"))
    )
    assert not (directory / "summary.json").exists()
    evaluate(CountingVictim(victim), images, out=directory, **options)
    assert read_result_files(directory) == read_result_files(tmp_path / "run")


def test_image_is_not_held_until_every_restart_has_failed(small_run):
    def interrupt_restart(_):
        if (small_run.output_directory / "restart-2").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small_run.run(restarts=2, min_robust_accuracy=0, progress=interrupt_restart, **OPTIONS)
    summary = load_run(small_run.output_directory).summary
    assert (summary["verdict"], summary["held"], summary["gate"]["passed"]) == ("unfinished", 0, False)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"eps": "min"}, "--eps min"),
        ({"eps": "1/255,2/255"}, "several --eps"),
        ({"target": "random"}, "--target random"),
    ],
)
def test_unsupported_options_raise_input_error_naming_flag(small_run, options, flag):
    with pytest.raises(InputError, match=f"--restarts does not support {flag}"):
        small_run.run(restarts=2, **options)


@pytest.mark.parametrize("source", ["restart", "replay"])
def test_success_from_another_run_keeps_its_open_set_class_name(source):
    victim = LinearVictim.create_random()
    images, _ = victim.generate_images(20)
    clean_batch = images.transpose(0, 3, 1, 2) / np.float32(255)

    def predict_names(batch):
        """Return scores keyed by class names that are unique to each image."""
        image_indices = np.abs(batch[:, None] - clean_batch).sum(axis=(2, 3, 4)).argmin(axis=1)
        return [
            {f"name {index} {class_index}": float(score) for class_index, score in enumerate(scores)}
            for index, scores in zip(image_indices, victim(batch), strict=True)
        ]

    def run_attack(**options):
        return evaluate(predict_names, images, eps="3/255", trust_setup=True, **OPTIONS | options)

    single_run = run_attack()
    labels = [single_run.get_class_name(result.label) for result in single_run.results]
    if source == "restart":
        run = run_attack(restarts=2)
    else:
        run = run_attack(labels=labels, baseline=run_attack(labels=labels, seed=1))
    assert run.summary["fooled"] > single_run.summary["fooled"]
    assert all(run.get_class_name(r.prediction).startswith(f"name {r.image} ") for r in run.results)
