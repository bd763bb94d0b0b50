"""Compare reported and white-box robust accuracy on public models, with and without defences. Resumable."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from bench.common import WORK, create_argument_parser, measure_attack, print_table
from bench.queries.defences import apply_defence, create_defences
from bench.queries.white_box import load_logit_function, measure_accuracies


class PublicModel(NamedTuple):
    dataset: str
    eps_levels: int
    preprocessing: dict[str, Any]
    to_input: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    """Converts normalised NCHW pixels to the model's input layout."""


UNIT_PREPROCESSING, CIFAR10 = {"preprocess": "unit"}, {"preprocess": "cifar10"}
MODELS = {
    "cifar10_marabou_small_nhwc": PublicModel(
        "cifar10", 8, UNIT_PREPROCESSING, lambda x: x.permute(0, 2, 3, 1)
    ),
    "cifar10_resnet2b_adv": PublicModel("cifar10", 8, CIFAR10),
    "cifar10_mnbab_sadv8": PublicModel("cifar10", 8, CIFAR10),
    "mnist_zoo8_cntk": PublicModel("mnist", 25, UNIT_PREPROCESSING),
    "mnist_keras_rank3": PublicModel("mnist", 25, UNIT_PREPROCESSING, lambda x: x[:, 0]),
    "mnist_sklearn_zipmap": PublicModel("mnist-rotated", 8, UNIT_PREPROCESSING, lambda x: x.flatten(1)),
    "imagenet_squeezenet_fp16": PublicModel("nips17", 8, {"preprocess": "caffe"}),
}
DEFENDED_MODELS = {
    "cifar10_marabou_small_nhwc": create_defences(),
    # The model input is normalised, so input_sigma=0.04 corresponds to 0.01 in [0, 1] pixel units.
    "cifar10_resnet2b_adv": create_defences(
        period=2.5, input_sigma=0.04, logit_sigma=0.05, max_temperature=1.5, coarse_step=0.5, fine_step=0.05
    ),
}
NIPS17_IMAGE_COUNT = 20


def load_images(data_directory: Path, dataset: str, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    if dataset == "nips17":
        with (data_directory / "nips17/report.csv").open() as file:
            label_rows = list(csv.DictReader(file))[:NIPS17_IMAGE_COUNT]
        pil_images = [
            Image.open(data_directory / "nips17/report" / row["image"]).resize((224, 224))
            for row in label_rows
        ]
        return np.stack(pil_images), np.array([int(row["label"]) for row in label_rows])
    with np.load(data_directory / f"{dataset.removesuffix('-rotated')}_test.npz") as archive:
        images, labels = archive["x"][:image_count], archive["y"][:image_count]
    # The scikit-learn model takes its features in reverse order.
    return images[:, ::-1, ::-1].copy() if dataset.endswith("-rotated") else images, labels


def measure_white_box(path: Path, summary: dict, images: np.ndarray, labels: np.ndarray) -> float:
    """Return the white-box robust accuracy. `summary` is from fissure's run on the undefended model."""
    preprocessing, compute_logits = summary["settings"]["preprocessing"], load_logit_function(path)
    mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def predict_logits(pixels: torch.Tensor) -> torch.Tensor:
        pixels = pixels.flip(1) if preprocessing["bgr"] else pixels
        return compute_logits(MODELS[path.stem].to_input((pixels * preprocessing["scale"] - mean) / std))

    clean_accuracy, robust_accuracy = measure_accuracies(
        predict_logits, images, labels, summary["settings"]["eps"]
    )
    assert abs(clean_accuracy - summary["clean_accuracy"]) < 1e-6, "the interpreter differs from onnxruntime"
    return robust_accuracy


def format_row(name: str, summary: dict, white_box_accuracy: float) -> list[str]:
    label_check, other_queries = summary["label_check"], summary["other_queries"]
    attack_query_count = summary["total_queries"] + other_queries["superseded"]
    return [
        name,
        f"{summary['clean_accuracy']:.0%}",
        f"{white_box_accuracy:.0%}",
        f"{summary['held'] / summary['evaluated']:.0%}",
        summary["verdict"],
        f"{label_check['fooled']} of {label_check['images']}" + ", extended" * label_check["extended"]
        if label_check
        else "none",
        f"{attack_query_count + other_queries['label_check']:,}",
        ""
        if label_check and label_check["extended"]
        else f"{other_queries['label_check'] / attack_query_count:.1%}",
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--images", type=int, default=100)
    args = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    torch.set_num_threads(1)

    def generate_rows(name: str):
        model, path = MODELS[name], args.data / "onnx" / f"{name}.onnx"
        images, labels = load_images(args.data, model.dataset, args.images)
        options = {"data": images, "labels": labels, "eps": f"{model.eps_levels}/255", **model.preprocessing}
        directory = f"robustness-{args.images}/{name}"
        summary = measure_attack(f"{directory} undefended", path, **options).run.summary
        white_box_accuracy = measure_white_box(path, summary, images, labels)
        yield format_row(f"`{name}`, {options['eps']}", summary, white_box_accuracy)
        for defence_name, defence in DEFENDED_MODELS.get(name, {}).items():
            defended_path = apply_defence(path, defence, WORK / f"{name}.{defence_name}.onnx")
            summary = measure_attack(f"{directory} {defence_name}", defended_path, **options).run.summary
            yield format_row(f"+ {defence_name}", summary, white_box_accuracy)

    header = ["Model", "Clean", "White-box", "Held", "Verdict", "Label check fooled", "Queries", "Its cost"]
    print_table(header, (row for name in args.models for row in generate_rows(name)))


if __name__ == "__main__":
    main()
