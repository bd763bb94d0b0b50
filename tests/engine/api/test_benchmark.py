"""Tests of the `fissure bench` command."""

import time

import pytest
from mock_server import MockServer
from victims import LinearVictim

from fissure.engine import run_benchmark

VICTIM = LinearVictim.create_random()


@pytest.fixture(autouse=True)
def shorten_rounds(monkeypatch):
    monkeypatch.setattr("fissure.engine.scheduler.scheduler.TICK_SECONDS", 0.005)


def test_url_benchmark_reports_latencies_and_selects_attack_by_output_kind():
    def predict_labels(batch):
        time.sleep(0.004)
        return VICTIM(batch).argmax(axis=1)

    with MockServer(predict_labels) as server:
        (timing,) = run_benchmark(server.url, batch_sizes=[2], seconds=0.02, workers=2, limit=30, budget=100)
    assert (timing.attack, timing.planned_queries) == ("rays", 3000)
    assert timing.latency_p50 >= 0.004 and timing.latency_p99 is None
    assert 0 < timing.bare_per_second <= 2 * 2 / 0.004
    assert timing.estimated_seconds == 3000 / timing.queries_per_second


def test_printed_overhead_fraction_matches_printed_query_rates(small_run, fissure):
    flags = ["--batch-size", "4", "--seconds", "0.01", "--budget", "800", "--mean-queries", "80"]
    exit_status, stdout, _ = fissure("bench", small_run.model, small_run.data, *flags)
    _, _, attack, engine_rate, bare_rate, fraction, *_ = stdout.replace(",", "").splitlines()[1].split()
    assert (exit_status, attack) == (0, "mosaic")
    assert float(fraction.removesuffix("%")) / 100 == pytest.approx(
        1 - float(engine_rate) / float(bare_rate), abs=0.006
    )
    assert "The run has 2,700 queries" in stdout  # 30 images * 80 queries, plus 1/8 for the label check
