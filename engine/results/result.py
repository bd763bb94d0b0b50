"""The per-image result record and its status codes."""

from typing import NamedTuple

MISCLASSIFIED, FOOLED, HELD, UNFINISHED, ERROR = "misclassified", "fooled", "held", "unfinished", "error"
EVALUATED = (MISCLASSIFIED, FOOLED, HELD)
STATUSES = (*EVALUATED, UNFINISHED, ERROR)
LEFT_OUT = "left-out"
"""The status of an image whose label equals the target. It is counted, but has no result row."""
REPLAY = "replay"
"""The `Result.attack` of a success that only the baseline's adversarial image achieved."""
MAX_QUERIES_PER_LOSS_CHANGE = 10
"""A search has no usable signal if the loss changes less than once per this many queries."""
MIN_SAMPLE_COUNT = 8
"""The minimum number of images or queries from which constant outputs are significant."""
NO_BOUNDARY = "no-boundary"
"""A `Result.reason`: no query of a label-only search was adversarial, at any distance."""
LABEL_CHECK_PASSED, LABEL_CHECK_FAILED = "label-check-passed", "label-check-failed"
"""Values of `Result.reason`: the label check did not fool (PASSED) or fooled (FAILED) a `held` image."""
REASON_MESSAGES = {
    NO_BOUNDARY: "The label-only search found no decision boundary.",
    LABEL_CHECK_FAILED: "A label-only search fooled this image.",
}
MAX_MISSED_FRACTION = 0.03
"""The maximum fraction of images on which a search may miss a success before the run is inconclusive."""
TASK_FIELDS = ("reference", "label_set", "clean_prediction_set", "prediction_set")
"""The fields of `Result` that the results.csv of a classifier omits."""


class Result(NamedTuple):
    image: str
    label: int | None
    """A class index. For a multi-label or embedding model, 1 if the output must match its reference."""
    status: str
    queries: int = 0
    prediction: int | None = None
    """The predicted class of the adversarial image if there is one, else of the clean image."""
    linf: float | None = None
    file: str | None = None
    target: int | None = None
    clean_prediction: int | None = None
    clean_score: float | None = None
    """The probability that the model assigns to `clean_prediction`."""
    score: float | None = None
    """The probability that the model assigns to `prediction`. For an embedding, scores are cosines."""
    attack: str | None = None
    """The name of the attack that succeeded, or of the last one that failed."""
    attack_queries: int = 0
    """The number of `queries` that `attack` made."""
    moves: int = 0
    """The number of `attack_queries` whose loss differed from that of the previous query."""
    inherited_from: float | None = None
    """The smaller eps whose adversarial example is reused. `queries` were made at that eps."""
    detail: str | None = None
    """A message for the user: the cause of an error, or the text of `reason`. No code may depend on it."""
    reason: str | None = None
    """A stable code, such as `NO_BOUNDARY`, for whether a failed search is evidence of robustness."""
    distance: float | None = None
    """The distance of a success from the clean image, in the run's norm."""
    reference: str | None = None
    """With `--pairs`, the name of the image that this one is compared with."""
    label_set: str | None = None
    """For a multi-label model, the expected label indices, separated by spaces, or `none`."""
    clean_prediction_set: str | None = None
    prediction_set: str | None = None
    """The predicted labels of the adversarial image if there is one, else of the clean image."""

    def has_failed_search(self, minimises_eps: bool) -> bool:
        """Whether the search failed at some eps, which misleading scores may have caused."""
        is_above_minimum = self.status == FOOLED and round((self.linf or 0) * 255) > 1
        return self.status == HELD or (minimises_eps and is_above_minimum)

    def get_cost(self, budget: int) -> int:
        return self.queries if self.status == FOOLED else budget
