"""`fissure compare` and `fissure bases`."""

from pathlib import Path

from fissure.engine.report.pages import write_bases, write_comparison
from fissure.engine.results.comparison import ComparisonEntry, compare_runs
from fissure.engine.results.run import Run
from fissure.engine.results.similarity import Similarity, compute_similarities


def compare(*runs: Run | str | Path, out: str | Path | None = None) -> list[ComparisonEntry]:
    """Compare each run with the first. If `out` is set, write the HTML page to it."""
    entries = compare_runs(*runs)
    if out is not None:
        write_comparison(entries, Path(out))
    return entries


def compare_bases(*sources: str | Path, out: str | Path | None = None) -> list[Similarity]:
    """Compare basis files, or shipped bases by name. If `out` is set, write the HTML page to it."""
    similarities = compute_similarities(*sources)
    if out is not None:
        write_bases(similarities, Path(out))
    return similarities
