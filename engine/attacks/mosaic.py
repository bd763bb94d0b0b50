"""Mosaic: random search over windows of learned textures. L-infinity; needs scores.

It first queries a few textures over the whole image and selects the best. It then pastes windows, and accepts
each that reduces the loss. A bandit samples the proposal kind by its recent loss reduction on this image.
The window size grows after an acceptance and shrinks after a rejection.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.patterns import create_flip_tiles
from fissure.engine.attacks.random_search import create_random_search_steps
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.basis import Basis
from fissure.engine.core.arrays import Array, Floats
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.bandit import ARM, sample_arm, update_arm
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_sign, draw_uniform, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    cooperative_kernel,
    create_record_dtype,
    device_function,
    is_first_lane,
    reduce_any,
    synchronize_lanes,
)
from fissure.engine.kernels.shifts import is_changed_by_shift, shift_window
from fissure.engine.kernels.sweep import SWEEP, initialize_sweep, select_next_flip
from fissure.engine.kernels.windows import (
    Patterns,
    is_changed_by_paste,
    position_window,
    position_window_uniformly,
)
from fissure.engine.textures import Textures, Tile, is_small_image, tile_texture

_PROPOSAL_KINDS = ("textures", "stripes", "patches", "colours", "flips", "shifts")
_TEXTURES, _STRIPES, _PATCHES, _COLOURS, _FLIPS, _SHIFTS = range(len(_PROPOSAL_KINDS))
# Prior weight per kind, initial window side and minimum window side. Small images need large uniform windows.
_LARGE_IMAGE_DEFAULTS = (1.5, 0.4, 0.3, 1.2, 0.7, 1.3), 0.25, 0.05
_SMALL_IMAGE_DEFAULTS = (0.2, 0.3, 0.1, 4, 3, 0.6), 0.6, 0.12
_MAX_SHIFT_DIVISOR = 28  # the maximum shift is the longer side divided by this value
_NO_KIND = -1
_MAX_DRAW_ATTEMPTS = 8
_PATCH_COUNT = 16
_GROWTH_FACTOR, _SHRINK_FACTOR = np.float32(1.08), np.float32(0.975)
_PROPOSAL_STATE = create_record_dtype(
    kind=np.int32,  # proposal kind of the current query
    last_texture=np.int32,  # index of the last accepted texture
    side=np.float32,  # typical window side, as a fraction of the image's
    loss=np.float32,  # best loss before the current proposal
)


class ProposalConfig(NamedTuple):
    pattern_offsets: Array
    """Index of each kind's first pattern, followed by the total pattern count."""
    prior_weights: Array
    """Sampling weight of each kind before any update."""
    initial_patterns: Array
    """Indices of the patterns that the first queries tile over the whole image."""
    adapt: bool
    initial_side: np.float32
    min_side: np.float32


@dataclass
class Mosaic(Attack):
    prior_kind = "textures"
    supports_min_eps = True

    without: str = ""
    """Comma-separated proposal kinds to exclude."""
    opening: int = 7
    """Number of initial queries that tile a pattern over the whole image."""
    adapt: bool = True
    """Weight the proposal kinds by their recent loss reduction on the image."""

    def __post_init__(self) -> None:
        self._excluded_kinds = {kind.strip() for kind in self.without.split(",")} - {""}
        require_parameter(
            self._excluded_kinds < set(_PROPOSAL_KINDS),
            f"without must be a proper subset of {', '.join(_PROPOSAL_KINDS)}",
        )
        require_parameter(1 <= self.opening <= 1000, "opening must be from 1 to 1000")
        self._textures = self.register_prior("textures", Textures.load(self.task.prior, self.task.shape))

    def create_steps(self, slots: SlotPool) -> list[Step]:
        patterns_by_kind = self._create_patterns()
        pattern_offsets = np.cumsum([0, *map(len, patterns_by_kind)], dtype=np.int32)
        default_weights, *window_sides = (
            _SMALL_IMAGE_DEFAULTS if is_small_image(self.task.shape) else _LARGE_IMAGE_DEFAULTS
        )
        prior_weights = np.array(default_weights, np.float32)
        prior_weights *= [kind not in self._excluded_kinds for kind in _PROPOSAL_KINDS]
        texture_indices = [] if "textures" in self._excluded_kinds else list(range(pattern_offsets[_STRIPES]))
        # Stripes are queried early, since they outperform every texture against vision transformers.
        stripe_indices = [pattern_offsets[_STRIPES]] * (
            "stripes" not in self._excluded_kinds or not texture_indices
        )
        initial_patterns = np.array(
            [*texture_indices[:2], *stripe_indices, *texture_indices[2:]][: self.opening], np.int32
        )
        upload = slots.device.upload
        config = ProposalConfig(
            upload(pattern_offsets),
            upload(prior_weights),
            upload(initial_patterns),
            self.adapt,
            *map(np.float32, window_sides),
        )
        states, arms = slots.allocate(_PROPOSAL_STATE), slots.allocate(ARM, (len(_PROPOSAL_KINDS),))
        buffers, sweeps = slots.buffers, slots.allocate(SWEEP)
        return create_random_search_steps(
            slots,
            list(itertools.chain(*patterns_by_kind)),
            lambda windows, patterns, best_images: [
                slots.bind(
                    propose_window, buffers, windows, patterns, best_images, config, states, arms, sweeps
                ),
                slots.bind(shift_window, buffers, windows, best_images, int(pattern_offsets[_SHIFTS])),
            ],
        )

    def _create_patterns(self) -> list[list[Tile]]:
        channel_count, _, width = self.task.shape
        rng, signs = np.random.default_rng(0), np.array([-1, 1], np.int8)
        grey_stripes = [rng.choice(signs, (1, 1, width)).repeat(channel_count, 0) for _ in range(3)]
        patches = Basis.load("robust").convert_channels(channel_count).patches[:_PATCH_COUNT]
        colours = np.array(list(itertools.product(signs, repeat=channel_count)))
        return [
            self._textures.convert_channels(channel_count),
            [*grey_stripes, rng.choice(signs, (channel_count, 1, width))],
            list(np.where(patches < 0, -1, 1).astype(np.int8)),
            list(colours.reshape(-1, channel_count, 1, 1)),
            create_flip_tiles(channel_count),
            [np.zeros((channel_count, 1, 1), np.int8)],  # placeholder: shift_window writes the pixels
        ]


def create_initial_perturbation(task: AttackContext) -> Floats:
    """Return the first texture, tiled over the image and scaled to eps."""
    texture = Textures.load(task.prior, task.shape).convert_channels(task.shape[0])[0]
    return tile_texture(texture, task.shape) * np.float32(task.eps)


@cooperative_kernel
def propose_window(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    windows: Array,
    patterns: Patterns,
    best_images: Array,
    config: ProposalConfig,
    states: Array,
    arms: Array,
    sweeps: Array,
) -> None:
    """Draw windows in the first lane until one modifies the image, which all lanes check in parallel."""
    slot_state, window, state = buffers.slot_states[slot], windows[slot], states[slot]
    if slot_state["state"] != RUNNING:
        return
    query_index = slot_state["queries"]
    if is_first_lane(lane):
        if query_index <= 1:  # query 0 may come from a preceding attack
            _reset_state(buffers, state, arms[slot], sweeps[slot], config)
        else:
            _update_state(state, window, arms[slot], config)
        state["loss"] = window["best_loss"]

    if query_index < len(config.initial_patterns):
        if is_first_lane(lane):
            longer_side = max(buffers.clean.shape[2], buffers.clean.shape[3])
            window["pattern"] = config.initial_patterns[query_index]
            position_window(
                buffers,
                window,
                patterns,
                longer_side,
                longer_side,
                draw_words(slot_state, PROPOSAL, query_index, 0),
            )
        return
    for attempt in range(_MAX_DRAW_ATTEMPTS):
        if is_first_lane(lane):
            state["kind"] = sample_arm(
                arms[slot],
                config.prior_weights,
                draw_uniform(draw_words(slot_state, PROPOSAL, query_index, 3 * attempt)[0]),
            )
            if state["kind"] == _FLIPS:
                select_next_flip(slot, buffers, sweeps[slot], window, config.pattern_offsets[_FLIPS])
            else:
                _draw_proposal(buffers, slot_state, window, patterns, config, state, 3 * attempt + 1)
        synchronize_lanes()
        if reduce_any(
            is_changed_by_shift(slot, lane, buffers, window, best_images)
            if state["kind"] == _SHIFTS
            else is_changed_by_paste(slot, lane, buffers, window, patterns)
        ):
            return


@device_function
def _reset_state(
    buffers: SlotBuffers, state: Record, arms: Array, sweep: Record, config: ProposalConfig
) -> None:
    state["kind"], state["last_texture"], state["side"] = _NO_KIND, 0, config.initial_side
    initialize_sweep(buffers, sweep)
    for kind in range(len(config.prior_weights)):
        arms[kind]["gain"] = arms[kind]["pull_count"] = np.float32(0)


@device_function
def _draw_proposal(
    buffers: SlotBuffers,
    slot_state: Record,
    window: Record,
    patterns: Patterns,
    config: ProposalConfig,
    state: Record,
    counter_index: int,
) -> None:
    kind, longer_side = state["kind"], max(buffers.clean.shape[2], buffers.clean.shape[3])
    pattern_word, choice_word, height_word, width_word = draw_words(
        slot_state, PROPOSAL, slot_state["queries"], counter_index
    )
    window["pattern"] = config.pattern_offsets[kind] + draw_index(
        pattern_word, config.pattern_offsets[kind + 1] - config.pattern_offsets[kind]
    )
    if kind == _TEXTURES and draw_index(choice_word, 3) == 0:
        window["pattern"] = state["last_texture"]
    # A shift alters the loss less than a new pattern does, so its window is larger.
    side = state["side"] * np.float32(longer_side) * np.float32(1.4 if kind == _SHIFTS else 1)
    words = draw_words(slot_state, PROPOSAL, slot_state["queries"], counter_index + 1)
    position_window_uniformly(
        buffers, window, patterns, _draw_side(side, height_word), _draw_side(side, width_word), words
    )
    if kind == _SHIFTS:
        max_shift = longer_side // _MAX_SHIFT_DIVISOR + 1
        window["pattern_top"] = draw_index(words[2], 2 * max_shift + 1) - max_shift
        window["pattern_left"] = draw_index(words[3], 2 * max_shift + 1) - max_shift
    elif kind != _TEXTURES:
        window["sign"] = draw_sign(choice_word)


@device_function
def _draw_side(side: np.float32, word: np.uint64) -> int:
    """Return a random length from `side / 2` to `2 * side`."""
    sqrt_scale = np.float32(0.7) * (np.float32(1) + draw_uniform(word))
    return int(side * sqrt_scale * sqrt_scale + np.float32(0.5))


@device_function
def _update_state(state: Record, window: Record, arms: Array, config: ProposalConfig) -> None:
    kind, is_accepted = state["kind"], window["rejection_count"] == 0
    if is_accepted and window["pattern"] < config.pattern_offsets[_STRIPES]:
        state["last_texture"] = window["pattern"]
    if kind == _NO_KIND:
        return
    if kind != _FLIPS:
        side = state["side"] * (_GROWTH_FACTOR if is_accepted else _SHRINK_FACTOR)
        state["side"] = min(max(side, config.min_side), np.float32(0.8))
    if config.adapt:
        update_arm(arms, kind, state["loss"] - window["best_loss"])
