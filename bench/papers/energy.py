"""The Energy paper's Tables 1 and 3: ImageNet victims at eps 0.05. Resumable."""

import numpy as np

from bench.common import (
    VICTIMS,
    WORK,
    create_argument_parser,
    format_mean_interval,
    get_photo_source,
    get_small_surrogates,
    get_victim,
    measure_attack,
    print_table,
)
from fissure.engine.attacks.registry import ATTACKS

PAPER_PRGF_PARAMETERS = {"rate": 0.1, "samples": 50}
VARIANTS = {
    "square": {"attack": "square"},
    "energy": {"attack": "energy"},
    "energy-non-robust": {"attack": "energy", "parameters": {"basis": "non-robust"}},
    "energy-batch": {"attack": "energy", "parameters": {"hopeless": "batch"}},
    "bandits": {"attack": "bandits"},
    "prgf": {"attack": "prgf", "parameters": PAPER_PRGF_PARAMETERS | {"data_prior": False}},
    "prgf-data-prior": {"attack": "prgf", "parameters": PAPER_PRGF_PARAMETERS},
    "subspace": {"attack": "subspace"},
    "advflow": {"attack": "advflow", "prior": WORK / "flow-imagenet.npz"},
    "tremba": {"attack": "tremba", "parameters": {"check_probes": False}},
    "signhunter": {"attack": "signhunter"},
    "parsimonious": {"attack": "parsimonious"},
    "mosaic": {"attack": "mosaic"},
    "guided": {"attack": "guided"},
}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--victim", default="resnet18", choices=list(VICTIMS))
    parser.add_argument("--split", default="report", choices=["report", "tune"])
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--paper", action="store_true", help="use 1,000 images and a budget of 10,000")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    limit, budget = (1000, 10_000) if args.paper else (50, 1000)
    options = {"eps": 0.05, "pixels": "float", "limit": limit, "budget": budget, "workers": args.workers}
    table_rows = []
    for name in args.variants:
        variant = VARIANTS[name] | options | get_photo_source(args.data, args.split)
        if ATTACKS[variant["attack"]].takes_surrogates:
            variant["surrogates"] = get_small_surrogates()
        run_prefix = f"energy/{args.victim} {args.split} {limit} {name}"
        runs = [
            measure_attack(f"{run_prefix} {seed}", get_victim(args.victim), seed=seed, **variant)
            for seed in range(args.seeds)
        ]
        success_counts = ", ".join(f"{run.summary['fooled']} of {len(queries)}" for run, queries in runs)
        mean_queries = ", ".join(f"{run.summary['mean_queries_fooled'] or 0:.1f}" for run, _ in runs)
        costs = np.concatenate([queries for _, queries in runs])
        # With --paper all seeds use the same images, so the interval resamples images.
        image_costs = costs.reshape(args.seeds, -1).mean(axis=0) if args.paper else costs
        table_rows.append(
            [name, success_counts, mean_queries, format_mean_interval(image_costs), f"{np.median(costs):g}"]
        )
    print_table(["Attack", "Fooled, by seed", "Mean over successes, by seed", "Cost", "Median"], table_rows)


if __name__ == "__main__":
    main()
