"""Compare Guided with a transfer attack on the TREMBA paper's victims, at eps 8/255 in uint8. Resumable."""

from bench.common import (
    create_argument_parser,
    get_photo_source,
    get_surrogates,
    get_victim,
    measure_attack,
    print_table,
)

VICTIMS = ("resnet34", "densenet121", "mobilenetv2")
OBJECTIVES = {
    "untargeted": {"budget": 1000, "limit": 150},
    "class-0": {"budget": 5000, "target": 0, "limit": 50},
    "random": {"budget": 5000, "target": "random", "limit": 20},
}
VARIANTS = {"guided": {}, "transfer": {"steer": False}}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--victims", nargs="+", default=VICTIMS, choices=VICTIMS)
    parser.add_argument("--objectives", nargs="+", default=list(OBJECTIVES), choices=list(OBJECTIVES))
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--images", type=int, help="default: the sizes in docs/benchmarks.md")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    shared_options = {
        "attack": "guided",
        "surrogates": get_surrogates(),
        "workers": args.workers,
        **get_photo_source(args.data),
    }
    table_rows = []
    for objective in args.objectives:
        options = {
            **shared_options,
            **OBJECTIVES[objective],
            "limit": args.images or OBJECTIVES[objective]["limit"],
        }
        for name in args.victims:
            for variant in args.variants:
                run_name = f"guided/{name} {objective} {options['limit']} {variant} {args.seed}"
                measurement = measure_attack(
                    run_name, get_victim(name), parameters=VARIANTS[variant], seed=args.seed, **options
                )
                seconds = measurement.run.summary["seconds"]["search"] / len(measurement.queries)
                table_rows.append([objective, name, variant, *measurement.cells, f"{seconds:.1f}"])
    print_table(["Objective", "Victim", "Attack", "Fooled", "Cost", "Median", "Seconds an image"], table_rows)


if __name__ == "__main__":
    main()
