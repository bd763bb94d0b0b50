"""One attack of a plan, with its query limits."""

from dataclasses import dataclass

from fissure.engine.attacks.base import Attack


@dataclass(frozen=True)
class Stage:
    name: str
    attack: Attack
    cumulative_budget: int
    """The stage ends for an image whose query count, including earlier stages, reaches this value."""
    stall_timeout: int = 0
    """After this many queries, the stage also ends for an image whose loss rarely changes. 0 disables it."""
    continues_after_success: bool = False
    """True if a success shrinks the image's radius instead of ending its search."""
