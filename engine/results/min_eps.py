"""The metrics of `--eps min`. An image that was never fooled is censored at `--max-eps`."""

from collections.abc import Iterable, Sequence
from typing import cast

from fissure.engine.results.metrics import compute_metrics
from fissure.engine.results.result import FOOLED, HELD, Result
from fissure.engine.results.summary import CurveRow, EpsMetrics, MinEpsMetrics


def compute_min_eps_metrics(
    results: Sequence[Result], max_eps: float, is_labelled: bool, is_targeted: bool, doubts: list[str]
) -> MinEpsMetrics:
    """The median's interval is the range of eps at which the success rate's interval contains one half."""
    curve = []
    for level in range(round(max_eps * 255) + 1):
        results_at_level = [
            result._replace(status=HELD)
            if result.status == FOOLED and round((result.linf or 0) * 255) > level
            else result
            for result in results
        ]
        metrics = compute_metrics(results_at_level, 0, is_labelled, is_targeted, doubts)
        row = {key: metrics.get(key) for key in EpsMetrics.__annotations__}
        curve.append(cast(CurveRow, {"eps": level / 255, **row}))
    if doubts or not curve[0]["clean_correct"]:
        return {"median_min_eps": None, "median_min_eps_interval": None, "eps_curve": curve}

    def find_median(success_rates: Iterable[float | None]) -> float | None:
        rows = list(zip(curve, success_rates, strict=True))[1:]  # no image is fooled at eps 0
        return next((row["eps"] for row, rate in rows if rate and rate >= 0.5), None)

    lower_rates, upper_rates = zip(*(row["success_rate_interval"] or () for row in curve), strict=True)
    return {
        "median_min_eps": find_median(row["success_rate"] for row in curve),
        "median_min_eps_interval": [find_median(upper_rates), find_median(lower_rates)],
        "eps_curve": curve,
    }
