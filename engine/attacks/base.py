"""The interface between the scheduler and an attack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.errors import InputError
from fissure.engine.device.cpu import Step


class Prior(Protocol):
    """File data that affects an attack's results: textures, a basis, a generator or surrogates."""

    @property
    def sha256(self) -> str: ...


@dataclass
class Attack(ABC):
    """The fields after `task` are the attack's parameters, which users change with `--set`."""

    task: AttackContext
    prior_kind: ClassVar[str | None] = None
    takes_surrogates: ClassVar[bool] = False
    max_slots: ClassVar[int | None] = None
    """Upper bound on the measured batch size, for attacks whose state is far larger than the image."""
    tolerates_coarse_scores: ClassVar[bool] = False
    """True if the attack makes progress when small perturbations leave the scores unchanged."""
    supports_min_eps: ClassVar[bool] = False
    """True if the attack reads `SlotPool.radii`, or is a greedy search whose proposals may be clipped."""
    tolerates_noise: ClassVar[bool] = False
    """True if the attack keeps no incumbent, so that an outlier from a randomised model cannot stall it."""

    @abstractmethod
    def create_steps(self, slots: SlotPool) -> list[Step]:
        """Allocate one worker's state in `slots`, and return the steps that run before each query.

        For each RUNNING slot, the steps read the last `loss` from its slot state and write the next
        candidate. A slot with `queries == 0` contains a new image.
        """

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        """Return one array per `from_start` allocation, in allocation order, with one row per image.

        This runs on the host, possibly in several threads, before the images are assigned to slots.
        """
        return []

    @property
    def label_only(self) -> bool:
        """Whether the attack uses predicted labels only, so that constant scores cannot mislead it."""
        return False

    @property
    def success_period(self) -> int:
        """Only every `success_period`-th query can be a success. Some papers count queries this way."""
        return 1

    @property
    def group_size(self) -> int | None:
        """Size of the fixed groups in which images start, if the attack couples them; otherwise None."""
        return None

    @cached_property
    def derived_settings(self) -> dict[str, Any]:
        """Settings that are not dataclass fields. An attack adds them in `__post_init__`."""
        return {}

    def register_prior[P: Prior | None](self, name: str, prior: P) -> P:
        """Add the digest of `prior` to the settings as `<name>_sha256`, and return `prior`."""
        self.derived_settings[f"{name}_sha256"] = None if prior is None else prior.sha256
        return prior

    def get_settings(self) -> dict[str, Any]:
        """Return every setting that determines the results. A run resumes only if they are unchanged."""
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]} | self.derived_settings


def require_parameter(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(f"--set: {message}.")
