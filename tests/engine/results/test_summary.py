"""Tests that the `Summary` TypedDict declares the keys of summary.json."""

from typing import get_type_hints, is_typeddict

from fissure.engine.results.summary import EpsRow, Gate, Summary


def assert_keys_match(mapping, schema):
    assert schema.__required_keys__ <= mapping.keys() <= schema.__annotations__.keys()
    for key, value_type in get_type_hints(schema).items():
        if is_typeddict(value_type):
            assert_keys_match(mapping[key], value_type)


def test_eps_series_summary_matches_schema(small_run):
    summary = small_run.run(eps="1/255,3/255", min_robust_accuracy=0.5).summary
    assert_keys_match(summary, Summary)
    assert_keys_match(summary["gate"], Gate)
    assert_keys_match(summary["by_eps"][0], EpsRow)
