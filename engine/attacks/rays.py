"""RayS (Chen and Gu 2020) with the comparison of ADBA (Wang et al. 2024). L-infinity; needs only labels.

It stores a sign direction and a radius at which it is adversarial, and compares two edits at a time. The
radius is bisected only if both edits are adversarial, and only until one of them is not.

Differences from the papers: on large images the first queries are textures at eps, and most edits paste a
texture window (`textures=false` uses only RayS's chunk flips). With 8-bit pixels, a radius between two grey
levels is dithered. Until an adversarial direction is found, the first edit of each pair is accepted.
"""

from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.patterns import upload_patterns
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers, quantise_pixel
from fissure.engine.kernels.dither import create_dither
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_uniform, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    pixel_kernel,
    slot_kernel,
)
from fissure.engine.kernels.windows import (
    WINDOW,
    Patterns,
    get_perturbation_sign,
    get_tiled_sign,
    position_window,
)
from fissure.engine.textures import Textures, is_small_image

_INITIAL_TEXTURE_COUNT = 12  # textures queried at eps before the search
_TEXTURE_PROBABILITY_HALF_LIFE, _WINDOW_SIZE_HALF_LIFE = 200, 12  # in pairs of edits
_QUANTILE_COUNT = 64
_NO_INDEX = -1
_RAY_STATE = create_record_dtype(
    radius=np.float32,  # radius at which the direction is adversarial
    trial_radius=np.float32,  # radius of the next query
    has_adversarial=np.int32,  # whether any direction has been adversarial
    edit=np.int32,  # index of the queried edit: 0 or 1
    accepted_edit=np.int32,  # edit to merge into the direction before this query, or _NO_INDEX
    is_first_adversarial=np.int32,
    success_quantile=np.int32,  # quantile index at which both edits are adversarial, or _NO_INDEX
    failure_quantile=np.int32,  # quantile index at which neither edit is adversarial
    pair_count=np.int32,
    chunk_count=np.int32,  # number of chunks in the current RayS partition
    chunk=np.int32,
)


@dataclass
class Rays(Attack):
    prior_kind = "textures"

    textures: bool | None = None
    """Default: true for large images or with a prior. On small images, chunk flips perform better."""

    def __post_init__(self) -> None:
        if self.textures is None:
            self.textures = bool(self.task.prior) or not is_small_image(self.task.shape)
        self._textures = self.register_prior("textures", Textures.load(self.task.prior, self.task.shape))

    @property
    def label_only(self) -> bool:
        return True

    def create_steps(self, slots: SlotPool) -> list[Step]:
        buffers, shape = slots.buffers, self.task.shape
        tiles = self._textures.convert_channels(shape[0]) if self.textures else []
        patterns = upload_patterns(slots.device, tiles or [np.ones((shape[0], 1, 1), np.int8)])
        rays, signs = slots.allocate(_RAY_STATE), slots.allocate(np.float32, shape)
        # Index 2 stores the accepted edit. Each edit is a window, or a chunk between two flat indices.
        windows, chunks = slots.allocate(WINDOW, (3,)), slots.allocate(np.int32, (3, 2))
        dither = slots.device.upload(create_dither(shape))
        radius_factors = slots.device.upload(compute_adba_radius_factors())
        return [
            slots.bind(choose_ray, buffers, rays, windows, chunks, patterns, radius_factors, len(tiles)),
            slots.bind(write_ray_candidate, buffers, rays, windows, chunks, patterns, signs, dither),
        ]


def compute_adba_radius_factors() -> np.ndarray:
    """Return the quantiles of ADBA's fitted density for the ratio of the new radius to the old one."""
    gains = np.linspace(0, 1, 4097)
    cumulative_density = np.cumsum(0.0313 / (gains + 0.134) ** 3.066 + 0.168)
    quantiles = np.interp(
        np.linspace(cumulative_density[0], cumulative_density[-1], _QUANTILE_COUNT + 1),
        cumulative_density,
        gains,
    )
    return (1 - quantiles).astype(np.float32)


@slot_kernel
def choose_ray(
    slot: int,
    buffers: SlotBuffers,
    rays: Array,
    windows: Array,
    chunks: Array,
    patterns: Patterns,
    radius_factors: Array,
    texture_count: int,
) -> None:
    slot_state, ray = buffers.slot_states[slot], rays[slot]
    if slot_state["state"] != RUNNING:
        return
    ray["accepted_edit"] = _NO_INDEX
    initial_query_count = max(min(texture_count, _INITIAL_TEXTURE_COUNT), 2)
    if slot_state["queries"] < initial_query_count:
        ray["radius"], ray["trial_radius"], ray["success_quantile"] = np.float32(1), buffers.eps, _NO_INDEX
        ray["edit"] = ray["has_adversarial"] = ray["pair_count"] = ray["chunk"] = 0
        ray["chunk_count"] = 2
        _set_full_image_window(
            slot, buffers, windows[slot, 0], patterns, slot_state["queries"] % len(patterns.sizes)
        )
        chunks[slot, 0, 0] = 0
        chunks[slot, 0, 1] = buffers.clean[slot].size * (slot_state["queries"] >= len(patterns.sizes))
    elif slot_state["queries"] > initial_query_count and ray["edit"] == 0:
        ray["is_first_adversarial"], ray["edit"] = slot_state["loss"] == 0, 1
    elif slot_state["queries"] == initial_query_count or _compare_edits(
        ray, slot_state["loss"] == 0, radius_factors
    ):
        if ray["accepted_edit"] != _NO_INDEX:
            windows[slot, 2] = windows[slot, ray["accepted_edit"]]
            for bound_index in range(2):
                chunks[slot, 2, bound_index] = chunks[slot, ray["accepted_edit"], bound_index]
        _draw_edit_pair(slot, buffers, ray, windows, chunks, patterns, texture_count)
    ray["trial_radius"] = max(ray["trial_radius"], buffers.eps)
    buffers.is_probe[slot] = ray["trial_radius"] > buffers.eps


@device_function
def _compare_edits(ray: Record, is_second_adversarial: bool, radius_factors: Array) -> bool:
    """Update `ray` from the results of both edits. Return True if the comparison is complete."""
    is_first_adversarial = ray["is_first_adversarial"] != 0
    ray["edit"] = 0
    if is_first_adversarial != is_second_adversarial:
        ray["accepted_edit"], ray["radius"], ray["has_adversarial"] = (
            int(is_second_adversarial),
            ray["trial_radius"],
            1,
        )
        return True
    if ray["success_quantile"] == _NO_INDEX:
        if not is_first_adversarial:
            ray["accepted_edit"] = _NO_INDEX if ray["has_adversarial"] else 0
            return True
        ray["success_quantile"], ray["failure_quantile"], ray["has_adversarial"] = 0, _QUANTILE_COUNT, 1
    elif is_first_adversarial:
        ray["success_quantile"] = (ray["success_quantile"] + ray["failure_quantile"]) // 2
    else:
        ray["failure_quantile"] = (ray["success_quantile"] + ray["failure_quantile"]) // 2
    if ray["failure_quantile"] - ray["success_quantile"] <= 1:
        ray["accepted_edit"] = 0
        ray["radius"] *= radius_factors[ray["success_quantile"]]
        return True
    ray["trial_radius"] = (
        ray["radius"] * radius_factors[(ray["success_quantile"] + ray["failure_quantile"]) // 2]
    )
    return False


@device_function
def _draw_edit_pair(
    slot: int,
    buffers: SlotBuffers,
    ray: Record,
    windows: Array,
    chunks: Array,
    patterns: Patterns,
    texture_count: int,
) -> None:
    slot_state, (channel_count, height, width) = buffers.slot_states[slot], buffers.clean.shape[1:]
    ray["trial_radius"], ray["success_quantile"] = ray["radius"], _NO_INDEX
    ray["pair_count"] += 1
    # The texture probability decays with pair_count: in later queries, flips are nearly as effective.
    uniform_sample = draw_uniform(draw_words(slot_state, PROPOSAL, slot_state["queries"], 4)[0])
    uses_texture = texture_count > 0 and uniform_sample < _compute_decay(ray, _TEXTURE_PROBABILITY_HALF_LIFE)
    for edit_index in range(2):
        window = windows[slot, edit_index]
        window["height"] = chunks[slot, edit_index, 0] = chunks[slot, edit_index, 1] = 0
        if uses_texture:
            texture_word, second_texture_word, size_word, _ = draw_words(
                slot_state, PROPOSAL, slot_state["queries"], 2 + edit_index
            )
            side_fraction = (_compute_decay(ray, _WINDOW_SIZE_HALF_LIFE) + np.float32(0.15)) * (
                np.float32(0.5) + draw_uniform(size_word)
            )
            window_side = int(np.float32(max(height, width)) * side_fraction)
            # The minimum of two draws favours low indices, which are the most effective textures.
            window["pattern"] = min(
                draw_index(texture_word, texture_count), draw_index(second_texture_word, texture_count)
            )
            position_window(
                buffers,
                window,
                patterns,
                window_side,
                window_side,
                draw_words(slot_state, PROPOSAL, slot_state["queries"], edit_index),
            )
            continue
        value_count = channel_count * height * width
        for bound_index in range(2):
            chunks[slot, edit_index, bound_index] = (
                np.int64(ray["chunk"] + bound_index) * value_count // ray["chunk_count"]
            )
        ray["chunk"] += 1
        if ray["chunk"] == ray["chunk_count"]:
            ray["chunk"], ray["chunk_count"] = (
                0,
                min(2 * ray["chunk_count"], value_count) if ray["chunk_count"] < value_count else 2,
            )


@device_function
def _compute_decay(ray: Record, half_life: int) -> np.float32:
    return np.float32(half_life) / np.float32(half_life + ray["pair_count"])


@device_function
def _set_full_image_window(
    slot: int, buffers: SlotBuffers, window: Record, patterns: Patterns, texture_index: int
) -> None:
    window["pattern"] = texture_index
    height, width = buffers.clean.shape[2:]
    position_window(
        buffers,
        window,
        patterns,
        height,
        width,
        draw_words(buffers.slot_states[slot], PROPOSAL, texture_index, 0),
    )


@pixel_kernel
def write_ray_candidate(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    rays: Array,
    windows: Array,
    chunks: Array,
    patterns: Patterns,
    signs: Array,
    dither: Array,
) -> None:
    slot_state, ray = buffers.slot_states[slot], rays[slot]
    if slot_state["state"] != RUNNING:
        return
    _, channel_count, height, width = signs.shape
    edit_index, radius_levels = ray["edit"], ray["trial_radius"] * np.float32(255)
    for channel in range(channel_count):
        for y in range(lane.row, height, lane.row_stride):
            for x in range(lane.column, width, lane.column_stride):
                clean, sign = buffers.clean[slot, channel, y, x], signs[slot, channel, y, x]
                flat_index = (channel * height + y) * width + x
                if slot_state["queries"] == 1:  # start from query 0, which may come from a preceding attack
                    sign = np.float32(get_perturbation_sign(buffers.candidate[slot, channel, y, x], clean))
                elif ray["accepted_edit"] != _NO_INDEX:
                    sign = _apply_window_edit(sign, windows[slot, 2], patterns, channel, y, x)
                    sign = -sign if chunks[slot, 2, 0] <= flat_index < chunks[slot, 2, 1] else sign
                signs[slot, channel, y, x] = sign
                sign = _apply_window_edit(sign, windows[slot, edit_index], patterns, channel, y, x)
                sign = (
                    -sign if chunks[slot, edit_index, 0] <= flat_index < chunks[slot, edit_index, 1] else sign
                )
                magnitude = ray["trial_radius"]
                if buffers.eight_bit:
                    magnitude = np.float32(np.int32(radius_levels + dither[channel, y, x])) / np.float32(255)
                buffers.candidate[slot, channel, y, x] = quantise_pixel(buffers, clean + sign * magnitude)


@device_function
def _apply_window_edit(
    sign: np.float32, window: Record, patterns: Patterns, channel: int, y: int, x: int
) -> np.float32:
    row, column = y - window["top"], x - window["left"]
    if 0 <= row < window["height"] and 0 <= column < window["width"]:
        return get_tiled_sign(window, patterns, channel, row, column)
    return sign
