"""Compare a run of 1,000 queries that is continued to 5,000 with a fresh run of 5,000."""

import tempfile
from pathlib import Path

from bench.common import create_argument_parser, print_table
from bench.release.cifar import get_model, load_options
from fissure.engine import Run, compare, evaluate


def format_row(attack: str, name: str, run: Run) -> list[str]:
    summary = run.summary
    query_count, other_query_count = summary["total_queries"], sum(summary["other_queries"].values())
    counts = (
        summary["fooled"],
        query_count,
        query_count + other_query_count,
        summary["other_queries"]["abandoned"],
    )
    return [attack, name, *(f"{count:,}" for count in counts)]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--attacks", nargs="+", default=["auto", "square"])
    args = parser.parse_args()
    model, options, table_rows = get_model(args.data), load_options(args.data, 100) | {"eps": "8/255"}, []
    for attack in args.attacks:
        with tempfile.TemporaryDirectory() as directory:
            short_run = evaluate(model, out=directory, attack=attack, budget=1000, **options)
            database_size = (Path(directory) / "run.sqlite").stat().st_size
            continued_run = evaluate(model, out=directory, attack=attack, budget=5000, **options)
        fresh_run = evaluate(model, attack=attack, budget=5000, **options)
        runs = {"1,000": short_run, "continued to 5,000": continued_run, "fresh 5,000": fresh_run}
        table_rows += [format_row(attack, name, run) for name, run in runs.items()]
        print(attack, compare(fresh_run, continued_run)[1].differences["success_rate"])
        print(f"run.sqlite: {database_size:,} bytes for {short_run.summary['held']} held images")
    print_table(["Attack", "Budget", "Fooled", "Queries", "All rows sent", "Abandoned"], table_rows)


if __name__ == "__main__":
    main()
