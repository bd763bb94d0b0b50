"""Fraction of each attack's time outside onnxruntime, on one worker. `bench/train.sh` trains the priors."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime as ort

from bench.common import (
    WORK,
    create_argument_parser,
    get_photo_source,
    get_small_surrogates,
    get_trained_surrogate,
    get_victim,
    load_rows,
    print_table,
)
from fissure.engine import evaluate
from fissure.engine.api.demo import MODEL as LENET
from fissure.engine.attacks.registry import ATTACKS


class TimeLimitError(Exception):
    pass


def measure_overhead(model: Path, seconds: float, **options: Any) -> str:
    """Measure from the first query, at eps 1/255. Surrogate and decoder calls count as inference time."""
    inference_spans, progress_samples = [], []

    def wrap_with_timer(method: Any) -> Any:
        def time_call(*arguments: Any) -> Any:
            start_time = time.perf_counter()
            result = method(*arguments)
            inference_spans.append((start_time, time.perf_counter()))
            return result

        return time_call

    def record_progress(progress: Any) -> None:
        if progress.queries:
            progress_samples.append((time.perf_counter(), progress.queries))
        if progress_samples and progress_samples[-1][0] - progress_samples[0][0] > seconds:
            raise TimeLimitError

    session = ort.InferenceSession
    with mock.patch.multiple(
        session,
        run=wrap_with_timer(session.run),
        run_with_iobinding=wrap_with_timer(session.run_with_iobinding),
    ):
        try:
            evaluate(model, eps="1/255", budget=10**6, workers=1, progress=record_progress, **options)
        except TimeLimitError:
            (first_time, first_queries), (last_time, last_queries) = progress_samples[0], progress_samples[-1]
    inference_seconds = sum(
        max(min(end, last_time) - max(start, first_time), 0) for start, end in inference_spans
    )
    duration = last_time - first_time
    return f"{1 - inference_seconds / duration:.0%} ({(last_queries - first_queries) / duration:,.0f})"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS), choices=list(ATTACKS))
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    mnist_surrogate = get_trained_surrogate("fissure.models.mnist:convnet1", "convnet1-star")
    workloads = [
        (LENET, load_rows(args.data / "mnist_test.npz", 500), mnist_surrogate, "mnist"),
        (get_victim("resnet18"), get_photo_source(args.data), get_small_surrogates(), "imagenet"),
    ]
    table_rows = [[attack] for attack in args.attacks]
    for model, data, surrogates, dataset_name in workloads:
        for row, attack in zip(table_rows, args.attacks, strict=True):
            options = {
                "surrogates": surrogates if ATTACKS[attack].takes_surrogates else (),
                "prior": WORK / f"flow-{dataset_name}.npz" if attack == "advflow" else None,
            }
            row.append(measure_overhead(model, args.seconds, attack=attack, **data, **options))
    print_table(["Outside onnxruntime (queries a second)", "LeNet", "ResNet-18"], table_rows)


if __name__ == "__main__":
    main()
