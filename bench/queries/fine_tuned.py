"""Attacks on fine-tuned five-class victims, against white-box PGD. 8-bit pixels. Resumable."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from bench.common import WORK, create_argument_parser, export_once, measure_attack, print_table
from bench.queries.fine_tuned_victims import BACKBONES, export_victim, load_network, load_photos
from bench.queries.white_box import measure_accuracies

ATTACK_OPTIONS: dict[str, dict[str, Any]] = {
    "square": {"attack": "square"},
    "mosaic": {"attack": "mosaic"},
    "guided": {"attack": "guided"},
    "guided-no-sampling": {"attack": "guided", "parameters": {"gain_window": 0}},
}
ATTACKS = ("pgd", *ATTACK_OPTIONS)
SURROGATES = ("resnet18.a1_in1k", "efficientnet_b0.ra_in1k")
EPS_LEVELS = (2, 4, 8)


def measure_white_box(
    name: str, data_directory: Path, dataset: dict[str, Any], eps_level: int, cache_path: Path
) -> list[str]:
    """Return PGD's table cells. The accuracies are cached in `cache_path`."""
    if not cache_path.exists():
        accuracies = measure_accuracies(
            load_network(name, data_directory), dataset["data"], dataset["labels"], eps_level / 255
        )
        cache_path.parent.mkdir(exist_ok=True)
        cache_path.write_text(json.dumps(accuracies))
    clean_accuracy, robust_accuracy = json.loads(cache_path.read_text())
    image_count = len(dataset["labels"])
    return [
        f"{round((clean_accuracy - robust_accuracy) * image_count)} of {round(clean_accuracy * image_count)}",
        "",
        "",
        f"{robust_accuracy:.1%}",
        "",
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--backbones", nargs="+", default=list(BACKBONES), choices=list(BACKBONES))
    parser.add_argument("--levels", nargs="+", type=int, default=EPS_LEVELS, help="eps in grey levels")
    parser.add_argument("--attacks", nargs="+", default=ATTACKS, choices=ATTACKS)
    parser.add_argument("--budget", type=int, default=1500)
    parser.add_argument("--images", type=int, help="number of images to attack. Default: all")
    parser.add_argument("--split", default="report", choices=["report", "tune"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    dataset = load_photos(args.data / "nips17" / args.split, args.data / "nips17" / f"{args.split}.csv")
    dataset = {key: values[: args.images] for key, values in dataset.items()}

    def measure_row(name: str, eps_level: int, attack: str) -> list[str]:
        prefix = f"fine-tuned/{name} {eps_level} {args.split} {len(dataset['labels'])} {attack}"
        if attack == "pgd":
            cells = measure_white_box(name, args.data, dataset, eps_level, WORK / f"{prefix}.json")
            return [name, f"{eps_level}/255", attack, *cells]
        surrogates = SURROGATES if attack.startswith("guided") else ()
        measurement = measure_attack(
            f"{prefix} {args.budget} {args.seed}", export_victim(name, args.data),
            surrogates=[export_once(f"timm:{source}", source, gradient=True) for source in surrogates],
            eps=f"{eps_level}/255", budget=args.budget, seed=args.seed, workers=args.workers, **dataset,
            **ATTACK_OPTIONS[attack],
        )  # fmt: skip
        summary = measurement.run.summary
        seconds = np.sum(list(summary["seconds"].values())) / len(measurement.queries)
        accuracy = summary["verdict"] if summary["doubts"] else f"{summary['robust_accuracy']:.1%}"
        cells = [*measurement.cells, accuracy, f"{seconds:.1f}"]
        return [name, f"{eps_level}/255", attack, *cells]

    print_table(
        ["Backbone", "eps", "Attack", "Fooled", "Cost", "Median", "Robust accuracy", "Seconds an image"],
        itertools.starmap(measure_row, itertools.product(args.backbones, args.levels, args.attacks)),
    )


if __name__ == "__main__":
    main()
