"""Snapshot tests. tests/support/snapshots.py collects the values and regenerates tests/expected."""

import pytest
from snapshots import COLLECTORS, collect_snapshot, load_expected


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group in COLLECTORS for name in COLLECTORS[group]]
)
def test_behaviour_matches_its_snapshot(group, name):
    if group == "checkpoints":
        pytest.importorskip("torch")
    assert collect_snapshot(group, name) == load_expected(group)[name]


@pytest.mark.parametrize("group", COLLECTORS)
def test_every_snapshot_has_a_collector(group):
    assert load_expected(group).keys() == COLLECTORS[group].keys()
