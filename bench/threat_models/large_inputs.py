"""Attack ResNet-18 through a callable that resizes its input, at two input sizes."""

import csv

import numpy as np
import onnxruntime as ort
from PIL import Image

from bench.common import create_argument_parser, get_victim, print_table
from fissure.engine import evaluate

SIZES = ((341, 256), (1280, 960))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--budget", type=int, default=200)
    args = parser.parse_args()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(get_victim("resnet18"), options, providers=["CPUExecutionProvider"])
    with (args.data / "nips17" / "report.csv").open(newline="") as file:
        label_rows = sorted(list(csv.reader(file))[1:])[: args.count]

    def classify_image(pixels: np.ndarray) -> np.ndarray:
        image = Image.merge(
            "RGB", [Image.fromarray(np.rint(plane * 255).astype(np.uint8)) for plane in pixels]
        )
        levels = np.asarray(image.resize(SIZES[0], Image.Resampling.BILINEAR).crop((58, 16, 282, 240)))
        return session.run(None, {"pixels": levels.transpose(2, 0, 1)[None] / np.float32(255)})[0][0]

    def measure_size(size: tuple[int, int]) -> list:
        images = [Image.open(args.data / "nips17" / "report" / row[0]).resize(size) for row in label_rows]
        summary = evaluate(
            lambda batch: np.stack(list(map(classify_image, batch))), np.stack(images),
            labels=np.array([int(row[1]) for row in label_rows]), size=size[::-1], budget=args.budget,
        ).summary  # fmt: skip
        return [size, f"{summary['fooled']} of {summary['clean_correct']}", f"{summary['mean_queries']:.1f}"]

    print_table(["Input size", "Fooled", "Cost"], map(measure_size, SIZES))


if __name__ == "__main__":
    main()
