"""The options of a run. Validation, resume settings and the recorded command derive from these fields."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from fissure.engine.attacks.registry import require_known_attack
from fissure.engine.core.errors import InputError
from fissure.engine.core.parsing import parse_eps, parse_fraction, parse_number
from fissure.engine.core.validation import format_flag, require_in_range
from fissure.engine.data.pairs import PairSource
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.preflight.result import LabelOptions, LabelSource
from fissure.engine.results.eps_series import MAX_EPS_COUNT
from fissure.engine.results.run import Run
from fissure.engine.threat.norms import GREY_LEVEL, L2, LINF, is_within_eps, round_eps
from fissure.engine.threat.pipeline import InputPipeline
from fissure.engine.victim.opening import ModelSource

MIN_EPS, DEFAULT_MAX_EPS = "min", "32/255"
_MAX_L2_EPS = 999
MAX_BUDGET = 10**9
MAX_BATCH = 65_536
MAX_WORKERS = 1024
MAX_RESTARTS = 100

type Eps = float | str | Fraction


def _declare_option(
    default: Any, *, bounds: tuple[int, float] | None = None, parse: Any = None, stored: bool = False,
    recorded: bool = True, flag: str | None = None,
) -> Any:  # fmt: skip
    """`bounds` limits an integer, and `parse` normalises any value except None.

    A `stored` option must be equal on resume. A new one must default to None, its value in earlier
    runs. A `recorded` option appears in the run's command. `flag` names a repeatable flag.
    """
    metadata = {"bounds": bounds, "parse": parse, "stored": stored, "recorded": recorded, "flag": flag}
    return field(default_factory=lambda: default, metadata=metadata)


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)


def _split_eps(eps: Eps | Iterable[Eps]) -> tuple[Eps, ...]:
    value_groups = (value.split(",") if isinstance(value, str) else [value] for value in _to_tuple(eps))
    return tuple(value for group in value_groups for value in group)


def _parse_paths(paths: Any) -> tuple[Path, ...]:
    return tuple(map(Path, _to_tuple(paths)))


def _parse_min_robust_accuracy(value: float | str) -> float:
    return parse_fraction(value, "--min-robust-accuracy")


def _parse_baseline(baseline: Any) -> Run | Path:
    """A `Run` with a directory is read again, since a later call may have continued it."""
    if isinstance(baseline, Run):
        return baseline.directory or baseline
    if not isinstance(baseline, str | os.PathLike):
        raise InputError(f"--baseline must be a run directory or a Run, not {type(baseline).__name__}.")
    return Path(baseline)


def _parse_max_drop(value: float | str) -> float:
    if (max_drop := parse_fraction(value, "--max-drop")) == 1:
        raise InputError(f"--max-drop is {value}, but must be below 1. For 1 point, use 0.01 or 1%.")
    return max_drop


@dataclass(frozen=True, eq=False, kw_only=True)
class RunConfig:
    """The field names are the keywords of `evaluate`. The annotations are the types after parsing."""

    labels: LabelSource = _declare_option(None)
    label_offset: int | None = _declare_option(None)
    label_reading: str | None = _declare_option(None)
    label_column: str | None = _declare_option(None, parse=str)
    split: str | None = _declare_option(None, parse=str)
    pairs: PairSource | None = _declare_option(None)
    attack: Sequence[str] = _declare_option("auto", parse=_to_tuple, flag="--attack")
    parameters: Mapping[str, Any] = _declare_option({}, parse=dict, flag="--set")
    prior: Path | None = _declare_option(None, parse=Path)
    surrogates: tuple[Path, ...] = _declare_option((), parse=_parse_paths, flag="--surrogate")
    eps: Sequence[Eps] = _declare_option("8/255", parse=_split_eps, flag="--eps")
    max_eps: float | None = _declare_option(None, stored=True)
    """The maximum radius for `--eps min`; otherwise None."""
    norm: str | None = _declare_option(None, stored=True)
    """`l2`, or None for `linf`."""
    budget: int = _declare_option(5000, bounds=(1, MAX_BUDGET), stored=True)
    target: int | str | None = _declare_option(None)
    pixels: str = _declare_option("uint8", stored=True)
    perturb: str | None = _declare_option(None, stored=True)
    """`source`, or None for `input`."""
    jpeg_quality: int | None = _declare_option(None, bounds=(1, 100), stored=True)
    feedback: str = _declare_option("scores", stored=True)
    limit: int | None = _declare_option(None, bounds=(1, 2**63))
    seed: int = _declare_option(0, bounds=(0, 2**63), stored=True)
    sample_seed: int | None = _declare_option(None, bounds=(0, 2**63))
    """The seed for sampling images. Normalised to None if it equals `seed`."""
    restarts: int | None = _declare_option(None, bounds=(1, MAX_RESTARTS), stored=True)
    """The number of searches per image. A value of 1 is normalised to None."""
    batch_size: int | None = _declare_option(None, bounds=(1, MAX_BATCH))
    workers: int | None = _declare_option(None, bounds=(1, MAX_WORKERS), recorded=False)
    time_limit: float | None = _declare_option(None, recorded=False)
    trust_setup: bool = _declare_option(False)
    min_robust_accuracy: float | None = _declare_option(None, parse=_parse_min_robust_accuracy)
    baseline: Run | Path | None = _declare_option(None, parse=_parse_baseline)
    baseline_model: ModelSource | None = _declare_option(None)
    max_drop: float | None = _declare_option(None, parse=_parse_max_drop)
    device: str = _declare_option("auto", recorded=False)
    ray: str | None = _declare_option(None, recorded=False)
    max_rate: float | None = _declare_option(None)
    max_queries: int | None = _declare_option(None)
    timeout: float | None = _declare_option(None)
    retries: int | None = _declare_option(None)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the configuration and the remaining `keywords`. None selects an option's default."""
        option_names = {option.name for option in fields(cls)}
        options = {
            name: value for name, value in keywords.items() if name in option_names and value is not None
        }
        if options.get("norm") == L2 and "eps" not in options:
            raise InputError("--norm l2 needs --eps, such as 0.5 for CIFAR-10 or 5 for ImageNet.")
        return cls(**options), {name: value for name, value in keywords.items() if name not in option_names}

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is None:
                continue
            if bounds := option.metadata["bounds"]:
                require_in_range(option.name, value, bounds[0], bounds[1], integer=True)
            if parse := int if bounds else option.metadata["parse"]:
                object.__setattr__(self, option.name, parse(value))
        for name in self.attack or ("",):
            require_known_attack(name)
        if not re.fullmatch(r"scores|label|top([1-9]\d?|100)", str(self.feedback)):
            raise InputError(f"--feedback is {self.feedback!r}. Choose scores, label, or top1 to top100.")
        if self.pixels not in ("uint8", "float"):
            raise InputError(f"--pixels is {self.pixels!r}. Choose uint8 or float.")
        self._resolve_perturb()
        self._resolve_max_eps()
        self._resolve_norm()
        if not 1 <= len(self.eps_values) <= MAX_EPS_COUNT:
            raise InputError(f"--eps needs 1 to {MAX_EPS_COUNT} values, got {len(self.eps_values)}.")
        if self.min_robust_accuracy is not None and self.target is not None:
            raise InputError(
                "A run with --target does not measure robust accuracy, so --min-robust-accuracy is invalid."
            )
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"--time-limit must be above 0 seconds, got {self.time_limit}.")
        self._resolve_restarts()
        self._validate_baseline()

    def _resolve_restarts(self) -> None:
        if self.sample_seed == self.seed:
            object.__setattr__(self, "sample_seed", None)
        if self.restarts == 1:
            object.__setattr__(self, "restarts", None)
        if self.restarts and (flag := self._find_eps_curve_flag()):
            raise InputError(f"--restarts does not support {flag}.")
        if self.restarts and self.target == "random":
            raise InputError(
                "--restarts does not support --target random, since the seed selects the targets. "
                "Use --target labels."
            )

    def _validate_baseline(self) -> None:
        if self.baseline is None:
            for name in ("max_drop", "baseline_model"):
                if getattr(self, name) is not None:
                    raise InputError(f"{format_flag(name)} needs --baseline.")
        elif flag := self._find_eps_curve_flag():
            raise InputError(f"--baseline does not support {flag}. Give one value of --eps.")
        elif self.target is not None:
            raise InputError(
                "A run with --target does not measure robust accuracy, so it cannot have a --baseline."
            )

    def _find_eps_curve_flag(self) -> str | None:
        return "--eps min" if self.max_eps else "several --eps" if len(self.eps_values) > 1 else None

    def _resolve_perturb(self) -> None:
        if self.perturb not in (None, "input", "source"):
            raise InputError(f"--perturb is {self.perturb!r}. Choose input or source.")
        if self.jpeg_quality and self.perturb == "input":
            raise InputError("--jpeg-quality implies --perturb source, so it cannot have --perturb input.")
        perturbs_source = self.perturb == "source" or self.jpeg_quality
        if perturbs_source and not self.eight_bit:
            raise InputError("--perturb source and --jpeg-quality do not support --pixels float.")
        object.__setattr__(self, "perturb", "source" if perturbs_source else None)

    def _resolve_max_eps(self) -> None:
        if MIN_EPS not in self.eps:
            if self.max_eps is not None:
                raise InputError("--max-eps needs --eps min.")
            return
        if len(self.eps) > 1:
            raise InputError("--eps min cannot be combined with other values of --eps. Use --max-eps.")
        if not self.eight_bit:
            raise InputError("--eps min does not support --pixels float.")
        if len(self.attack) > 1:
            raise InputError("--eps min does not support several --attack flags.")
        max_eps = parse_number(str(DEFAULT_MAX_EPS if self.max_eps is None else self.max_eps), "--max-eps")
        if not (is_within_eps(GREY_LEVEL, max_eps) and max_eps < 1):
            raise InputError(f"--max-eps is {self.max_eps}. Give a fraction from 1/255 to below 1.")
        object.__setattr__(self, "max_eps", round_eps(max_eps, True))

    def _resolve_norm(self) -> None:
        if self.norm not in (None, LINF, L2):
            raise InputError(f"--norm is {self.norm!r}. Choose linf or l2.")
        if self.norm != L2:
            object.__setattr__(self, "norm", None)
        elif self.max_eps or self.perturb:
            flags = "--eps min" if self.max_eps else "--perturb source or --jpeg-quality"
            raise InputError(f"--norm l2 does not support {flags}.")

    def _parse_l2_eps(self, value: Eps) -> float:
        eps = parse_number(str(value), "--eps")
        if eps and not (self.eight_bit * GREY_LEVEL < eps <= _MAX_L2_EPS):
            raise InputError(
                f"--eps is {value}. For --norm l2, give 0, or from above 1/255 to {_MAX_L2_EPS}."
            )
        return eps

    def create_pipeline(self, resize_config: ResizeConfig) -> InputPipeline:
        return InputPipeline(
            resize_config, self.eight_bit, self.perturb == "source", self.jpeg_quality, self.norm or LINF
        )

    @property
    def eight_bit(self) -> bool:
        return self.pixels == "uint8"

    @property
    def eps_values(self) -> list[float]:
        """The distinct values of `eps` after rounding, in ascending order. For `min`, the maximum."""
        if self.max_eps:
            return [self.max_eps]
        if self.norm:
            return sorted(set(map(self._parse_l2_eps, self.eps)))
        return sorted({round_eps(parse_eps(value), self.eight_bit) for value in self.eps})

    @property
    def gate_flag(self) -> str | None:
        """The flag that makes the exit status depend on robust accuracy, or None."""
        if self.min_robust_accuracy is not None:
            return "--min-robust-accuracy"
        return None if self.baseline is None else "--baseline"

    @property
    def total_budget(self) -> int:
        return self.budget * len(self.attack) * (self.restarts or 1)

    @property
    def sampling_seed(self) -> int:
        return self.seed if self.sample_seed is None else self.sample_seed

    def without_baseline(self) -> Self:
        """Return a picklable copy without the baseline options, since `baseline_model` may be
        any callable.
        """
        return replace(self, baseline=None, baseline_model=None, max_drop=None)

    def create_restart(self, index: int) -> Self:
        """Return the configuration of the restart with the zero-based `index`."""
        return replace(
            self.without_baseline(), seed=(self.seed + index) % 2**63, sample_seed=self.sampling_seed,
            restarts=None, min_robust_accuracy=None,
        )  # fmt: skip

    @property
    def top_k(self) -> int:
        """The K of `--feedback topK`, or 0."""
        return int(self.feedback[3:]) if self.feedback.startswith("top") else 0

    @property
    def label_options(self) -> LabelOptions:
        return LabelOptions(self.labels, self.label_reading, self.label_offset, self.label_column)

    def get_stored_settings(self) -> dict[str, Any]:
        return {
            option.name: getattr(self, option.name) for option in fields(self) if option.metadata["stored"]
        }

    def iter_flags(self) -> Iterator[tuple[str, Any]]:
        """Yield each recorded flag with its value. A repeatable flag is yielded once per value."""
        for option in (option for option in fields(self) if option.metadata["recorded"]):
            value = getattr(self, option.name)
            if flag := option.metadata["flag"]:
                items = map("{0[0]}={0[1]}".format, value.items()) if isinstance(value, dict) else value
                yield from ((flag, item) for item in items)
            else:
                yield format_flag(option.name), value
