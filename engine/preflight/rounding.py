"""Detection of quantised scores, such as rounded logits and integer percentages."""

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats

_MIN_STEP = 0.009  # a finer grid does not hinder a search on logits
_MAX_LEVEL_COUNT = 2000  # a grid with more levels below the median gap is ignored
_DECIMAL_STEPS = (1.0, 0.1, 0.01)
_MIN_GAP_COUNT = 6  # distinct gaps needed to validate a step that was estimated from them
_MAX_DIVISOR = 8  # the smallest observed difference may span this many steps
_MAX_ERROR = 1e-4  # rounding error of a float32 logit
_MAX_LOGIT = 1e6  # a logit of larger magnitude is a mask value


def find_rounding_step(scores: Floats, kind: str) -> float | None:
    """Return the quantisation step of `scores` ([image, class]) or of their logits, or None.

    It uses the gaps below each row's maximum, which a softmax, an offset or a zero point leaves unchanged.
    """
    values = scores.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        if kind == "probabilities":
            values = np.log(np.where(values > 1e-30, values, np.nan))
        elif kind == "sigmoid":
            values = np.log(np.where(values < 0.99, values / (1 - values), np.nan))
        values[~(np.abs(values) < _MAX_LOGIT)] = np.nan
    gaps = np.abs(values) if values.shape[1] == 1 else np.fmax.reduce(values, axis=1)[:, None] - values
    gaps = np.sort(gaps[gaps > _MAX_ERROR])
    if not len(gaps):
        return None
    differences = np.diff(gaps, prepend=0)
    differences = differences[differences > _MAX_ERROR]
    min_step = max(_MIN_STEP, np.median(gaps) / _MAX_LEVEL_COUNT)
    if len(differences) >= _MIN_GAP_COUNT:
        for step in differences.min() / np.arange(1, _MAX_DIVISOR + 1):
            multiples = (gaps / step).round()
            fitted_step = gaps.sum() / multiples.sum()  # `step` has the error of a single difference
            if fitted_step >= min_step and _is_on_grid(gaps, fitted_step):
                return float(fitted_step)
    if len(gaps) >= 3:
        return next((step for step in _DECIMAL_STEPS if step >= min_step and _is_on_grid(gaps, step)), None)
    return None


def _is_on_grid(gaps: NDArray[np.float64], step: float) -> bool:
    return bool(np.abs(gaps - (gaps / step).round() * step).max() < _MAX_ERROR)
