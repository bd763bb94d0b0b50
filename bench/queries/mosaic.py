"""Compare Mosaic with Energy and Square on ImageNet victims, with 8-bit pixels. Resumable."""

from bench.common import (
    VICTIMS,
    create_argument_parser,
    format_mean_interval,
    get_photo_source,
    get_victim,
    measure_attack,
    print_table,
)

IMAGE_COUNTS = {"resnet18": 150, "densenet121": 100, "inception_v3": 50, "vit-base": 20}
"""Slower victims are evaluated on fewer images."""
BASELINES = ("energy", "square")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--victims", nargs="+", default=list(IMAGE_COUNTS), choices=list(VICTIMS))
    parser.add_argument("--eps", nargs="+", default=["0.05", "8/255"])
    parser.add_argument("--attacks", nargs="+", default=[*BASELINES, "mosaic"])
    parser.add_argument("--images", type=int, help="default: the sizes in docs/benchmarks.md")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    table_rows = []
    for name in args.victims:
        limit = args.images or IMAGE_COUNTS.get(name, 150)
        options = {**get_photo_source(args.data), "budget": 1000, "limit": limit, "workers": args.workers}
        for eps in args.eps:
            run_prefix = f"mosaic/{name} {eps} {limit}"
            measurements = {
                attack: measure_attack(
                    f"{run_prefix} {attack} {args.seed}", get_victim(name), attack=attack, eps=eps,
                    seed=args.seed, **options,
                )
                for attack in args.attacks
            }  # fmt: skip
            baseline_costs = [
                measurement.queries for attack, measurement in measurements.items() if attack in BASELINES
            ]
            for attack, measurement in measurements.items():
                gain_cells = ["", ""]
                if baseline_costs and attack not in BASELINES:
                    best_baseline = min(baseline_costs, key=sum)
                    gain_cells = [
                        f"{measurement.queries.sum() / best_baseline.sum():.2f}",
                        format_mean_interval(best_baseline - measurement.queries),
                    ]
                table_rows.append([name, eps, attack, *measurement.cells, *gain_cells])
    header = ["Victim", "eps", "Attack", "Fooled", "Cost", "Median", "Of the better baseline's", "Saved"]
    print_table(header, table_rows)


if __name__ == "__main__":
    main()
