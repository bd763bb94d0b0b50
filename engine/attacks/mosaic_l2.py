"""Mosaic for the L2 norm: random search over the pattern and the local magnitude of a perturbation.

It first queries a few textures over the whole image. Each later proposal edits one window, and is rescaled to
eps as a whole. `MosaicL2` is greedy: a bandit samples the kind of edit by its recent loss reduction on this
image, and each kind adapts its step size. Its subclasses average over their queries instead.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.l2_projection import L2Projection, scale_to_norm
from fissure.engine.attacks.patterns import upload_patterns
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.basis import Basis
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.kernels import l2_edits, l2_search
from fissure.engine.kernels.bandit import ARM
from fissure.engine.kernels.l2_edits import ADD_DETAIL, ADD_PATTERN, AMPLIFY, PASTE, PATTERN_SCALE
from fissure.engine.textures import Textures, Tile, is_small_image, tile_texture

_PATCH_COUNT = 16
_LOW_FREQUENCY_ATTENUATION = 0.7
_WAVE_TILE_SIDE, _MIN_WAVE_CYCLES, _MAX_WAVE_CYCLES = 80, 2, 4
_GREEN_MAGENTA = np.array([-1, 2, -1], np.float32).reshape(3, 1, 1)
_DETAIL_PATTERNS = {
    "differences": range(l2_edits.GRADIENT, l2_edits.CURVATURE + 1),
    "second differences": range(l2_edits.CURVATURE, l2_edits.ANISOTROPY + 1),
}


class _EditKind(NamedTuple):
    operation: int
    patterns: str
    side: float
    """The typical window side, as a fraction of the image's longer side."""
    step: float = 0.4
    weight: float = 1


_SMALL_IMAGE_KINDS = (
    _EditKind(ADD_PATTERN, "grey", 0.05),
    _EditKind(ADD_PATTERN, "grey", 0.1),
    _EditKind(ADD_PATTERN, "colours", 0.15),
    _EditKind(ADD_PATTERN, "colours", 0.4),
    _EditKind(ADD_PATTERN, "patches", 0.15),
    _EditKind(ADD_PATTERN, "textures", 0.2),
    _EditKind(ADD_DETAIL, "differences", 0.15),
    _EditKind(ADD_DETAIL, "differences", 0.4),
)
# Rarely the best edit for a photo classifier, but prevents stalls on models with other gradient structure.
_GENERIC_KIND = _EditKind(ADD_PATTERN, "colours", 0.1, weight=0.3)
_ADDITIVE_KINDS = (
    _EditKind(ADD_PATTERN, "textures", 0.25, weight=0.5),
    _EditKind(ADD_PATTERN, "waves", 0.8),
    _EditKind(ADD_DETAIL, "second differences", 0.6),
    _GENERIC_KIND,
)
_GREEDY_KINDS = (
    _EditKind(PASTE, "textures", 0.3, step=1),
    _EditKind(AMPLIFY, "grey", 0.4, step=1.5),
    _EditKind(ADD_PATTERN, "waves", 0.7, step=0.5),
    _EditKind(ADD_PATTERN, "waves", 1.6, step=0.6),
    _EditKind(ADD_DETAIL, "second differences", 0.7, step=0.5),
    _EditKind(ADD_DETAIL, "second differences", 1.8, step=0.6),
    _GENERIC_KIND,
)


@dataclass
class MosaicL2(Attack):
    prior_kind = "textures"

    opening: int = 7
    """Number of initial queries that tile a pattern over the whole image."""

    def __post_init__(self) -> None:
        require_parameter(1 <= self.opening <= 1000, "opening must be from 1 to 1000")
        self._textures = self.register_prior("textures", Textures.load(self.task.prior, self.task.shape))

    def create_steps(self, slots: SlotPool) -> list[Step]:
        projection = L2Projection(slots)
        return [*self.create_proposal_steps(projection.view, projection), projection.step]

    def create_proposal_steps(self, slots: SlotPool, projection: L2Projection) -> list[Step]:
        """`slots` is `projection.view`, or a view of it."""
        shape, upload, pattern_groups = self.task.shape, slots.device.upload, self._create_patterns()
        bounds = itertools.pairwise(itertools.accumulate(map(len, pattern_groups.values()), initial=0))
        indices = _DETAIL_PATTERNS | dict(zip(pattern_groups, itertools.starmap(range, bounds), strict=True))
        sigma, rate = self._get_averaging_parameters()
        edit_kinds = (
            _SMALL_IMAGE_KINDS if is_small_image(shape) else _ADDITIVE_KINDS if rate else _GREEDY_KINDS
        )
        kind_records = [
            (operation, indices[name].start, len(indices[name]), side * max(shape[1:]), step)
            for operation, name, side, step, _ in edit_kinds
        ]
        # Stripes are queried early, since they outperform every texture against vision transformers.
        initial_patterns = list(indices["textures"])
        initial_patterns.insert(2, indices["stripes"].start)
        config = l2_search.SearchConfig(
            kinds=upload(np.array(kind_records, l2_edits.EDIT_KIND)),
            prior_weights=upload(np.array([kind.weight for kind in edit_kinds], np.float32)),
            initial_patterns=upload(np.array(initial_patterns[: self.opening], np.int32)),
            is_greedy=not rate,
            label_only=self.label_only,
            sigma=np.float32(sigma),
            rate=np.float32(rate),
            max_radius=np.float32(math.sqrt(math.prod(shape))),
        )
        search_buffers = l2_search.SearchBuffers(
            slots.allocate(l2_search.SEARCH_STATE),
            slots.allocate(l2_search.KIND_STATE, (len(edit_kinds),)),
            slots.allocate(ARM, (len(edit_kinds),)),
            slots.radii,
            projection.probe_radii,
        )
        edit_buffers = l2_edits.EditBuffers(
            slots.allocate(l2_edits.EDIT),
            slots.allocate(np.float32, shape),
            upload_patterns(
                slots.device, list(map(_quantise_pattern, itertools.chain(*pattern_groups.values())))
            ),
        )
        return [
            slots.bind(l2_search.choose_edit, slots.buffers, search_buffers, edit_buffers, config),
            slots.bind(l2_edits.apply_edit, slots.buffers, edit_buffers, projection.scales),
        ]

    def create_initial_perturbation(self) -> Floats:
        """Return the first texture, tiled over the image and scaled to eps."""
        tile = _quantise_pattern(_filter_textures(self._textures, self.task)[0])
        return scale_to_norm(tile_texture(tile, self.task.shape).astype(np.float32), self.task.eps)

    def _get_averaging_parameters(self) -> tuple[float, float]:
        """Return `sigma` and `rate`, or zeros for a greedy search."""
        return 0, 0

    def _create_patterns(self) -> dict[str, list[Floats]]:
        channel_count, _, width = self.task.shape
        stripes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (1, 1, width))
        colours = np.array(list(itertools.product((-1, 1), repeat=channel_count)), np.float32)
        return {
            "textures": _filter_textures(self._textures, self.task),
            "stripes": [stripes.repeat(channel_count, 0)],
            "patches": list(Basis.load("robust").convert_channels(channel_count).patches[:_PATCH_COUNT]),
            "waves": _create_waves(channel_count),
            "grey": [np.ones((channel_count, 1, 1), np.float32)],
            "colours": list(colours.reshape(-1, channel_count, 1, 1)),
        }


@dataclass
class MosaicEsL2(MosaicL2):
    """An evolution strategy over Mosaic's additive edits, for noisy or rounded scores."""

    tolerates_coarse_scores = tolerates_noise = True

    sigma: float = 0.3
    """The norm of an edit, as a fraction of the perturbation's."""
    rate: float = 0.8
    """The n-th query moves the perturbation by about `rate / sqrt(n)` of its norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_parameter(
            all(0.001 <= value <= 10 for value in (self.sigma, self.rate)),
            "sigma and rate must be from 0.001 to 10",
        )

    def _get_averaging_parameters(self) -> tuple[float, float]:
        return self.sigma, self.rate


@dataclass
class MosaicLabelL2(MosaicEsL2):
    """Label-only `MosaicEsL2`. It samples at the radius at which half of the samples are adversarial."""

    sigma: float = 0.15
    rate: float = 1.2

    @property
    def label_only(self) -> bool:
        return True


def _filter_textures(textures: Textures, task: AttackContext) -> list[Floats]:
    """Attenuate the colour and the low frequencies of the sign tiles, which have less effect per L2 norm."""
    filtered_tiles = []
    for signs in textures.convert_channels(task.shape[0]):
        blurred_tile = tile = signs + signs.mean(axis=0, dtype=np.float32)
        for axis in (1, 1, 2, 2):
            blurred_tile = (
                np.roll(blurred_tile, -1, axis) + 2 * blurred_tile + np.roll(blurred_tile, 1, axis)
            ) / 4
        filtered_tiles.append(tile - _LOW_FREQUENCY_ATTENUATION * blurred_tile)
    return filtered_tiles


def _create_waves(channel_count: int) -> list[Floats]:
    """Return green-magenta gratings. A photo classifier's gradient has the most power per dimension there."""
    colour = _GREEN_MAGENTA if channel_count == 3 else np.ones((channel_count, 1, 1), np.float32)
    phases = np.linspace(0, 2 * np.pi, _WAVE_TILE_SIDE, endpoint=False)
    cycle_counts = range(-_MAX_WAVE_CYCLES, _MAX_WAVE_CYCLES + 1)
    return [
        colour * np.cos(np.add.outer(row_cycles * phases, column_cycles * phases)).astype(np.float32)
        for row_cycles, column_cycles in itertools.product(cycle_counts, repeat=2)
        if (row_cycles, column_cycles) > (0, 0)
        and _MIN_WAVE_CYCLES <= math.hypot(row_cycles, column_cycles) <= _MAX_WAVE_CYCLES
    ]


def _quantise_pattern(pattern: Floats) -> Tile:
    values = scale_to_norm(pattern, PATTERN_SCALE * math.sqrt(pattern.size))
    tile: Tile = values.round().clip(-127, 127).astype(np.int8)
    return tile
