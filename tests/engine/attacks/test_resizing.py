import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fissure.engine.attacks.resizing import Bilinear, sum_pool, upsample_nearest

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))
SPANS = st.tuples(st.floats(-1, 1), st.floats(-2, 2))


def create_noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@given(SIZES, SIZES)
def test_bilinear_matches_pillow(size, source_size):
    plane = create_noise(*source_size)
    expected = Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(Bilinear(size, source_size)(plane[None])[0], expected, atol=1e-5)


@given(SIZES, SIZES, st.tuples(SPANS, SPANS))
def test_apply_transpose_is_adjoint_of_resize(size, source_size, crop):
    resize, images, gradients = (
        Bilinear(size, source_size, crop),
        create_noise(2, 3, *source_size),
        create_noise(2, 3, *size),
    )
    forward_product, transpose_product = (
        np.vdot(resize(images), gradients),
        np.vdot(images, resize.apply_transpose(gradients)),
    )
    np.testing.assert_allclose(forward_product, transpose_product, rtol=1e-4)


def test_crop_supports_mirroring_and_zero_padding():
    image = create_noise(1, 4, 6)
    cropped_image = Bilinear((8, 6), (4, 6), ((-1, 2), (1, -1)))(image)
    np.testing.assert_allclose(cropped_image, np.concatenate([0 * image, image[..., ::-1]], 1), atol=1e-6)


@given(SIZES, SIZES)
def test_sum_pool_is_adjoint_of_upsample_nearest(grid_size, extra_size):
    grid, image = create_noise(3, *grid_size), create_noise(3, *np.add(grid_size, extra_size) - 1)
    forward_product, transpose_product = (
        np.vdot(upsample_nearest(grid, image.shape), image),
        np.vdot(grid, sum_pool(image, grid.shape)),
    )
    np.testing.assert_allclose(forward_product, transpose_product, rtol=1e-4)
