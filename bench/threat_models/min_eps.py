"""Compare one `--eps min` run with separate runs at three eps values, on an adversarially trained network."""

import numpy as np

from bench.common import create_argument_parser, print_table
from fissure.engine import evaluate

LEVELS = (2, 4, 8)
SETUP = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--budget", type=int, default=2000)
    args = parser.parse_args()
    with np.load(args.data / "cifar10_test.npz") as archive:
        images, labels = archive["x"][: args.count], archive["y"][: args.count]
    model = args.data / "onnx" / "cifar10_resnet2b_adv.onnx"
    min_eps_summary, *fixed_eps_summaries = (
        evaluate(model, images, labels=labels, eps=eps, budget=args.budget, **SETUP).summary
        for eps in ("min", *(level / 255 for level in LEVELS))
    )
    table_rows = [
        [
            f"Held at {level}/255, of {args.count}",
            min_eps_summary["eps_curve"][level]["held"],
            summary["held"],
        ]
        for level, summary in zip(LEVELS, fixed_eps_summaries, strict=True)
    ]
    table_rows.append(
        [
            "Queries",
            min_eps_summary["total_queries"],
            sum(summary["total_queries"] for summary in fixed_eps_summaries),
        ]
    )
    table_rows.append(
        [
            "Verdict",
            min_eps_summary["verdict"],
            ", ".join(summary["verdict"] for summary in fixed_eps_summaries),
        ]
    )
    print_table(["", "--eps min", "Separate runs"], table_rows)


if __name__ == "__main__":
    main()
