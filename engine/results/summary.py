"""The schema of summary.json. Every key is part of the stored format."""

from typing import Any, Literal, NotRequired, TypedDict

from fissure.engine.core.tasks import CriterionSettings

type RateKey = Literal["clean_accuracy", "robust_accuracy", "success_rate"]
type Interval = list[float]
"""The lower and the upper bound of a 95% confidence interval."""


class EpsMetrics(TypedDict):
    """The metrics that an eps series records for each eps."""

    verdict: str
    evaluated: int
    clean_correct: int
    fooled: int
    held: int
    inherited: int
    robust_accuracy: float | None
    robust_accuracy_interval: Interval | None
    success_rate: float | None
    success_rate_interval: Interval | None


class CurveRow(EpsMetrics):
    eps: float


class MinEpsMetrics(TypedDict, total=False):
    """Present only with `--eps min`. A median or a bound is None if it exceeds `--max-eps`."""

    median_min_eps: float | None
    median_min_eps_interval: list[float | None] | None
    eps_curve: list[CurveRow]
    """One row per grey level, from 0."""


class EpsRow(CurveRow):
    folder: str
    """The name of the subdirectory that contains the run at `eps`."""


class Metrics(EpsMetrics):
    """The keys that `compute_metrics` derives from the per-image results."""

    doubts: list[str]
    images: int
    errors: int
    unfinished: int
    clean_accuracy: float | None
    clean_accuracy_interval: Interval | None
    mean_queries: float | None
    mean_queries_fooled: float | None
    median_queries: float | None
    total_queries: int
    total_budget: int


class Gate(TypedDict):
    minimum: float
    passed: bool


class BaselineChange(TypedDict):
    pairing: str
    """`all-adversarial-images` if each model was tested on the other's successes, or else `own-searches`."""
    held_before: int
    held_after: int
    robust_accuracy: dict[str, Any]
    """This run minus the baseline: the fields of `comparison.Difference`, as for `clean_accuracy`."""
    clean_accuracy: dict[str, Any]
    regressed: list[str]
    """The images that held only in the baseline. `improved` lists those that held only in this run."""
    improved: list[str]


class BaselineSummary(TypedDict):
    run: str
    model: str
    max_drop: float
    outcome: str
    """`passed`, `failed` or `undecided`."""
    passed: bool
    replayed: int
    replay_fooled: int
    change: BaselineChange | None
    """None unless the run is complete."""
    notes: list[str]


class RestartRow(TypedDict):
    seed: int
    fooled: int
    robust_accuracy: float | None
    success_rate: float | None


class LabelCheckSummary(TypedDict):
    attack: str
    budget: int
    images: int
    fooled: int
    extended: bool
    only_doubt: bool
    """True if the failed label check is the only reason that the run is inconclusive."""


class PreprocessingSettings(TypedDict):
    name: str
    scale: float
    mean: list[float]
    std: list[float]
    bgr: bool


class ResizeSettings(TypedDict):
    shape: list[int]
    resize: str
    crop_fraction: float
    interpolation: str


class OutputSettings(TypedDict):
    name: str | None
    kind: str
    classes: int | None
    threshold: float
    is_list: bool


class Settings(TypedDict):
    """The values that determine a run's results. A resume requires that they are unchanged."""

    model_sha256: str | None
    model_version: str | None
    data_sha256: str
    attack: str
    parameters: dict[str, dict[str, Any]]
    feedback: str
    eps: float
    max_eps: NotRequired[float | None]
    """With `--eps min` it equals `eps`; otherwise it is None."""
    norm: NotRequired[str | None]
    """`l2`, or None for `linf`."""
    budget: int
    target: int | str | None
    pixels: str
    perturb: NotRequired[str | None]
    """`source`, or None for `input`. Absent in format 1, as is `jpeg_quality`."""
    jpeg_quality: NotRequired[int | None]
    limit: int | None
    seed: int
    sample_seed: NotRequired[int | None]
    """None if `seed` selects the sample, or there is no sample."""
    restarts: NotRequired[int | None]
    """None for a single search."""
    preprocessing: PreprocessingSettings
    geometry: ResizeSettings
    layout: str | None
    output: OutputSettings
    label_offset: int | None
    criterion: NotRequired[CriterionSettings | None]
    """None for a classifier."""


class Sources(TypedDict):
    model: str | None
    """A path or a URL. None for a callable."""
    data: str | None
    """A path. None for in-memory arrays."""
    setup: dict[str, Any]
    split: NotRequired[str]
    """Present if `--split` was given."""


class PreflightSummary(TypedDict):
    facts: dict[str, str]
    ranking: list[dict[str, Any]]
    notes: list[str]


class Summary(Metrics, MinEpsMetrics):
    format: int
    gate: Gate | None
    baseline: NotRequired[BaselineSummary | None]
    """Absent in format 1."""
    restarts: NotRequired[list[RestartRow]]
    """Only with `--restarts`: the metrics of each finished search alone."""
    earlier_budgets: NotRequired[list[int]]
    """Present if the run was continued with a larger budget."""
    fooled_by: dict[str, int]
    auto: str | None
    label_check: NotRequired[LabelCheckSummary | None]
    """Absent in format 1."""
    left_out: int
    other_queries: dict[str, int]
    label_names: NotRequired[dict[str, str]]
    """The data's own class names by index, such as its directories. Present if it has any."""
    open_classes: dict[str, str]
    labelled: bool
    randomised: bool
    norm: NotRequired[str]
    perturb: NotRequired[str]
    task: NotRequired[str]
    model: str
    device: str
    actors: NotRequired[int]
    workers: NotRequired[int]
    batch_size: NotRequired[int]
    settings: Settings
    images_sha256: str
    sources: Sources
    command: str | None
    preflight: PreflightSummary
    versions: dict[str, str]
    seconds: dict[str, float]
    by_eps: NotRequired[list[EpsRow]]
    """Present only in the top-level summary of an eps series."""


def has_eps_in_grey_levels(settings: Settings) -> bool:
    return settings["pixels"] == "uint8" and not settings.get("norm")
