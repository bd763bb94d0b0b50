"""Compare `--ray local` with the single-process engine on ResNet-18. Start-up is timed separately."""

import statistics
import time
from functools import partial

from bench.common import create_argument_parser, get_photo_source, get_victim, print_table
from fissure.engine import evaluate
from fissure.engine.api.benchmark import measure_engine_rate


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    run_attack = partial(evaluate, get_victim("resnet18"), **get_photo_source(args.data))

    def measure_rate(eps: str, ray: str | None) -> float:
        return measure_engine_rate(
            lambda progress: run_attack(eps=eps, ray=ray, progress=progress), args.seconds
        )

    def measure_startup_seconds(ray: str | None) -> float:
        start_time = time.perf_counter()
        run_attack(limit=1, budget=1, ray=ray)
        return time.perf_counter() - start_time

    measure_rate("8/255", None)  # compiles the kernels
    table_rows = []
    for eps in ("1/255", "8/255"):
        rate_pairs = [(measure_rate(eps, None), measure_rate(eps, "local")) for _ in range(3)]
        rates = (f"{statistics.median(column):.1f}" for column in zip(*rate_pairs, strict=True))
        table_rows.append(
            [
                f"Queries a second, {eps}",
                *rates,
                f"{statistics.median(ray_rate / local_rate for local_rate, ray_rate in rate_pairs):.0%}",
            ]
        )
    table_rows.append(
        [
            "Seconds for one query",
            f"{measure_startup_seconds(None):.1f}",
            f"{measure_startup_seconds('local'):.1f}",
            "",
        ]
    )
    print_table(["", "Plain", "Ray", "Kept"], table_rows)


if __name__ == "__main__":
    main()
