"""The Energy paper's Table 2 and Figures 2 to 4. Resumable. First run `bench/train.sh DATA patch_sources`."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from bench.common import (
    WORK,
    create_argument_parser,
    export_once,
    get_trained_surrogate,
    load_rows,
    measure_attack,
    print_table,
)
from fissure.engine import compare_bases
from fissure.engine.report.bases import format_score_table
from fissure.exporters.basis import prepare_basis
from fissure.exporters.classifier import prepare_classifier
from fissure.exporters.training.dataset import TrainingData
from fissure.exporters.training.loop import Schedule

OUTPUT_DIRECTORY = WORK / "patches"
MNIST, CIFAR = "fissure.models.mnist:", "fissure.models.cifar:"
SOURCES = {
    "resnet": (f"{CIFAR}resnet10={WORK}/resnet.safetensors", "cifar10_train.npz"),
    "robust-convnet": (f"{CIFAR}convnet={WORK}/convnet-adv.safetensors", "cifar10_train.npz"),
    "lenet": (f"{MNIST}lenet={WORK}/lenet.safetensors", "mnist_train.npz"),
    "fcnet": (f"{MNIST}fcnet={WORK}/fcnet.safetensors", "mnist_train.npz"),
    "imagenet-resnet": ("timm:resnet18.a1_in1k", "imagenet-train/images"),
    "imagenet-vit": ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", "imagenet-train/images"),
}
EPOCHS = {"untrained": 0, "random-labels": 30}


def get_basis(args: Namespace, name: str, source: str, dataset_name: str, patch_side: int = 5) -> Path:
    basis_path = OUTPUT_DIRECTORY / f"{'paper' if args.paper else 'quick'} {patch_side}" / name
    if not basis_path.exists():
        limit = 10_000 if args.paper else 8 if "imagenet" in dataset_name else 300
        images = TrainingData(args.data / dataset_name, labels="none", limit=limit)
        prepare_basis(
            source, images, basis_path, patch=patch_side, eps=0.3 if "mnist" in dataset_name else 8 / 255
        )
    return basis_path


def load_small_victims(args: Namespace) -> dict[str, dict]:
    image_count = 10_000 if args.paper else 200
    options = {"budget": 10_000, "pixels": "float", "workers": args.workers}
    cifar_data, mnist_data = (
        load_rows(args.data / f"{name}_test.npz", image_count) for name in ("cifar10", "mnist")
    )
    lenet_path = export_once(f"{MNIST}lenet", "lenet", "lenet.safetensors")
    return {
        f"resnet {image_count}": {"model": WORK / "resnet.onnx", "eps": 8 / 255, **cifar_data, **options},
        f"lenet {image_count}": {"model": lenet_path, "eps": 0.3, **mnist_data, **options},
    }


def measure_cell(name: str, **options: object) -> str:
    summary = measure_attack(f"patches/{name}", **options).run.summary
    return f"{summary['mean_queries_fooled']:.1f} ({summary['fooled']} of {summary['clean_correct']})"


def run_table2(args: Namespace) -> None:
    variants = {
        "square": {"attack": "square"},
        "energy": {"attack": "energy"},
        **{
            name: {"attack": "energy", "prior": get_basis(args, name, *SOURCES[name])}
            for name in ("resnet", "lenet")
        },
        "mosaic": {"attack": "mosaic"},
    }
    victims = load_small_victims(args)
    table_rows = [
        [label, *(measure_cell(f"{name} {label}", **options, **variant) for name, options in victims.items())]
        for label, variant in variants.items()
    ]
    surrogates = (
        get_trained_surrogate(f"{CIFAR}convnet", "convnet-adv"),
        get_trained_surrogate(f"{MNIST}convnet1", "convnet1-star"),
    )
    guided_cells = [
        measure_cell(f"{name} guided", **options, attack="guided", surrogates=surrogate)
        for (name, options), surrogate in zip(victims.items(), surrogates, strict=True)
    ]
    print_table(["Mean over successes", *victims], [*table_rows, ["guided", *guided_cells]])


def run_figure4(args: Namespace) -> None:
    name, options = load_small_victims(args).popitem()
    thresholds = (1, 2, 4, 8, 16)
    parameter_sets = ({"hopeless": "batch", "threshold": threshold} for threshold in thresholds)
    cells = [
        measure_cell(f"{name} τ={parameters['threshold']}", attack="energy", parameters=parameters, **options)
        for parameters in parameter_sets
    ]
    print_table(["Threshold", *thresholds], [[name, *cells]])


def print_basis_comparison(name: str, bases: list[Path]) -> None:
    for group in compare_bases(*bases, out=OUTPUT_DIRECTORY / f"{name}.html"):
        header, *rows = (
            [Path(text).name if "/" in text and text != "n/a" else text for text in row]
            for row in format_score_table(group)
        )
        print_table(header, rows)


def run_figure2(args: Namespace) -> None:
    print_basis_comparison(
        "figure2",
        [
            get_basis(args, name, *source, patch_side)
            for patch_side in (5, 15, 28)
            for name, source in SOURCES.items()
        ],
    )


def run_figure3(args: Namespace) -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    mnist_data = load_rows(args.data / "mnist_train.npz", 60_000 if args.paper else 2000)
    shuffled_data = TrainingData(
        mnist_data["data"], np.random.default_rng(0).permutation(mnist_data["labels"])
    )
    bases = [get_basis(args, "robust-convnet", *SOURCES["robust-convnet"])]
    for network_name in ("lenet", "fcnet"):
        for training_mode, epochs in EPOCHS.items():
            weights_path = (
                OUTPUT_DIRECTORY / f"{training_mode} {network_name} {len(mnist_data['labels'])}.safetensors"
            )
            if not weights_path.exists():
                prepare_classifier(MNIST + network_name, shuffled_data, weights_path, Schedule(epochs))
            bases.append(
                get_basis(
                    args,
                    f"{training_mode}-{network_name}",
                    f"{MNIST}{network_name}={weights_path}",
                    "mnist_train.npz",
                )
            )
    print_basis_comparison("figure3", bases)


def main() -> None:
    experiments = {
        "table2": run_table2,
        "figure2": run_figure2,
        "figure3": run_figure3,
        "figure4": run_figure4,
    }
    parser = create_argument_parser(__doc__)
    parser.add_argument("experiments", nargs="+", choices=list(experiments))
    parser.add_argument(
        "--paper", action="store_true", help="use up to 10,000 images per attack and per basis"
    )
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for name in args.experiments:
        experiments[name](args)


if __name__ == "__main__":
    main()
