"""The threat model and the resources with which an attack is constructed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fissure.engine.attacks.linear_head import LinearHead
from fissure.engine.core.arrays import Shape
from fissure.engine.device.cpu import Device
from fissure.engine.threat.norms import LINF


@dataclass(frozen=True)
class AttackContext:
    shape: Shape
    eps: float
    eight_bit: bool
    budget: int
    class_count: int | None = None
    targets: frozenset[int] | None = None
    """The target classes of all images. None for an untargeted attack."""
    has_scores: bool = True
    """Whether the attack receives scores in addition to the predicted label."""
    prior: Path | None = None
    surrogates: tuple[Path, ...] = ()
    surrogate_heads: Mapping[int, LinearHead] = field(default_factory=dict)
    """Maps an index in `surrogates` to its head, if that surrogate's classes differ from the victim's."""
    norm: str = LINF
    minimises_eps: bool = False
    """True for `--eps min`: `eps` is then the maximum, and each slot has its own radius."""
    excluded_attacks: frozenset[str] = frozenset()
    """Attack names that `auto` does not select as its first stage if an alternative exists."""
    device: Device = field(default_factory=Device)

    @property
    def pixel_eps(self) -> float:
        """The L-infinity radius of the largest cube inside the eps-ball."""
        return self.eps if self.norm == LINF else min(self.eps / math.sqrt(math.prod(self.shape)), 1)

    @property
    def targeted(self) -> bool:
        return self.targets is not None
