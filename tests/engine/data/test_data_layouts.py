"""Tests of split selection in dataset directories, and of bit depth detection in 16-bit files."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from victims import LinearVictim

from fissure.engine import evaluate, inspect, verify
from fissure.engine.core.errors import UnreadableImageError
from fissure.engine.data import image_files
from fissure.engine.data.images import open_images
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.data.splits import open_evaluation_images


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train/a", "test/a", "valid/a"], ["test/a"]),
        (["Training/a", "Validation/a"], ["Validation/a"]),
        (["train/a", "val/a", "test"], ["val/a"]),
        (["set/seg_train/a", "set/seg_test/a", "set/seg_pred"], ["set/seg_test/a"]),
        (["train2017", "val2017"], ["val2017"]),
        (["a/train", "a/test", "b/train", "b/test"], ["a/test", "b/test"]),
        (["bullet_train", "test_tube"], ["bullet_train", "test_tube"]),
        (["strain", "train", "valley"], ["strain", "train", "valley"]),
        (["test/a", "val/a"], ["test/a", "val/a"]),
    ],
)
def test_training_split_is_excluded(tmp_path, directories, expected):
    for directory in directories:
        save_image(tmp_path / directory / "0.png", np.zeros((2, 2), np.uint8))
    assert open_evaluation_images(tmp_path).names == [f"{directory}/0.png" for directory in expected]


def test_run_on_dataset_with_splits_uses_test_split_and_verifies(tmp_path):
    victim = LinearVictim.create_random()
    for index, (image, label) in enumerate(zip(*victim.generate_images(30), strict=True)):
        save_image(
            tmp_path / "data" / ("test" if index < 10 else "train") / str(label) / f"{index}.png", image
        )
    model = victim.save(tmp_path / "m.onnx")
    run = evaluate(model, tmp_path / "data", preprocess="unit", budget=50, out=tmp_path / "run")
    assert (run.summary["images"], run.summary["clean_correct"]) == (10, 10)
    assert "10 of 30 images under test/" in run.summary["preflight"]["notes"][0]
    assert verify(run).passed


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_files_are_scaled_by_dataset_bit_depth(tmp_path, suffix, bit_depth):
    max_value = 2**bit_depth - 1
    pixels = np.linspace(0, 0.9 * max_value, 48).astype(np.uint16).reshape(6, 8)
    save_image(tmp_path / f"a{suffix}", pixels // 20)
    save_image(tmp_path / f"b{suffix}", pixels)
    images = open_images(tmp_path)
    assert np.allclose(images.load(0, ResizeConfig((1, 6, 8)))[0], pixels // 20 / max_value)
    assert np.allclose(images.load(1, ResizeConfig((1, 6, 8)))[0], pixels / max_value)


@pytest.mark.parametrize(("colour_type", "channel_count"), [(2, 3), (6, 4)])
def test_12_bit_colour_png_keeps_full_precision(tmp_path, colour_type, channel_count):
    pixels = np.random.default_rng(0).integers(0, 4096, (6, 8, channel_count)).astype(">u2")
    pixels[..., 3:] = 65535
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 8, 6, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    ]
    chunk_bytes = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk_bytes)
    assert np.allclose(
        open_images(tmp_path).load(0, ResizeConfig((3, 6, 8))), pixels.transpose(2, 0, 1)[:3] / 4095
    )


def test_bit_depth_is_reported_and_changes_digest(tmp_path):
    victim = LinearVictim.create_random((1, 6, 8))
    images, labels = victim.generate_images(10)
    for index, image in enumerate(images):
        save_image(tmp_path / f"{index}.png", image[..., 0] * np.uint16(16))
    assert "12-bit values" in inspect(victim, tmp_path, labels=labels).notes[0]
    digest = open_images(tmp_path).get_digest(0)
    save_image(tmp_path / "bright.png", np.full((6, 8), 65535, np.uint16))
    assert open_images(tmp_path).get_digest(0) != digest


def test_value_above_sampled_bit_depth_raises_error(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "BIT_DEPTH_SAMPLE_SIZE", 1)
    save_image(tmp_path / "a.png", np.full((6, 8), 4000, np.uint16))
    save_image(tmp_path / "b.png", np.full((6, 8), 5000, np.uint16))
    with pytest.raises(UnreadableImageError, match=r"b\.png.*5,000.*12-bit"):
        open_images(tmp_path).load(1, ResizeConfig((1, 6, 8)))
