"""The two update rules of the L2 search, and the selection of its next edit.

The greedy rule accepts a proposal that reduces the loss. The averaging rule has no incumbent, and so
tolerates noisy, rounded and label-only outputs: it moves towards each proposal in proportion to how far its
loss is below the moving average.
"""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.bandit import sample_arm, update_arm
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.l2_edits import AMPLIFY, PASTE, EditBuffers, draw_edit, draw_replacement
from fissure.engine.kernels.philox import PROPOSAL, draw_uniform, draw_words
from fissure.engine.kernels.registry import (
    Record,
    create_record_dtype,
    device_function,
    slot_kernel,
)

SEARCH_STATE = create_record_dtype(
    kind=np.int32,  # edit kind of the last query, or _NO_KIND
    is_opposite=np.int32,  # 1 if the last query reversed a rejected edit
    last_texture=np.int32,  # pattern of the last accepted REPLACE or PASTE
    best_loss=np.float32,
    sample_count=np.int32,  # observations of the averaging rule; with labels, from the first adversarial one
    mean_loss=np.float32,
    mean_deviation=np.float32,
)
KIND_STATE = create_record_dtype(step=np.float32, mean_loss_increase=np.float32)

_NO_KIND = -1
_ONE = np.float32(1)
_GROWTH_FACTOR, _SHRINK_FACTOR = np.float32(1.25), np.float32(0.8)
_PASTE_GROWTH_FACTOR, _PASTE_SHRINK_FACTOR = np.float32(1.08), np.float32(0.975)
_MIN_STEP_FRACTION, _MAX_STEP_FRACTION = np.float32(0.25), np.float32(3)  # relative to the initial step size
_OPPOSITE_THRESHOLD = np.float32(1.5)  # in units of mean_loss_increase, which is due to the curvature
_AVERAGED_SAMPLE_COUNT = 24
_MAX_DEVIATION = np.float32(4)  # in units of mean_deviation
_INITIAL_RADIUS_FACTOR = np.float32(1.25)  # applies until the first adversarial sample
_MIN_RADIUS_STEP = np.float32(0.003)


class SearchConfig(NamedTuple):
    kinds: Array
    prior_weights: Array
    """Sampling weight of each kind before any update."""
    initial_patterns: Array
    """Indices of the patterns that the first queries tile over the whole image."""
    is_greedy: bool
    label_only: bool
    sigma: np.float32
    """The averaging rule's step size for each sample, as a fraction of the radius."""
    rate: np.float32
    """The averaging rule's n-th sample moves the centre by about `rate / sqrt(n)` of the radius."""
    max_radius: np.float32


class SearchBuffers(NamedTuple):
    states: Array
    kind_states: Array
    arms: Array
    radii: Array
    probe_radii: Array
    """With label-only feedback, the radius at which half of the samples are adversarial."""


@slot_kernel
def choose_edit(
    slot: int,
    buffers: SlotBuffers,
    search_buffers: SearchBuffers,
    edit_buffers: EditBuffers,
    config: SearchConfig,
) -> None:
    slot_state, state, edit = buffers.slot_states[slot], search_buffers.states[slot], edit_buffers.edits[slot]
    if slot_state["state"] != RUNNING:
        return
    query_index, loss = slot_state["queries"], slot_state["loss"]
    if query_index <= 1:  # query 0 may come from a preceding attack
        _reset_search(slot, search_buffers, config)
        edit["weight"], edit["rescales"], state["best_loss"] = _ONE, 0, loss
    elif config.is_greedy or state["kind"] == _NO_KIND:
        if _apply_greedy_rule(slot, search_buffers, edit, config, loss):
            edit["sign"] = -edit["sign"]
            return
    else:
        _apply_averaging_rule(slot, search_buffers, edit, config, loss)

    radius = max(search_buffers.probe_radii[slot], search_buffers.radii[slot])
    buffers.is_probe[slot] = radius > search_buffers.radii[slot]
    if query_index < len(config.initial_patterns):
        draw_replacement(slot, buffers, edit_buffers, config.initial_patterns[query_index], radius)
        return
    uniform_sample = draw_uniform(draw_words(slot_state, PROPOSAL, query_index, 0)[0])
    state["kind"] = kind = sample_arm(search_buffers.arms[slot], config.prior_weights, uniform_sample)
    step = search_buffers.kind_states[slot, kind]["step"] if config.is_greedy else config.sigma
    draw_edit(slot, buffers, edit_buffers, config.kinds[kind], state["last_texture"], step, radius)


@device_function
def _reset_search(slot: int, search_buffers: SearchBuffers, config: SearchConfig) -> None:
    state = search_buffers.states[slot]
    state["kind"], search_buffers.probe_radii[slot] = _NO_KIND, np.float32(0)
    state["is_opposite"] = state["last_texture"] = state["sample_count"] = 0
    for kind in range(len(config.kinds)):
        kind_state, arm = search_buffers.kind_states[slot, kind], search_buffers.arms[slot, kind]
        kind_state["step"] = config.kinds[kind]["step"]
        kind_state["mean_loss_increase"] = arm["gain"] = arm["pull_count"] = np.float32(0)


@device_function
def _apply_greedy_rule(
    slot: int, search_buffers: SearchBuffers, edit: Record, config: SearchConfig, loss: np.float32
) -> bool:
    """Return True if the next query negates `edit`, because its loss increase exceeded the threshold."""
    state = search_buffers.states[slot]
    loss_increase, is_accepted = loss - state["best_loss"], loss < state["best_loss"]
    edit["weight"], edit["rescales"] = np.float32(is_accepted), is_accepted
    if is_accepted:
        state["best_loss"] = loss
        if edit["operation"] <= PASTE:
            state["last_texture"] = edit["pattern"]
    if state["kind"] == _NO_KIND:
        return False
    update_arm(search_buffers.arms[slot], state["kind"], max(-loss_increase, np.float32(0)))
    kind_state, initial_step = (
        search_buffers.kind_states[slot, state["kind"]],
        config.kinds[state["kind"]]["step"],
    )
    if edit["operation"] >= AMPLIFY and not state["is_opposite"]:
        threshold = max(kind_state["mean_loss_increase"] * _OPPOSITE_THRESHOLD, np.float32(0))
        kind_state["mean_loss_increase"] += (loss_increase - kind_state["mean_loss_increase"]) / np.float32(8)
        if loss_increase > threshold:
            state["is_opposite"] = 1
            return True
    state["is_opposite"] = 0
    step_factor = _GROWTH_FACTOR if is_accepted else _SHRINK_FACTOR
    if edit["operation"] == PASTE:
        step_factor = _PASTE_GROWTH_FACTOR if is_accepted else _PASTE_SHRINK_FACTOR
    step = max(kind_state["step"] * step_factor, initial_step * _MIN_STEP_FRACTION)
    kind_state["step"] = min(step, initial_step * _MAX_STEP_FRACTION)
    return False


@device_function
def _apply_averaging_rule(
    slot: int, search_buffers: SearchBuffers, edit: Record, config: SearchConfig, loss: np.float32
) -> None:
    state = search_buffers.states[slot]
    edit["weight"], edit["rescales"] = np.float32(0), 1
    if config.label_only and not _track_boundary(slot, search_buffers, edit, config, loss == 0):
        return
    state["sample_count"] += 1
    if state["sample_count"] == 1:
        state["mean_loss"] = np.float32(0.5) if config.label_only else loss
        state["mean_deviation"] = np.float32(0)
    deviation = state["mean_loss"] - loss
    window_length = np.float32(min(state["sample_count"] + 1, _AVERAGED_SAMPLE_COUNT))
    state["mean_loss"] -= deviation / window_length
    state["mean_deviation"] += (abs(deviation) - state["mean_deviation"]) / window_length
    if 0 < state["mean_deviation"] < math.inf:
        step = config.rate / np.float32(math.sqrt(np.float32(state["sample_count"] + 16)))
        score = min(max(deviation / state["mean_deviation"], -_MAX_DEVIATION), _MAX_DEVIATION)
        edit["weight"] = min(max(score * step / config.sigma, -_ONE), _ONE)


@device_function
def _track_boundary(
    slot: int, search_buffers: SearchBuffers, edit: Record, config: SearchConfig, is_adversarial: bool
) -> bool:
    """Update the probe radius. Return whether any sample has been adversarial."""
    sample_count = search_buffers.states[slot]["sample_count"]
    radius = max(search_buffers.probe_radii[slot], search_buffers.radii[slot])
    has_boundary = is_adversarial or sample_count > 0
    radius_factor = _ONE + max(np.float32(2) / np.float32(sample_count + 8), _MIN_RADIUS_STEP)
    if not has_boundary:
        radius_factor = _INITIAL_RADIUS_FACTOR
        edit["weight"] = np.float32(radius >= config.max_radius)  # a random walk, until the label changes
    search_buffers.probe_radii[slot] = min(
        radius / radius_factor if is_adversarial else radius * radius_factor, config.max_radius
    )
    return has_boundary
