"""CPU time per query and peak memory of `--jpeg-quality 90` on 12-megapixel photos."""

import resource
import tempfile
import time
from pathlib import Path

import onnxruntime as ort
from PIL import Image

from bench.common import create_argument_parser
from bench.threat_models.uploads import JPEG_QUALITY, classify_upload
from fissure.engine import evaluate

SIZE = (4000, 3000)
IMAGE_COUNTS_AND_BUDGETS = ((4, 2), (4, 2), (4, 12), (16, 2))  # the first run loads the kernels


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / f"{index}.jpg" for index in range(16)]
        for source_path, path in zip(
            sorted((args.data / "nips17" / "report").iterdir()), paths, strict=False
        ):
            (image := Image.open(source_path).resize(SIZE, Image.Resampling.BICUBIC)).save(path, quality=95)
        for image_count, budget in IMAGE_COUNTS_AND_BUDGETS:
            start_time = time.process_time()
            run = evaluate(
                args.model,
                paths[:image_count],
                jpeg_quality=JPEG_QUALITY,
                eps="1/255",
                budget=budget,
                workers=1,
            )
            print(
                f"{image_count} images, {run.summary['total_queries']} queries, {run.summary['fooled']} "
                f"fooled: {time.process_time() - start_time:.1f} CPU s, "
                f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB so far",
                flush=True,
            )
    session, start_time = ort.InferenceSession(args.model, options), time.process_time()
    for _ in range(10):
        classify_upload(session, image)
    print(f"The codec, resize and model alone: {(time.process_time() - start_time) / 10:.3f} CPU s per query")


if __name__ == "__main__":
    main()
