"""Registry of attack classes by name."""

import typing
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fissure.engine.attacks.advflow import AdvFlow
from fissure.engine.attacks.autozoom import AutoZoom
from fissure.engine.attacks.bandits import Bandits
from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.coarse_search import CoarseSearch, create_coarse_context
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.energy import Energy
from fissure.engine.attacks.gfcs import Gfcs
from fissure.engine.attacks.guided import Guided
from fissure.engine.attacks.guided_l2 import GuidedL2
from fissure.engine.attacks.mosaic import Mosaic
from fissure.engine.attacks.mosaic_l2 import MosaicEsL2, MosaicL2, MosaicLabelL2
from fissure.engine.attacks.mosaic_label import MosaicLabel
from fissure.engine.attacks.nes import Nes, TransNes
from fissure.engine.attacks.parsimonious import Parsimonious
from fissure.engine.attacks.prgf import Prgf, TransPrgf
from fissure.engine.attacks.rays import Rays
from fissure.engine.attacks.sign_es import MosaicEs, SignEs, SignEsLabel
from fissure.engine.attacks.signhunter import SignHunter
from fissure.engine.attacks.square import Square
from fissure.engine.attacks.square_l2 import SquareL2
from fissure.engine.attacks.subspace import Subspace
from fissure.engine.attacks.thompson import Thompson
from fissure.engine.attacks.tremba import Tremba, TrembaOsp
from fissure.engine.core.errors import InputError
from fissure.engine.core.parsing import parse_number
from fissure.engine.threat.norms import L2, LINF

ATTACKS: dict[str, type[Attack]] = {
    "mosaic": Mosaic,
    "guided": Guided,
    "thompson": Thompson,
    "rays": Rays,
    "mosaic-label": MosaicLabel,
    "mosaic-es": MosaicEs,
    "sign-es": SignEs,
    "sign-es-label": SignEsLabel,
    "energy": Energy,
    "square": Square,
    "tremba": Tremba,
    "tremba-osp": TrembaOsp,
    "nes": Nes,
    "trans-nes": TransNes,
    "autozoom": AutoZoom,
    "bandits": Bandits,
    "signhunter": SignHunter,
    "parsimonious": Parsimonious,
    "prgf": Prgf,
    "trans-prgf": TransPrgf,
    "subspace": Subspace,
    "advflow": AdvFlow,
}
L2_ATTACKS: dict[str, type[Attack]] = {
    "mosaic": MosaicL2,
    "guided": GuidedL2,
    "mosaic-label": MosaicLabelL2,
    "mosaic-es": MosaicEsL2,
    "square": SquareL2,
    "gfcs": Gfcs,
    "tremba": Tremba,
    "tremba-osp": TrembaOsp,
    "nes": Nes,
    "trans-nes": TransNes,
    "autozoom": AutoZoom,
}
"""Attack classes by name for `--norm l2`. `ATTACKS` is the L-infinity registry."""
_COARSE_ATTACKS = {"mosaic", "guided", "rays", "mosaic-label", "mosaic-es", "sign-es", "sign-es-label"}
"""Attacks that use `CoarseSearch` on large inputs. Baselines run at full resolution, as in their papers."""
AUTO = "auto"


def get_attack_classes(norm: str) -> dict[str, type[Attack]]:
    return L2_ATTACKS if norm == L2 else ATTACKS


def require_known_attack(name: str) -> None:
    if name not in (names := [AUTO, *ATTACKS | L2_ATTACKS]):
        raise InputError(f"There is no attack named {name!r}. Choose one of: {', '.join(names)}.")


def get_parameter_names(name: str, norm: str = LINF) -> list[str]:
    return [] if name == AUTO else [field.name for field in fields(get_attack_classes(norm)[name])[1:]]


def create_attack(name: str, task: AttackContext, parameters: Mapping[str, Any]) -> Attack:
    attack_class = get_attack_classes(task.norm)[name]
    field_types = {field.name: field.type for field in fields(attack_class)}
    parsed_parameters = {
        key: _parse_parameter(key, value, field_types[key]) for key, value in parameters.items()
    }
    if name not in _COARSE_ATTACKS or not (coarse_task := create_coarse_context(task)):
        return attack_class(task, **parsed_parameters)
    coarse_attack = attack_class(coarse_task, **parsed_parameters)
    if name == "guided":  # a slot pool supports one generator, and the surrogates' gradients are coarse
        fine_class = get_attack_classes(task.norm)["mosaic-label" if coarse_attack.label_only else "mosaic"]
        return CoarseSearch(task, coarse_attack, fine_class(task))
    return CoarseSearch(task, coarse_attack, attack_class(task, **parsed_parameters))


def _parse_parameter(key: str, value: Any, annotation: Any) -> Any:
    expected_type = (typing.get_args(annotation) or (annotation,))[0]
    if expected_type is str:
        return str(value)
    if expected_type is bool:
        if str(value).lower() not in ("true", "false"):
            raise InputError(f"--set {key} must be true or false, got {value!r}.")
        return str(value).lower() == "true"
    number = parse_number(value, f"--set {key}")
    if expected_type is int and not number.is_integer():
        raise InputError(f"--set {key} must be an integer, got {value!r}.")
    return expected_type(number)
