"""Ablation of the components of Mosaic and Rays, on the reporting images. Resumable."""

from bench.common import create_argument_parser, get_photo_source, get_victim, measure_attack, print_table
from bench.queries.auto import ROBUST_VICTIM, load_victim_options

MOSAIC_PARAMETERS = {
    "mosaic": {},
    "without textures": {"without": "textures"},
    "textures alone": {"without": "stripes,patches,colours,flips,shifts"},
    "without flips": {"without": "flips"},
    "without the bandit": {"adapt": False},
    "one opening pattern": {"opening": 1},
}
VARIANTS = {
    label: {"attack": "mosaic", "parameters": parameters} for label, parameters in MOSAIC_PARAMETERS.items()
} | {
    "rays with textures": {"attack": "rays", "feedback": "label", "parameters": {"textures": True}},
    "rays without textures": {"attack": "rays", "feedback": "label", "parameters": {"textures": False}},
}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    victim_options = {
        "MobileNetV2": {
            "model": get_victim("mobilenetv2"),
            **get_photo_source(args.data),
            "eps": "8/255",
            "budget": 200,
        },
        "LeNet": {**load_victim_options(args.data, "lenet"), "budget": 1000},
        "Robust CIFAR-10": {**load_victim_options(args.data, ROBUST_VICTIM), "budget": 500},
    }
    table_rows = [[label] for label in VARIANTS]
    for name, options in victim_options.items():
        for row, (label, variant) in zip(table_rows, VARIANTS.items(), strict=True):
            run, queries = measure_attack(
                f"ablation/{name} {label}", **options, **variant, workers=args.workers
            )
            row.append(f"{queries.mean():,.1f} ({run.summary['fooled']} of {len(queries)})")
    print_table(["Cost (fooled)", *victim_options], table_rows)


if __name__ == "__main__":
    main()
