"""Tests of L2Projection, which rescales a proposal onto the L2 ball of radius eps."""

import numpy as np
import pytest

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.l2_projection import L2Projection
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.device.cpu import Device
from fissure.engine.kernels.buffers import RUNNING

SHAPE = (3, 16, 16)
RNG = np.random.default_rng(0)
CLEAN_IMAGE = RNG.choice(np.float32([0, 1, 100, 255]) / 255, SHAPE)
DIRECTIONS = np.float32([RNG.normal(size=SHAPE), RNG.choice([-1, 1], SHAPE)]) / np.sqrt(CLEAN_IMAGE.size)


def project_directions(directions, eps, eight_bit=True, fills_ball=True):
    slots = SlotPool(Device(), len(directions), AttackContext(SHAPE, eps, eight_bit, 1, norm="l2"))
    projection = L2Projection(slots, fills_ball)
    slots.buffers.slot_states["state"], slots.buffers.clean[:] = RUNNING, CLEAN_IMAGE
    projection.view.buffers.candidate[:] = CLEAN_IMAGE + directions
    projection.step(len(directions))
    candidates = slots.buffers.candidate
    assert candidates.min() >= 0 and candidates.max() <= 1
    return candidates, np.linalg.norm(
        (candidates.astype(float) - CLEAN_IMAGE).reshape(len(directions), -1), axis=1
    )


@pytest.mark.parametrize("eight_bit", [True, False])
@pytest.mark.parametrize("length", [0.1, 1, 30])
@pytest.mark.parametrize("eps", [0.02, 0.05, 0.3, 2, 10])
def test_clipped_and_rounded_perturbation_has_norm_eps(eps, length, eight_bit):
    candidates, norms = project_directions(DIRECTIONS * eps * length, eps, eight_bit)
    assert np.all((norms <= eps) & (norms > 0.999 * eps - eight_bit * 0.001))
    assert np.all((candidates - CLEAN_IMAGE) * DIRECTIONS >= 0)
    assert np.array_equal(candidates, np.rint(candidates * 255) / np.float32(255)) == eight_bit


def test_unreachable_radius_gives_a_vertex_or_the_clean_image():
    candidates, _ = project_directions(np.stack([DIRECTIONS[1], 0 * CLEAN_IMAGE]), 100)
    np.testing.assert_array_equal(candidates, [DIRECTIONS[1] > 0, CLEAN_IMAGE])


def test_projection_preserves_perturbation_with_norm_below_eps():
    candidates, _ = project_directions(DIRECTIONS, 2, eight_bit=False, fills_ball=False)
    np.testing.assert_allclose(candidates, (CLEAN_IMAGE + DIRECTIONS).clip(0, 1), atol=1e-5)
    np.testing.assert_allclose(project_directions(9 * DIRECTIONS, 2, fills_ball=False)[1], 2, rtol=1e-3)
