"""CPU time of a classification run on the bundled LeNet, where engine overhead is most significant.

To compare two commits, run it at the same time with each checkout's `.typing` as PYTHONPATH.
"""

import statistics
import time
from importlib.resources import files

from bench.common import create_argument_parser, load_rows
from fissure.engine import evaluate

_REPEAT_COUNT = 21

if __name__ == "__main__":
    dataset = load_rows(create_argument_parser(__doc__).parse_args().data / "mnist_test.npz", 500)
    model = str(files("fissure.models.artefacts") / "demo-lenet.onnx")
    durations = []
    for _ in range(_REPEAT_COUNT):
        start_time = time.process_time()
        run = evaluate(model, **dataset, attack="square", eps=0.3, budget=100, workers=1, batch_size=64)
        durations.append(time.process_time() - start_time)
    print(f"{run.summary['total_queries']:,} queries; median {statistics.median(durations):.3f} CPU seconds")
