"""Compare `auto` with Square and Energy on small standard and robust victims. Resumable."""

import time
from pathlib import Path

import numpy as np

from bench.common import create_argument_parser, format_mean_interval, load_rows, measure_attack, print_table
from fissure.engine import evaluate
from fissure.engine.api.demo import MODEL as LENET

VICTIMS = {
    "lenet": ("mnist", {"eps": 0.2}),
    "mnist_zoo8_cntk": ("mnist", {"eps": 0.1, "preprocess": "unit"}),
    "mnist_keras_rank3": ("mnist", {"eps": 0.1, "preprocess": "unit"}),
    "cifar10_marabou_small_nhwc": ("cifar10", {"eps": "2/255", "preprocess": "unit"}),
    "cifar10_mnbab_sadv8": ("cifar10", {"eps": "8/255", "preprocess": "cifar10"}),
    "cifar10_resnet2b_adv": ("cifar10", {"eps": "2/255", "preprocess": "cifar10"}),
}
ROBUST_VICTIM = "cifar10_resnet2b_adv"


def load_victim_options(data_directory: Path, name: str) -> dict:
    dataset_name, options = VICTIMS[name]
    model = LENET if name == "lenet" else data_directory / "onnx" / f"{name}.onnx"
    return {"model": model, **load_rows(data_directory / f"{dataset_name}_test.npz", 500), **options}


def measure_costs(
    data_directory: Path, victim_name: str, attack: str, seeds: range, workers: int | None
) -> tuple[np.ndarray, float]:
    """Return the query cost per correctly classified image and the success count, averaged over `seeds`."""
    options = {
        **load_victim_options(data_directory, victim_name),
        "attack": attack,
        "budget": 1000,
        "workers": workers,
    }
    measurements = [
        measure_attack(f"auto/{victim_name} {attack} {seed}", seed=seed, **options) for seed in seeds
    ]
    return (
        np.mean([measurement.queries for measurement in measurements], axis=0),
        np.mean([measurement.run.summary["fooled"] for measurement in measurements]),
    )


def compare_with_baselines(data_directory: Path, seeds: range, workers: int | None) -> None:
    table_rows, cost_ratios = [], []
    for name, (_, options) in VICTIMS.items():
        results = [
            measure_costs(data_directory, name, attack, seeds, workers)
            for attack in ("square", "energy", "auto")
        ]
        *baseline_costs, auto_costs = (costs for costs, _ in results)
        best_costs = min(baseline_costs, key=sum)
        cost_ratios.append(auto_costs.sum() / best_costs.sum())
        cells = [f"{costs.mean():,.0f}; {fooled_count:.0f}" for costs, fooled_count in results]
        saving_cell = format_mean_interval(best_costs - auto_costs)
        table_rows.append(
            [name, options["eps"], len(auto_costs), *cells, f"{cost_ratios[-1]:.2f}", saving_cell]
        )
    print_table(
        ["Victim", "eps", "Correct", "Square", "Energy", "auto", "Ratio", "Paired saving"], table_rows
    )
    print(f"Mean ratio: {np.mean(cost_ratios):.3f}")


def measure_robust_accuracy(data_directory: Path, seeds: range) -> None:
    """Interleave the attacks, and measure the CPU time of each `evaluate` call with one worker."""
    options = {**load_victim_options(data_directory, ROBUST_VICTIM), "budget": 500, "workers": 1}
    accuracies, query_rates = {"mosaic": [], "auto": []}, {"mosaic": [], "auto": []}
    for attack in accuracies:
        evaluate(attack=attack, limit=8, **options)  # loads the kernels
    for seed in seeds:
        for attack in accuracies:
            start_time = time.process_time()
            summary = evaluate(attack=attack, seed=seed, **options).summary
            query_count = summary["total_queries"] + summary["other_queries"]["label_check"]
            query_rates[attack].append(query_count / (time.process_time() - start_time))
            accuracies[attack].append(f"{summary['robust_accuracy']:.1%}")
    table_rows = [
        [attack, ", ".join(accuracies[attack]), f"{np.median(query_rates[attack]):,.0f}"]
        for attack in accuracies
    ]
    print_table(
        [ROBUST_VICTIM, "Robust accuracy at 500 queries, by seed", "Queries per CPU second"], table_rows
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    compare_with_baselines(args.data, range(args.seeds), args.workers)
    measure_robust_accuracy(args.data, range(args.seeds))


if __name__ == "__main__":
    main()
