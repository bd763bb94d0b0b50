"""`auto` with `--norm l2` against defences that mislead a search without adding robustness."""

import tempfile
from pathlib import Path

from bench.common import create_argument_parser, load_rows, print_table
from bench.queries.defences import Defence, apply_defence, create_defences
from fissure.engine import evaluate
from fissure.engine.api.demo import MODEL as LENET

DEFENCES = ("aaa-linear", "aaa-sine", "input-noise", "coarse-logits", "input-noise-one-hot")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=50)
    args = parser.parse_args()
    defences = {"none": Defence()} | {name: create_defences()[name] for name in DEFENCES}
    options = {"norm": "l2", "eps": 2.5, "preprocess": "unit", "workers": 1}
    options |= load_rows(args.data / "mnist_test.npz", args.count)

    def measure_defence(name: str) -> list:
        with tempfile.TemporaryDirectory() as directory:
            model = apply_defence(LENET, defences[name], Path(directory) / "model.onnx")
            summary = evaluate(model, **options).summary
        return [name, f"{summary['held']} of {summary['clean_correct']}", summary["verdict"]]

    print_table(["Defence", "Held", "Verdict"], map(measure_defence, defences))


if __name__ == "__main__":
    main()
