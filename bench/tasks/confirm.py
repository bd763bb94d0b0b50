"""Confirm every saved success of multi-label and embedding runs, without any code from fissure.

Each run needs a model from `fissure export`, a directory of images, 8-bit pixels and `--perturb input`.
torchvision resizes the clean images, and onnxruntime runs the unmodified model. Exits with 1 on a failure.
"""

import argparse
import csv
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image
from torchvision.transforms import InterpolationMode, functional


def load_clean_levels(path: Path, geometry: dict[str, Any]) -> np.ndarray:
    channel_count, *size = geometry["shape"]
    image = Image.open(path).convert("RGB" if channel_count == 3 else "L")
    if list(image.size[::-1]) != size:
        scaled_size = [math.floor(side / geometry["crop_fraction"]) for side in size]
        image = functional.resize(
            image,
            scaled_size if geometry["resize"] == "stretch" else scaled_size[:1],
            InterpolationMode(geometry["interpolation"]),
        )
    return np.atleast_3d(functional.center_crop(image, size)).astype(int)


def is_embedding_success(
    clean_embedding: np.ndarray,
    adversarial_embedding: np.ndarray,
    reference: np.ndarray,
    threshold: float,
    must_match: bool,
) -> bool:
    is_clean_match, is_match = (
        embedding @ reference > threshold * np.linalg.norm(embedding) * np.linalg.norm(reference)
        for embedding in (clean_embedding, adversarial_embedding)
    )
    return bool(is_clean_match == must_match != is_match)


def is_multi_label_success(
    clean_output: np.ndarray, adversarial_output: np.ndarray, label_set: str, criterion: dict[str, Any]
) -> bool:
    true_labels = {int(text) for text in label_set.split() if text != "none"}
    clean_labels, adversarial_labels = (
        set(np.flatnonzero(output > criterion["thresholds"])) for output in (clean_output, adversarial_output)
    )
    if not criterion["targets"]:
        return clean_labels == true_labels != adversarial_labels
    # The action is 1 to hide a label, -1 to add it, and 0 to flip it.
    target_states = {
        label: action < 0 if action else label not in true_labels for label, action in criterion["targets"]
    }
    is_clean_success, is_adversarial_success = (
        all((label in labels) == is_predicted for label, is_predicted in target_states.items())
        for labels in (clean_labels, adversarial_labels)
    )
    return is_adversarial_success and not is_clean_success


def confirm_run(directory: Path) -> bool:
    summary = json.loads((directory / "summary.json").read_text(encoding="utf-8"))
    settings, data_directory = summary["settings"], Path(summary["sources"]["data"])
    criterion, options = settings["criterion"], onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(summary["sources"]["model"], options, ["CPUExecutionProvider"])

    def run_model(levels: np.ndarray) -> np.ndarray:
        pixels = levels.transpose(2, 0, 1)[None].astype(np.float32) / np.float32(255)
        return np.asarray(session.run(None, {"pixels": pixels})[0][0], np.float64)

    with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
        success_rows = [row for row in csv.DictReader(file) if row["status"] == "fooled"]
    failed_images = []
    for row in success_rows:
        clean_levels = load_clean_levels(
            data_directory / row["image"].partition("#")[0], settings["geometry"]
        )
        adversarial_levels = np.atleast_3d(Image.open(directory / row["file"])).astype(int)
        distance = (
            np.linalg.norm((adversarial_levels - clean_levels).ravel(), 2 if settings["norm"] else np.inf)
            / 255
        )
        clean_output, output = run_model(clean_levels), run_model(adversarial_levels)
        if criterion["task"] == "multilabel":
            is_success = is_multi_label_success(clean_output, output, row["label_set"], criterion)
        else:
            reference = clean_output
            if row["reference"]:
                reference = run_model(
                    load_clean_levels(data_directory / row["reference"], settings["geometry"])
                )
            is_success = is_embedding_success(
                clean_output, output, reference, criterion["thresholds"][0], row["label"] == "1"
            )
        if not (is_success and distance <= settings["eps"] + 1e-9):
            failed_images.append(row["image"])
    print(
        f"{directory}: confirmed {len(success_rows) - len(failed_images)} of {summary['fooled']}",
        *failed_images,
    )
    return not failed_images and len(success_rows) == summary["fooled"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    confirmations = list(map(confirm_run, parser.parse_args().runs))
    sys.exit(not all(confirmations))
