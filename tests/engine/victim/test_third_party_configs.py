"""Third-party metadata and configs, compared with each library's preprocessing if it is installed."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from victims import LinearVictim, build_sequential_model

from fissure.engine import InputError, evaluate, inspect
from fissure.engine.data.pixels import convert_pil_image
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.model_setup import METADATA_KEY, Setup
from fissure.engine.victim.model_config import load_configured_setup

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300))
ULTRALYTICS_METADATA = {
    "author": "Ultralytics",
    "task": "classify",
    "stride": "1",
    "imgsz": "[6, 8]",
    "names": "{0: 'red', 1: \"dog's green\", 2: 'blue'}",
}


def save_colour_model(path, metadata):
    """Save a model with a dynamic input size that predicts the brightest channel."""
    model = build_sequential_model(
        [("GlobalAveragePool", [], {}), ("Flatten", [], {})], np.float32, ["N", 3, "H", "W"], ["N", 3]
    )
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def generate_primary_colour_images():
    return np.broadcast_to(np.eye(3, dtype=np.uint8)[:, None, None] * 200, (3, 12, 12, 3))


def apply_configured_preprocessing(directory):
    setup, _ = load_configured_setup(directory / "model.onnx", {})
    resize_config = ResizeConfig(
        (3, *setup.size), setup.resize, setup.crop_fraction or 1, setup.interpolation
    )
    return setup.preprocessing.apply(convert_pil_image(IMAGE, resize_config)[None])[0]


def test_ultralytics_metadata_sets_size_names_and_preprocessing(tmp_path):
    model = save_colour_model(tmp_path / "m.onnx", ULTRALYTICS_METADATA)
    summary = evaluate(
        model, generate_primary_colour_images(), labels=["red", "dog's green", "blue"], eps=0
    ).summary
    assert summary["clean_correct"] == 3 and list(summary["settings"]["geometry"]["shape"]) == [3, 6, 8]
    assert summary["settings"]["preprocessing"]["name"] == "unit"


def test_yolov5_metadata_sets_only_class_names(tmp_path):
    assert load_configured_setup(tmp_path / "m.onnx", {"stride": "32", "names": "['a', 'b']"})[0] == Setup(
        class_names=("a", "b")
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [2, 1, 0]),
        ({"preprocess": "byte"}, [2, 1, 0]),
        ({"preprocess": "byte", "channels": "rgb"}, [0, 1, 2]),
    ],
)
def test_metadata_channel_order_applies_unless_overridden(tmp_path, flags, expected):
    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    run = evaluate(
        save_colour_model(tmp_path / "m.onnx", metadata),
        generate_primary_colour_images(),
        size=8,
        eps=0,
        **flags,
    )
    assert [result.clean_prediction for result in run.results] == expected
    assert run.summary["settings"]["preprocessing"]["scale"] == 255


@pytest.mark.parametrize(
    ("pixel_range", "extra", "expected"),
    [
        ("NOMINALRANGE_0_255", {}, [0, 255]),
        ("Normalized_0_1", {"CustomVision.Preprocess.NormalizeMean": "[0.0, 0.0, 0.0]"}, [0, 1]),
        ("Normalized_0_1", {"CustomVision.Preprocess.NormalizeStd": "[0.25]"}, [0, 4]),
        ("Normalized_1_1", {}, [-1, 1]),
        ("NominalRange_16_235", {}, [16, 235]),
    ],
)
def test_onnx_pixel_range_sets_preprocessing(tmp_path, pixel_range, extra, expected):
    setup, _ = load_configured_setup(tmp_path / "m.onnx", {"image.nominalpixelrange": pixel_range, **extra})
    assert np.allclose(setup.preprocessing.apply(np.float32([0, 1]).reshape(2, 1, 1, 1)).ravel(), expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [("imgsz", "[0, 8]"), ("imgsz", "print(1)"), ("names", "{1: 'a'}"), ("Image.NominalPixelRange", "0_9")],
)
def test_malformed_metadata_names_the_key(tmp_path, key, value):
    with pytest.raises(InputError, match=f'metadata.*"{key}"'):
        load_configured_setup(tmp_path / "m.onnx", ULTRALYTICS_METADATA | {key: value})


@pytest.mark.parametrize(
    ("config", "metadata", "cause"),
    [
        ({"architectures": [], "problem_type": "multi_label_classification"}, {}, "multi-label"),
        ({}, {"CustomVision.Postprocess.Method": "ClassificationMultiLabel"}, "multi-label"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, {}, "border"),
    ],
)
def test_unsupported_config_setting_fails_preflight(tmp_path, config, metadata, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = save_colour_model(tmp_path / "m.onnx", metadata)
    assert cause in inspect(model, size=8, preprocess="unit").refusal
    assert inspect(model, size=8, preprocess="unit", trust_setup=True).refusal is None


def test_export_with_stretch_and_crop_fraction_is_accepted(tmp_path):
    victim, setup = (
        LinearVictim.create_random(),
        Setup(preprocess="unit", resize="stretch", crop_fraction=0.875),
    )
    model = victim.build_graph()
    onnx.helper.set_model_props(model, {METADATA_KEY: setup.to_json()})
    onnx.save(model, tmp_path / "m.onnx")
    resize_config = evaluate(tmp_path / "m.onnx", victim.generate_images(3)[0], eps=0).summary["settings"][
        "geometry"
    ]
    assert (resize_config["resize"], resize_config["crop_fraction"]) == ("stretch", 0.875)


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("fraction", [0.9, 1.1, 1.15])
def test_timm_config_reproduces_timm_pixels(tmp_path, mode, fraction):
    timm = pytest.importorskip("timm")
    config = {
        "input_size": [3, 224, 224],
        "interpolation": "bicubic",
        "crop_pct": fraction,
        "crop_mode": mode,
    }
    config |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    expected = timm.data.create_transform(**config)(IMAGE)
    np.testing.assert_allclose(apply_configured_preprocessing(tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(name, {}) for name in ("ViT", "DeiT", "Beit", "Bit", "CLIP", "ConvNext", "Levit", "MobileNetV2")],
        *[(name, {}) for name in ("MobileViT", "PPLCNet", "PoolFormer", "Perceiver", "Pvt", "EfficientNet")],
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("PPLCNet", {"resize_short": 300}),
        ("PoolFormer", {"size": {"height": 224, "width": 224}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ],
)
def test_processor_config_reproduces_transformers_pixels(tmp_path, family, options):
    processor = getattr(pytest.importorskip("transformers"), f"{family}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    expected = processor(IMAGE, return_tensors="np")["pixel_values"][0]
    # The libraries round the crop's offset differently, which moves the image by one pixel.
    assert np.abs(apply_configured_preprocessing(tmp_path) - expected).mean() < 0.01 * np.ptp(expected)
