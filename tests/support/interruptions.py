"""A victim that counts its rows and interrupts a run, and a snapshot of a run directory at that moment."""

import itertools
import shutil

import pytest

from fissure.engine import evaluate


class CountingVictim:
    def __init__(self, victim):
        self.victim, self.row_count, self.on_call = victim, 0, lambda: None

    def __call__(self, batch):
        self.on_call()
        self.row_count += len(batch)
        return self.victim(batch)


def read_result_files(directory):
    paths = [directory / "results.csv", directory / "summary.md", *directory.glob("adversarial/*")]
    return {path.name: path.read_bytes() for path in paths}


def copy_while_running(victim, data, call_period, **options):
    """Complete a run, and return snapshots of `out` taken every `call_period` calls to simulate SIGKILL."""
    counting_victim, call_indices, snapshot_paths = CountingVictim(victim), itertools.count(1), []

    def copy_directory():
        if (index := next(call_indices)) % call_period == 0 and options["out"].exists():
            snapshot_paths.append(
                shutil.copytree(options["out"], options["out"].with_name(f"killed-{index}"))
            )

    counting_victim.on_call = copy_directory
    evaluate(counting_victim, data, workers=1, **options)
    return snapshot_paths


def interrupt_run(victim, data, row_count, **options):
    """Raise KeyboardInterrupt in the caller's thread once `victim` has received `row_count` more rows."""
    final_row_count = victim.row_count + row_count

    def check_progress(_):
        if victim.row_count >= final_row_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(victim, data, progress=check_progress, **options)
