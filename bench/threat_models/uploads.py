"""Attack enlarged photos through JPEG and resizing, then confirm each saved file without fissure.

usage: uploads.py MODEL.onnx IMAGES LABELS.csv WORK_DIRECTORY [--count N] [--size WIDTH HEIGHT]
The model is an export of a torchvision ImageNet classifier: resize to 256, crop 224, bilinear.
"""

import argparse
import csv
import io
import json
import resource
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image

JPEG_QUALITY, EPS_LEVELS = 90, 8


def classify_upload(session: ort.InferenceSession, image: Image.Image) -> int:
    image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    resized = Image.open(file).resize((width, height), Image.Resampling.BILINEAR)
    levels = np.asarray(resized.crop((left, top, left + 224, top + 224)))
    batch = levels.transpose(2, 0, 1)[None] / np.float32(255)
    return int(session.run(None, {session.get_inputs()[0].name: batch})[0].argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "images", "labels", "directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 960))
    parser.add_argument("--budget", default="1000")
    arguments = parser.parse_args()
    image_directory, run_directory = arguments.directory / "photos", arguments.directory / "run"
    image_directory.mkdir(parents=True)
    for path in sorted(arguments.images.iterdir())[: arguments.count]:
        Image.open(path).resize(arguments.size, Image.Resampling.BICUBIC).save(
            image_directory / path.name, compress_level=1
        )
    flags = [
        "--jpeg-quality",
        str(JPEG_QUALITY),
        "--budget",
        arguments.budget,
        "--workers",
        "1",
        "--out",
        run_directory,
    ]
    subprocess.run(
        ["fissure", "attack", arguments.model, image_directory, "--labels", arguments.labels, *flags],
        check=False,
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:,.0f} MiB")

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, durations = ort.InferenceSession(arguments.model, options), []
    with (run_directory / "results.csv").open(newline="") as file:
        successes = [row for row in csv.DictReader(file) if row["file"]]
    for row in successes:
        clean_image, adversarial_image = (
            Image.open(image_directory / row["image"]),
            Image.open(run_directory / row["file"]),
        )
        assert np.abs(np.array(adversarial_image, np.int16) - np.array(clean_image)).max() <= EPS_LEVELS
        assert classify_upload(session, clean_image) == int(row["label"])
        start_time = time.perf_counter()
        assert classify_upload(session, adversarial_image) == int(row["prediction"]) != int(row["label"])
        durations.append(time.perf_counter() - start_time)
    summary = json.loads((run_directory / "summary.json").read_text())
    print(
        f"Confirmed {len(successes)} files. Per query: "
        f"{1000 * summary['seconds']['search'] / summary['total_queries']:.0f} ms in the search, "
        f"{1000 * np.mean(durations):.0f} ms for the codec, resize and model alone."
    )


if __name__ == "__main__":
    main()
