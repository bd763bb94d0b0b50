"""Tests that compare each kernel with a numpy reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit, log_softmax, logsumexp, softmax

from fissure.engine.attacks import energy, square
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.patterns import create_flip_tiles, upload_patterns
from fissure.engine.device.cpu import Device
from fissure.engine.kernels import philox, slot_update, sweep, windows
from fissure.engine.kernels.buffers import (
    BUDGET_EXHAUSTED,
    EMPTY,
    INVALID_OUTPUT,
    PENDING_VERIFICATION,
    RUNNING,
    SLOT_STATE,
    SlotBuffers,
)
from fissure.engine.kernels.enlargement import upsample_bilinear
from fissure.engine.kernels.rows import copy_rows

SEEDS = st.integers(0, 2**32)


def launch_kernel(kernel, slot_count, *arguments):
    Device().bind(kernel, *arguments)(slot_count)


def create_buffers(slot_count, shape, seed=0, eight_bit=True, queries=5):
    rng = np.random.default_rng(seed)
    slot_states = np.zeros(slot_count, SLOT_STATE)
    slot_states["key"], slot_states["state"], slot_states["queries"] = (
        rng.integers(0, 2**63, slot_count),
        RUNNING,
        queries,
    )
    clean_images = (rng.choice([0, 1, 100, 254, 255], (slot_count, *shape)) / np.float32(255)).astype(
        np.float32
    )
    eps = np.float32(4 / 255 if eight_bit else 0.05)
    return SlotBuffers(
        slot_states, clean_images, clean_images.copy(), np.zeros(slot_count, np.int32), eps, eight_bit
    )


def create_patterns(tiles):
    return upload_patterns(Device(), list(tiles))


def project_reference(buffers, perturbation):
    perturbed_images = (
        (buffers.clean + np.clip(perturbation, -buffers.eps, buffers.eps)).clip(0, 1).astype(np.float32)
    )
    return np.rint(perturbed_images * 255) / np.float32(255) if buffers.eight_bit else perturbed_images


def create_random_windows(rng, slot_count, height, width):
    window_states = np.zeros(slot_count, windows.WINDOW)
    window_states["top"], window_states["left"] = (
        rng.integers(0, height, slot_count),
        rng.integers(0, width, slot_count),
    )
    window_states["height"] = rng.integers(0, height - window_states["top"] + 1)
    window_states["width"] = rng.integers(0, width - window_states["left"] + 1)
    masks = np.zeros((slot_count, 1, height, width), bool)
    for mask, window in zip(masks, window_states, strict=True):
        mask[
            :,
            window["top"] : window["top"] + window["height"],
            window["left"] : window["left"] + window["width"],
        ] = True
    return window_states, masks


@pytest.mark.parametrize(
    ("word", "expected"),
    [(0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"), (0xFFFFFFFF, "408f276d 41c83b0e a20bc7c6 6d5451fd")],
)
def test_philox_matches_published_test_vectors(word, expected):
    random_words = philox.compute_philox((np.uint64(word),) * 4, np.uint64(word << 32 | word))
    assert " ".join(f"{int(word):08x}" for word in random_words) == expected


@given(SEEDS, st.booleans())
def test_paste_window_modifies_only_the_window(seed, eight_bit):
    rng, buffers = np.random.default_rng(seed), create_buffers(4, (3, 9, 13), seed, eight_bit)
    buffers.slot_states["state"][3] = PENDING_VERIFICATION
    patterns = [rng.integers(-1, 2, (3, *rng.integers(5, 8, 2))) for _ in range(6)]
    window_states, masks = create_random_windows(rng, 4, 9, 13)
    window_states["pattern"], window_states["sign"] = rng.integers(0, 6, 4), rng.choice([-1, 1], 4)
    window_states["pattern_top"], window_states["pattern_left"] = rng.integers(0, 5, (2, 4))
    tiled_signs = [
        np.roll(
            np.tile(patterns[window["pattern"]], (1, 4, 4)),
            (window["top"] - window["pattern_top"], window["left"] - window["pattern_left"]),
            (1, 2),
        )[:, :9, :13]
        * window["sign"]
        for window in window_states
    ]
    masks[3] = False
    buffers.candidate[:] = initial_candidate = project_reference(buffers, 1.0)
    launch_kernel(windows.paste_window, 4, buffers, window_states, create_patterns(patterns))
    np.testing.assert_array_equal(
        buffers.candidate,
        np.where(
            masks & (np.array(tiled_signs) != 0),
            project_reference(buffers, np.array(tiled_signs)),
            initial_candidate,
        ),
    )


@given(SEEDS)
def test_commit_or_revert_window_copies_in_direction_of_acceptance(seed):
    rng, buffers = np.random.default_rng(seed), create_buffers(4, (3, 9, 13), seed)
    best_images = rng.random(buffers.clean.shape, np.float32)
    window_states, masks = create_random_windows(rng, 4, 9, 13)
    window_states["rejection_count"] = [0, 1, 0, 7]
    is_accepted = (window_states["rejection_count"] == 0)[:, None, None, None]
    expected = (
        np.where(masks & ~is_accepted, best_images, buffers.candidate),
        np.where(masks & is_accepted, buffers.candidate, best_images),
    )
    launch_kernel(windows.commit_or_revert_window, 4, buffers, best_images, window_states)
    np.testing.assert_array_equal((buffers.candidate, best_images), expected)


def test_new_image_is_initialised_with_vertical_stripes():
    buffers = create_buffers(2, (3, 6, 40), queries=0)
    best_images = np.zeros_like(buffers.clean)
    launch_kernel(windows.commit_or_revert_window, 2, buffers, best_images, np.zeros(2, windows.WINDOW))
    random_words = [
        [
            [philox.draw_words(slot_state, philox.STRIPES, channel, column)[0] for column in range(40)]
            for channel in range(3)
        ]
        for slot_state in buffers.slot_states
    ]
    signs = np.where(np.array(random_words) >= 2**31, 1, -1)[:, :, None]
    np.testing.assert_array_equal(buffers.candidate, project_reference(buffers, signs))
    np.testing.assert_array_equal(best_images, buffers.candidate)


def test_accept_window_accepts_first_loss_and_then_only_lower_losses():
    buffers, window_states = create_buffers(5, (1, 2, 3)), np.zeros(5, windows.WINDOW)
    slot_states = buffers.slot_states
    slot_states["state"], slot_states["queries"], slot_states["loss"] = (
        [RUNNING] * 4 + [BUDGET_EXHAUSTED],
        [1, 2, 2, 2, 2],
        [9, 1, 2, 3, 1],
    )
    window_states["best_loss"], window_states["rejection_count"] = 2, 4
    launch_kernel(windows.accept_window, 5, buffers, window_states)
    assert window_states[["height", "width"]][:2].tolist() == [(2, 3), (0, 0)]
    assert window_states["best_loss"].tolist() == [9, 1, 2, 2, 2]
    assert window_states["rejection_count"].tolist() == [0, 0, 5, 5, 4]


@given(SEEDS, st.sampled_from(sorted(set(slot_update.OUTPUT_KINDS) - {"label"})), st.booleans())
def test_update_slot_state_computes_same_loss_for_every_output_kind(seed, kind, targeted):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (8, 2 if kind in ("logit", "sigmoid") else 5))
    logit_difference = logits[:, 1:] - logits[:, :1]
    scores = {
        "logits": logits,
        "log-probabilities": log_softmax(logits, 1),
        "probabilities": softmax(logits, 1),
        "logit": logit_difference,
        "sigmoid": expit(logit_difference),
    }[kind]
    buffers = create_buffers(8, (1, 1, 1))
    slot_states = buffers.slot_states
    slot_states["budget"] = 10
    slot_states["state"], slot_states["reference_class"], slot_states["queries"] = (
        RUNNING,
        rng.integers(0, logits.shape[1], 8),
        [3, 9] * 4,
    )
    output_spec = slot_update.OutputSpec(
        slot_update.OUTPUT_KINDS[kind], np.float32(0.5 * (kind == "sigmoid")), targeted
    )
    launch_kernel(slot_update.update_slot_state, 8, buffers, scores.astype(np.float32), output_spec)

    is_reference = np.eye(logits.shape[1], dtype=bool)[slot_states["reference_class"]]
    other_logits = np.where(is_reference, -np.inf, logits)
    loss = (
        logsumexp(other_logits, axis=1) - logits[is_reference]
        if targeted
        else logits[is_reference] - other_logits.max(axis=1)
    )
    np.testing.assert_allclose(slot_states["loss"], loss, atol=2e-3)
    np.testing.assert_array_equal(slot_states["runner_up"], other_logits.argmax(axis=1))
    is_adversarial = (logits.argmax(axis=1) == slot_states["reference_class"]) == targeted
    np.testing.assert_array_equal(
        slot_states["state"], np.where(is_adversarial, PENDING_VERIFICATION, [RUNNING, BUDGET_EXHAUSTED] * 4)
    )
    assert slot_states["queries"].tolist() == [4, 10] * 4


def test_update_slot_state_skips_finished_slots_and_flags_non_finite_scores():
    buffers = create_buffers(6, (1, 1, 1), queries=0)
    slot_states = buffers.slot_states
    slot_states["budget"] = 10
    slot_states["state"] = [EMPTY, PENDING_VERIFICATION, RUNNING, RUNNING, RUNNING, RUNNING]
    scores = np.array(
        [[0, 1], [0, 1], [1, np.nan], [np.inf, 0], [0, -np.inf], [-np.inf, -np.inf]], np.float32
    )
    launch_kernel(
        slot_update.update_slot_state,
        6,
        buffers,
        scores,
        slot_update.OutputSpec(slot_update.LOGITS, np.float32(0), False),
    )
    assert slot_states["state"].tolist() == [
        EMPTY,
        PENDING_VERIFICATION,
        INVALID_OUTPUT,
        INVALID_OUTPUT,
        RUNNING,
        INVALID_OUTPUT,
    ]
    assert slot_states["queries"].tolist() == [0, 0, 1, 1, 1, 1]
    assert np.isfinite(slot_states["loss"]).all()


def test_probe_is_not_a_success_and_label_only_loss_is_binary():
    buffers = create_buffers(3, (1, 1, 1))
    buffers.slot_states["budget"], buffers.is_probe[:] = 10, [0, 1, 0]
    scores = np.array([[0, 3], [0, 3], [7, 0]], np.float32)
    launch_kernel(
        slot_update.update_slot_state,
        3,
        buffers,
        scores,
        slot_update.OutputSpec(slot_update.LOGITS, np.float32(0), False, label_only=True),
    )
    assert buffers.slot_states[["state", "loss", "runner_up"]].tolist() == [
        (PENDING_VERIFICATION, 0, -1),
        (RUNNING, 0, -1),
        (RUNNING, 1, -1),
    ]


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 21)])
def test_sweep_flips_each_pixel_once_per_pass(shape):
    buffers, sweep_state, window = (
        create_buffers(1, shape),
        np.zeros(1, sweep.SWEEP)[0],
        np.zeros(1, windows.WINDOW)[0],
    )
    buffers.clean[:], flip_tiles = 0.5, create_flip_tiles(shape[0])
    signs = np.array([1, -1, 1])[: shape[0], None, None]
    buffers.candidate[:] = project_reference(buffers, signs)
    sweep.initialize_sweep(buffers, sweep_state)
    for pass_index in range(4):
        sign_sum = np.zeros(shape, int)
        while sweep_state["pass_count"] == pass_index:
            sweep.select_next_flip(0, buffers, sweep_state, window, 0)
            top, left, height, width = window[["top", "left", "height", "width"]]
            sign_sum[:, top : top + height, left : left + width] += flip_tiles[window["pattern"]]
        np.testing.assert_array_equal(sign_sum, np.broadcast_to(-signs, shape))
        assert max(height, width) <= [4, 2, 2, 1][pass_index] or shape[0] == 1


def test_copy_rows_copies_only_listed_pairs():
    source, destination = np.arange(12, dtype=np.int32).reshape(3, 4), np.zeros((3, 4), np.int32)
    launch_kernel(copy_rows, 2, destination, source, np.array([[0, 2], [2, 1]], np.int32))
    np.testing.assert_array_equal(destination, [source[2], [0] * 4, source[1]])


@pytest.mark.parametrize(("side", "area_fraction"), [(28, 0.8), (224, 0.05)])
def test_square_default_p_init_depends_on_image_size(side, area_fraction):
    assert square.Square(AttackContext((1, side, side), 0.1, True, 100)).p_init == area_fraction


@pytest.mark.parametrize("budget", [300, 10_000])
def test_squares_follow_published_schedule_and_always_modify_image(budget):
    buffers, window_states = create_buffers(budget - 1, (1, 20, 30)), np.zeros(budget - 1, windows.WINDOW)
    buffers.clean[:] = 0.5
    buffers.candidate[:] = project_reference(buffers, 1.0)
    buffers.slot_states["queries"] = np.arange(1, budget)
    schedule = square.Square(AttackContext((1, 20, 30), 0.1, True, budget), p_init=0.8)._create_schedule()
    launch_kernel(
        square.propose_square,
        budget - 1,
        buffers,
        window_states,
        create_patterns(np.array([-1, 1]).reshape(2, 1, 1, 1)),
        schedule,
    )

    progress = 10_000 * np.arange(budget - 1) // budget
    halving_counts = (progress[:, None] > [10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]).sum(axis=1)
    np.testing.assert_array_equal(
        window_states["height"], np.sqrt(0.8 / 2**halving_counts * 600).round().clip(1, 19)
    )
    assert (window_states["pattern"] == 0).all()
    assert (
        (window_states["top"] + window_states["height"]).max(),
        (window_states["left"] + window_states["width"]).max(),
    ) == (20, 30)


def test_patches_are_sampled_by_energy_and_cropped_at_zero_tile_count():
    slot_count = 4000
    buffers, window_states, tilings = (
        create_buffers(slot_count, (1, 12, 22)),
        np.zeros(slot_count, windows.WINDOW),
        np.zeros(slot_count, energy._TILING),
    )
    buffers.slot_states["queries"][0], tilings["tile_count"][1] = 0, 2
    cdf_bounds = (np.array([0.6, 0.9, 0.9, 1]) * 2**32).astype(np.uint64)
    launch_kernel(
        energy.propose_tiles,
        slot_count,
        buffers,
        window_states,
        tilings,
        create_patterns(np.ones((4, 1, 5, 5))),
        cdf_bounds,
    )

    np.testing.assert_allclose(
        np.bincount(window_states["pattern"]) / slot_count, [0.6, 0.3, 0, 0.1], atol=0.025
    )
    assert abs(window_states["sign"].mean()) < 0.05 and set(window_states["sign"]) == {-1, 1}
    assert window_states[["height", "width"]][:3].tolist() == [(12, 20), (10, 10), (3, 3)]
    assert set(window_states["pattern_top"][2:]) == set(window_states["pattern_left"][2:]) == {0, 1, 2}
    assert (set(window_states["top"][2:]), set(window_states["left"][2:])) == (set(range(10)), set(range(20)))


@pytest.mark.parametrize(
    ("kernel", "slot_count", "rejection_count", "tile_count"),
    [
        (energy.halve_tiles_per_image, 3, [0, 1, 1], [11, 5, 11]),
        (energy.halve_tiles_per_batch, 1, [0, 1, 1], [11, 11, 11]),
        (energy.halve_tiles_per_batch, 1, [1, 1, 0], [5, 5, 11]),
    ],
)
def test_stalled_search_halves_tile_count_rounding_down(kernel, slot_count, rejection_count, tile_count):
    slot_states, window_states, tilings = (
        np.zeros(3, SLOT_STATE),
        np.zeros(3, windows.WINDOW),
        np.zeros(3, energy._TILING),
    )
    slot_states["state"], window_states["rejection_count"], tilings["tile_count"] = (
        [RUNNING, RUNNING, PENDING_VERIFICATION],
        rejection_count,
        11,
    )
    for _ in range(2):
        launch_kernel(kernel, slot_count, slot_states, window_states, tilings, 3)
    assert tilings["tile_count"].tolist() == [11] * 3
    launch_kernel(kernel, slot_count, slot_states, window_states, tilings, 3)
    assert tilings["tile_count"].tolist() == tile_count


@pytest.mark.parametrize(("grid", "size"), [((4, 5), (8, 10)), ((3, 7), (10, 9)), ((1, 1), (2, 3))])
def test_upsample_bilinear_matches_pillow(grid, size):
    grids = np.random.default_rng(0).normal(size=(2, 3, *grid)).astype(np.float32)
    outputs = np.zeros((2, 3 * size[0] * size[1]), np.float32)
    launch_kernel(upsample_bilinear, 2, create_buffers(2, (3, *size)), grids.reshape(2, -1), *grid, outputs)
    planes = grids.reshape(-1, *grid)
    expected = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes]
    np.testing.assert_allclose(outputs.reshape(-1, *size), expected, atol=1e-5)
