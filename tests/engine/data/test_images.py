import os
import tracemalloc
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data import image_files, scan
from fissure.engine.data.images import open_images
from fissure.engine.data.resize_config import ResizeConfig

COLOUR_CONFIG, GREY_CONFIG = ResizeConfig((3, 6, 8)), ResizeConfig((1, 6, 8))


def generate_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def to_unit_chw(levels):
    """Convert HWC uint8 levels to CHW floats in [0, 1]."""
    return np.atleast_3d(levels).transpose(2, 0, 1).astype(np.float32) / np.float32(255)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(generate_noise(6, 8, 3))).save(path, **{"format": "PNG", **options})
    return path


def load_pixels(source, resize_config=COLOUR_CONFIG, index=0):
    pixels = open_images(source).load(index, resize_config)
    assert (pixels.dtype, pixels.shape, pixels.flags.c_contiguous) == (np.float32, resize_config.shape, True)
    return pixels


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP"])
@pytest.mark.parametrize("name", ["a.PNG", "a.jpg", "a", "a.dat"])
def test_lossless_formats_decode_exactly_with_any_extension(tmp_path, format, name):
    save_image(tmp_path / name, format=format, lossless=True)
    assert np.array_equal(load_pixels(tmp_path), to_unit_chw(generate_noise(6, 8, 3)))


def test_image_of_model_size_is_not_resized(tmp_path):
    resize_config = ResizeConfig((3, 6, 8), "crop", 0.5, "bicubic")
    assert np.array_equal(
        load_pixels(save_image(tmp_path / "a.png"), resize_config), to_unit_chw(generate_noise(6, 8, 3))
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("L", 77, "JPEG", (77, 77, 77)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("LA", (77, 9), "PNG", (77, 77, 77)),
        ("RGBA", (10, 20, 30, 0), "PNG", (10, 20, 30)),
        ("P", (10, 20, 30), "PNG", (10, 20, 30)),
        ("CMYK", (255, 0, 255, 0), "JPEG", (0, 255, 0)),
        ("I;16", 77 * 257, "PNG", (77, 77, 77)),
        ("I;16B", 77 * 257, "TIFF", (77, 77, 77)),
        ("I;16", 77 * 257, "PPM", (77, 77, 77)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
    ],
)
def test_every_pillow_mode_converts_to_rgb(tmp_path, mode, colour, format, expected):
    options = {"transparency": b"\x80"} if mode == "P" else {}
    path = save_image(tmp_path / "a.png", Image.new(mode, (16, 12), colour), format=format, **options)
    assert np.allclose(load_pixels(path), to_unit_chw(np.full((6, 8, 3), expected)), atol=1e-6)


def test_colour_converts_to_luminance_for_greyscale_model(tmp_path):
    red_images = np.full((1, 6, 8, 3), (255, 0, 0), np.uint8)
    for source in (
        save_image(tmp_path / "a.png", Image.fromarray(red_images[0])),
        red_images,
        red_images / 255,
    ):
        assert np.allclose(load_pixels(source, GREY_CONFIG), 0.299, atol=0.5 / 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_once(tmp_path, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated_image = Image.fromarray(np.rot90(generate_noise(6, 8, 3)))
    path = save_image(tmp_path / "a.png", rotated_image, format=format, exif=exif, lossless=True)
    assert np.array_equal(load_pixels(path), to_unit_chw(generate_noise(6, 8, 3)))
    assert open_images(path).get_native_shape() == (3, 6, 8)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize(("resize", "mode"), [("crop", "center"), ("stretch", "squash")])
def test_resizing_matches_timm(tmp_path, resize, mode, interpolation):
    timm_data = pytest.importorskip("timm.data")
    for source_size in [(37, 50), (61, 33), (45, 45), (9, 14)]:
        levels = generate_noise(*source_size, 3)
        path = save_image(tmp_path / "a.png", Image.fromarray(levels))
        for shape, crop_fraction in [
            ((3, 24, 24), 0.875),
            ((3, 23, 23), 0.95),
            ((3, 16, 28), 0.9),
            ((3, 8, 8), 1),
        ]:
            transform = timm_data.create_transform(
                shape, interpolation=interpolation, crop_pct=crop_fraction, crop_mode=mode, normalize=False
            )
            expected = transform(Image.fromarray(levels)).numpy() / np.float32(255)
            resize_config = ResizeConfig(shape, resize, crop_fraction, interpolation)
            assert np.array_equal(load_pixels(path, resize_config), expected)
            assert np.array_equal(load_pixels(levels[None], resize_config), expected)


def test_non_images_run_directories_and_hidden_files_are_skipped_with_note(tmp_path):
    for name in [
        "dog/x.png",
        "cat/x.png",
        "cat/deep/猫.png",
        "cat/._x.png",
        "__MACOSX/x.png",
        ".cache/x.png",
    ]:
        save_image(tmp_path / name)
    save_image(tmp_path / "out/adversarial/x.png")
    for name in ["out/run.sqlite", "Thumbs.db", "labels.csv"]:
        (tmp_path / name).write_text("BMW,1")
    images = open_images(tmp_path)
    assert images.names == ["cat/deep/猫.png", "cat/x.png", "dog/x.png"]
    assert "Thumbs.db" in images.notes[0] and "labels.csv" in images.notes[0]
    with pytest.raises(InputError, match="is a fissure run directory"):
        open_images(tmp_path / "out")


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_symlinks_are_followed_except_cycles(tmp_path):
    data_directory = save_image(tmp_path / "data/cat/a.png").parents[1]
    (data_directory / "dog").symlink_to(save_image(tmp_path / "elsewhere/b.png").parent)
    for link_name, link_target in [
        ("cat/up", data_directory),
        ("cat/out", tmp_path),
        ("self", "self"),
        ("gone.png", "nowhere"),
    ]:
        (data_directory / link_name).symlink_to(link_target)
    images = open_images(data_directory)
    assert images.names == ["cat/a.png", "dog/b.png", "gone.png"]
    with pytest.raises(UnreadableImageError, match=r"gone\.png"):
        images.get_digest(2)


def test_order_is_independent_of_unicode_normalisation(tmp_path):
    for unicode_form in ("NFC", "NFD"):
        for name in ("é.png", "f.png"):
            save_image(tmp_path / unicode_form / unicodedata.normalize(unicode_form, name))
        assert open_images(tmp_path / unicode_form).names[0] == "f.png"


@pytest.mark.skipif(os.name == "nt", reason="file names are not bytes there")
def test_names_are_unique_and_encodable(tmp_path):
    paths = [tmp_path / "a/x.png", tmp_path / "b/\udce9.png", tmp_path / "a/x.png"]
    assert open_images(paths).names == ["a/x.png", "b/\\xe9.png", "a/x.png#2"]


def test_corrupt_files_are_listed_and_fail_individually(tmp_path):
    valid_content = save_image(tmp_path / "z.png").read_bytes()
    error_cases = {
        "a.png": (valid_content[:90], "truncated"),
        "b.jpg": (b"", "empty"),
        "c.jpg": (b"<html>", "corrupt"),
        "d.HEIC": (b"\0\0\0\x18ftypheic", "formats"),
        "e": (b"\0\0\0\x18ftypheic", "formats"),
    }
    for name, (content, _) in error_cases.items():
        (tmp_path / name).write_bytes(content)
    images = open_images(tmp_path)
    for index, (name, (_, expected_message)) in enumerate(error_cases.items()):
        with pytest.raises(UnreadableImageError, match=f"{name}.*{expected_message}"):
            images.load(index, COLOUR_CONFIG)
    assert images.get_native_shape() == (3, 6, 8)
    assert len({images.get_digest(index) for index in (0, 2, 3, 5)}) == 4
    assert images.get_digest(3) == images.get_digest(4) and len(images.get_digest(3)) == 16


def test_exceeding_size_limits_raises_error(tmp_path, monkeypatch):
    with pytest.raises(UnreadableImageError, match="limit"):
        load_pixels(save_image(tmp_path / "a.png", Image.new("L", (5000, 1))), ResizeConfig((3, 224, 224)))
    with pytest.raises(InputError, match="limit"):
        open_images(np.broadcast_to(np.uint8(0), (3_000_000, 6, 8)))
    monkeypatch.setattr(image_files, "MAX_PIXELS", 47)
    with pytest.raises(UnreadableImageError, match="8x6 it exceeds the limit"):
        load_pixels(save_image(tmp_path / "b.png"))
    monkeypatch.setattr(scan, "MAX_IMAGES", 1)
    with pytest.raises(InputError, match="limit"):
        open_images(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("", "no images"), ("x.png", "No such"), ("x.npz", "No such")])
def test_empty_or_missing_source_raises_input_error(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        open_images(tmp_path / name)


def test_directory_scan_does_not_stat_each_file(tmp_path, monkeypatch):
    for index in range(1000):
        (tmp_path / f"{index}.png").touch()
        (tmp_path / f"{index}").write_bytes(b"\x89PNG")
    stat_calls, stat = [], Path.stat
    monkeypatch.setattr(
        Path, "stat", lambda path, **options: stat_calls.append(path) or stat(path, **options)
    )
    assert len(open_images(tmp_path)) == 2000
    assert len(stat_calls) < 100


def store_array(array, container, directory):
    if container == "memory":
        return array
    path = directory / ("x.npy" if container == "save" else "x.npz")
    getattr(np, container)(path, array)
    return path


CONTAINERS = ["memory", "save", "savez", "savez_compressed"]


@pytest.mark.parametrize("container", CONTAINERS)
def test_arrays_load_in_every_layout_and_dtype(tmp_path, container):
    colour_images, grey_images = generate_noise(5, 6, 8, 3), generate_noise(5, 6, 8)
    cases = [
        (colour_images, colour_images),
        (colour_images.transpose(0, 3, 1, 2), colour_images),
        (np.asfortranarray(colour_images), colour_images),
        (colour_images.astype(">i4"), colour_images),
        (colour_images / np.float32(255), colour_images),
        (np.concatenate([colour_images, colour_images[..., :1]], axis=3), colour_images),
        (grey_images, grey_images),
        (grey_images[:, None], grey_images),
        (grey_images.reshape(5, 48), grey_images),
        (grey_images > 127, (grey_images > 127) * 255),
    ]
    for array, expected in cases:
        source = store_array(array, container, tmp_path)
        assert np.array_equal(
            load_pixels(source, COLOUR_CONFIG if expected.ndim == 4 else GREY_CONFIG, 4),
            to_unit_chw(expected[4]),
        )
        assert open_images(source).names == ["0", "1", "2", "3", "4"]


def test_float_pixels_are_clipped_but_not_quantised():
    float_images = np.random.default_rng(0).random((1, 3, 6, 8), np.float32)
    float_images[0, 0, 0, :2] = -3e-8, 1.000001
    assert np.array_equal(load_pixels(float_images), float_images[0].clip(0, 1))
    assert np.allclose(load_pixels(np.full((1, 12, 20), 0.3001)), 0.3001)


def test_model_shape_resolves_ambiguous_layout():
    array = generate_noise(2, 3, 8, 3)
    assert np.array_equal(load_pixels(array, ResizeConfig((3, 3, 8))), to_unit_chw(array[0]))
    assert np.array_equal(load_pixels(array, ResizeConfig((3, 8, 3))), array[0] / np.float32(255))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (generate_noise(2, 6, 8, 3) / 60 - 2, "already normalised.*--mean"),
        (generate_noise(2, 6, 8, 3) * 1.0, "Divide them by 255"),
        (generate_noise(2, 6, 8, 3) * np.uint16(257), "0..255"),
        (generate_noise(2, 3, 8, 3), "which axis"),
        (generate_noise(2, 144), "interleaved"),
        (generate_noise(2, 50), "height and width"),
        (generate_noise(6, 8, 3), "one image"),
        (generate_noise(3, 6, 8), "one image"),
        (generate_noise(0, 6, 8, 3), "shape"),
        (generate_noise(7), "shape"),
    ],
)
def test_ambiguous_or_out_of_range_array_raises_input_error(array, cause):
    with pytest.raises(InputError, match=cause) as error_info:
        load_pixels(array)
    assert not isinstance(error_info.value, UnreadableImageError)


def test_invalid_row_does_not_affect_other_rows():
    array = np.full((200, 3, 6, 8), 0.5)
    array[0, 0, 0, 0], array[1, 0, 0, 0] = np.nan, -2
    for index, expected_message in enumerate(["NaN", "normalised"]):
        with pytest.raises(UnreadableImageError, match=f"image {index}.*{expected_message}"):
            load_pixels(array, index=index)
    assert (load_pixels(array, index=2) == 0.5).all()


def test_pixels_divided_by_255_twice_add_note():
    assert "nearly black" in open_images(generate_noise(2, 6, 8) / 255 / 255).notes[0]
    assert open_images(generate_noise(2, 6, 8) / 255).notes == []


def test_invalid_array_files_raise_input_error(tmp_path):
    np.savez(tmp_path / "two.npz", x=generate_noise(2, 6, 8), images=generate_noise(2, 6, 8))
    np.savez(tmp_path / "odd.npz", foo=generate_noise(2, 6, 8), bar=generate_noise(2, 6, 8))
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    for container, name in [("save", "cut.npy"), ("savez", "cut.npz")]:
        (tmp_path / name).write_bytes(
            store_array(generate_noise(2, 6, 8), container, tmp_path).read_bytes()[:-9]
        )
    error_cases = {"two.npz": "images", "odd.npz": "foo", "pickle.npy": "unpickled", "cut.npy": "truncated"}
    for name, expected_message in (error_cases | {"cut.npz": "corrupt"}).items():
        with pytest.raises(InputError, match=f"{name}: .*{expected_message}"):
            open_images(tmp_path / name)


@pytest.mark.parametrize("container", CONTAINERS[1:])
def test_concurrent_random_access_to_large_file_uses_bounded_memory(tmp_path, container):
    levels = np.arange(400) % 251
    path = store_array(
        np.broadcast_to(levels.astype(np.uint8)[:, None, None], (400, 256, 256)), container, tmp_path
    )
    access_order = np.random.default_rng(0).permutation(400)
    tracemalloc.start()
    images = open_images(path)
    with ThreadPoolExecutor(3) as executor:
        corner_values = list(
            executor.map(
                lambda index: images.load(index, ResizeConfig((1, 256, 256)))[0, -1, -1], access_order
            )
        )
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(np.rint(np.array(corner_values) * 255), levels[access_order])
    assert peak_bytes < 400 * 256 * 256 / 3
    assert images.get_digest(0) == images.get_digest(251) != images.get_digest(1)
