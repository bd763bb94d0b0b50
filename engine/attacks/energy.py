"""Energy Attack (2021). L-infinity; needs scores and a basis of patches.

It follows the paper's Algorithm 1, not the released code: tile counts are halved rounding down, and the
first query is the stripe initialisation with the first window already applied.

Differences from the paper: that first query is counted. A window is clipped to a non-square image. A
greyscale image uses the PCA of the basis's luminance. With a target, the loss is that of Square Attack.
"""

from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.random_search import create_random_search_steps
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.basis import Basis
from fissure.engine.core.arrays import Array
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_sign, draw_words
from fissure.engine.kernels.registry import create_record_dtype, device_function, slot_kernel
from fissure.engine.kernels.windows import Patterns

GROUP_SIZE = 128
_CROP_SIDE = 3  # side of the crop taken from a patch once tile_count is 0
_TILING = create_record_dtype(tile_count=np.int32, stall_count=np.int32)


@dataclass
class Energy(Attack):
    prior_kind = "basis"

    basis: str = "robust"
    """The shipped basis to use: `robust` or `non-robust`. `--prior FILE` overrides this parameter."""
    hopeless: str = "image"
    """Scope of the loss stall that halves the tile count: `image` or `batch`."""
    threshold: int | None = None
    """Consecutive steps without improvement before halving. Default: 15 for `image`, 1 for `batch`."""

    def __post_init__(self) -> None:
        require_parameter(self.hopeless in ("image", "batch"), "hopeless must be image or batch")
        if self.threshold is None:
            self.threshold = 15 if self.hopeless == "image" else 1
        require_parameter(1 <= self.threshold < 2**31, "threshold must be at least 1")
        self._basis = self.register_prior("basis", Basis.load(self.task.prior or self.basis))
        if self.task.prior:
            self.derived_settings["basis"] = "prior"

    @property
    def group_size(self) -> int | None:
        return GROUP_SIZE if self.hopeless == "batch" else None

    def create_steps(self, slots: SlotPool) -> list[Step]:
        basis = self._basis.convert_channels(self.task.shape[0])
        # Integer bounds, so that a draw selects the same patch on every device.
        cumulative_energies = basis.energies.astype(np.float64).cumsum()
        cumulative_bounds = slots.device.upload(
            (cumulative_energies / cumulative_energies[-1] * 2**32).astype(np.uint64)
        )
        tilings, slot_states = slots.allocate(_TILING), slots.buffers.slot_states

        def create_proposal_steps(windows: Array, patches: Patterns, _: Array) -> list[Step]:
            halving_kernel = halve_tiles_per_batch if self.group_size else halve_tiles_per_image
            halving_step = slots.bind(halving_kernel, slot_states, windows, tilings, self.threshold)
            return [
                (lambda row_count: halving_step(1)) if self.group_size else halving_step,
                slots.bind(propose_tiles, slots.buffers, windows, tilings, patches, cumulative_bounds),
            ]

        return create_random_search_steps(
            slots, list(np.where(basis.patches < 0, -1, 1).astype(np.int8)), create_proposal_steps
        )


@slot_kernel
def halve_tiles_per_image(
    slot: int, slot_states: Array, windows: Array, tilings: Array, threshold: int
) -> None:
    if slot_states[slot]["state"] == RUNNING:
        _count_stall(tilings, slot, windows[slot]["rejection_count"] == 0, threshold)


@slot_kernel
def halve_tiles_per_batch(_: int, slot_states: Array, windows: Array, tilings: Array, threshold: int) -> None:
    """Launched as a single thread, which updates all slots."""
    has_improved = False
    for slot in range(len(slot_states)):
        if slot_states[slot]["state"] == RUNNING and windows[slot]["rejection_count"] == 0:
            has_improved = True
    for slot in range(len(slot_states)):
        if slot_states[slot]["state"] == RUNNING:
            _count_stall(tilings, slot, has_improved, threshold)


@device_function
def _count_stall(tilings: Array, slot: int, has_improved: bool, threshold: int) -> None:
    tiling = tilings[slot]
    tiling["stall_count"] = 0 if has_improved else tiling["stall_count"] + 1
    if tiling["stall_count"] >= threshold:
        tiling["tile_count"] //= 2
        tiling["stall_count"] = 0


@slot_kernel
def propose_tiles(
    slot: int,
    buffers: SlotBuffers,
    windows: Array,
    tilings: Array,
    patches: Patterns,
    cumulative_bounds: Array,
) -> None:
    slot_state, window, tiling = buffers.slot_states[slot], windows[slot], tilings[slot]
    if slot_state["state"] != RUNNING:
        return
    height, width, patch_side = buffers.clean.shape[2], buffers.clean.shape[3], patches.sizes[0, 0]
    if slot_state["queries"] == 0:
        tiling["tile_count"] = max(height, width) // patch_side

    energy_word, sign_word, top_word, left_word = draw_words(slot_state, PROPOSAL, slot_state["queries"], 0)
    patch_index = 0
    while energy_word >= cumulative_bounds[patch_index]:
        patch_index += 1
    window["pattern"], window["sign"] = patch_index, draw_sign(sign_word)

    window_side = tiling["tile_count"] * patch_side
    window["pattern_top"] = window["pattern_left"] = 0
    if window_side == 0:
        window_side = min(_CROP_SIDE, patch_side)
        row_word, column_word, _, _ = draw_words(slot_state, PROPOSAL, slot_state["queries"], 1)
        window["pattern_top"] = draw_index(row_word, patch_side - window_side + 1)
        window["pattern_left"] = draw_index(column_word, patch_side - window_side + 1)
    window["height"], window["width"] = min(window_side, height), min(window_side, width)
    window["top"] = draw_index(top_word, height - window["height"] + 1)
    window["left"] = draw_index(left_word, width - window["width"] + 1)
