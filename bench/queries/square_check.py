"""Compare fissure's Square with AutoAttack's on identical settings, model and data. Needs `make peers`."""

from pathlib import Path

from bench.common import create_argument_parser, format_mean_interval, measure_attack, print_table
from bench.throughput.race import time_peer_attack
from fissure.engine.api.demo import MODEL
from fissure.engine.results.intervals import compute_wilson_interval


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--python", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' interpreter"
    )
    args = parser.parse_args()
    options = {"attack": "square", "eps": 0.2, "budget": 1000, "limit": 500}
    run, queries = measure_attack("square check", MODEL, data=args.data / "mnist_test.npz", **options)
    peer_metrics = time_peer_attack(args.python, str(MODEL), "autoattack", "default", run)
    interval = compute_wilson_interval(run.summary["fooled"], len(queries))
    lower_bound, upper_bound = (round(fraction * len(queries)) for fraction in interval)
    table_rows = [
        [
            "fissure",
            f"{run.summary['fooled']} ({lower_bound} to {upper_bound})",
            format_mean_interval(queries),
        ],
        ["AutoAttack", peer_metrics["fooled"], f"{peer_metrics['queries'] / len(queries):.1f}"],
    ]
    print_table(["Square", f"Fooled of {len(queries)}", "Cost"], table_rows)


if __name__ == "__main__":
    main()
