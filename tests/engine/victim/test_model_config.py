import json
import math

import numpy as np
import pytest

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import METADATA_KEY, Setup
from fissure.engine.victim.model_config import load_configured_setup

FISSURE_CONFIG, PROCESSOR_CONFIG, CONFIG = "model.fissure.json", "preprocessor_config.json", "config.json"
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
NORMALISATION_CONFIG = {"do_normalize": True, "image_mean": MEAN, "image_std": STD}
TIMM_CONFIG = {
    "input_size": [3, 160, 192],
    "interpolation": "bicubic",
    "crop_pct": 0.95,
    "mean": MEAN,
    "std": STD,
}


@pytest.fixture
def load_setup(tmp_path):
    def load_setup(config_files, metadata=None, model="model.onnx"):
        for name, content in config_files.items():
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content), "utf-8"
            )
        return load_configured_setup(tmp_path / model, {METADATA_KEY: metadata} if metadata else {})

    return load_setup


def test_metadata_with_preprocessing_skips_third_party_configs(load_setup):
    setup = Setup(mean=MEAN, std=STD, size=(8, 9), resize="crop", threshold=0.3, class_names=("a", "b"))
    assert load_setup({PROCESSOR_CONFIG: "broken"}, setup.to_json()) == (setup, "the model's metadata")


def test_config_sources_merge_in_priority_order(load_setup):
    config_files = {
        FISSURE_CONFIG: {"preprocess": "caffe", "size": 64},
        PROCESSOR_CONFIG: NORMALISATION_CONFIG | {"resample": 3.0},
    }
    expected_setup = Setup(preprocess="caffe", size=(32, 32), interpolation="bicubic")
    assert load_setup(config_files, Setup(size=(32, 32)).to_json()) == (expected_setup, FISSURE_CONFIG)


@pytest.mark.parametrize(
    "content", [{"lr": 0.1, "mean": "x"}, [1], "// not JSON", {"architecture": "resnet"}]
)
def test_an_unrelated_config_is_ignored(load_setup, content):
    assert load_setup({CONFIG: content}) == (Setup(), None)


@pytest.mark.parametrize(("mode", "resize"), [("center", "crop"), ("squash", "stretch")])
def test_timm_config_sets_all_fields(load_setup, mode, resize):
    config = {
        "label_names": ["a", "b"],
        "pretrained_cfg": TIMM_CONFIG | {"crop_mode": mode, "test_crop_pct": 1.0},
    }
    resize_config = {"size": (160, 192), "resize": resize, "crop_fraction": 0.95, "interpolation": "bicubic"}
    assert load_setup({CONFIG: config}) == (
        Setup(mean=MEAN, std=STD, class_names=("a", "b"), **resize_config),
        CONFIG,
    )


def test_transformers_configs_are_found_in_parent_of_onnx_directory(load_setup):
    config_files = {PROCESSOR_CONFIG: NORMALISATION_CONFIG, CONFIG: {"id2label": {"1": "dog", "0": "cat"}}}
    expected_setup = Setup(mean=MEAN, std=STD, class_names=("cat", "dog"))
    assert load_setup(config_files, model="onnx/model.onnx") == (expected_setup, PROCESSOR_CONFIG)
    assert load_setup(config_files, model="other/model.onnx") == (Setup(), None)


def test_placeholder_class_names_are_ignored(load_setup):
    assert load_setup({CONFIG: {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}})[0].class_names is None


def test_model_type_determines_resize_mode_for_scalar_size(load_setup):
    config_files = {
        PROCESSOR_CONFIG: {"size": 224},
        CONFIG: {"architectures": ["ViTModel"], "model_type": "vit"},
    }
    assert load_setup(config_files)[0] == Setup(size=(224, 224), resize="stretch")


def build_crop_config(size, **overrides):
    return {"size": size, "do_center_crop": True, "crop_size": 224, **overrides}


@pytest.mark.parametrize(
    ("config", "side", "resize", "scaled"),
    [
        ({"size": {"height": 224, "width": 224}}, 224, "stretch", 224),
        ({"size": 224, "feature_extractor_type": "ViTFeatureExtractor"}, 224, "stretch", 224),
        ({"size": 224}, 224, None, 224),
        ({"size": 224, "crop_pct": 0.875}, 224, "crop", 256),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, 384, "stretch", 384),
        *[
            (build_crop_config({"shortest_edge": side}), 224, "crop", side)
            for side in (224, 232, 236, 249, 256, 400)
        ],
        (build_crop_config(256, image_processor_type="DeiTImageProcessor"), 224, "stretch", 256),
        (build_crop_config(256), 224, None, 224),
    ],
)
def test_transformers_size_keys_set_size_and_resize_mode(load_setup, config, side, resize, scaled):
    setup, source = load_setup({PROCESSOR_CONFIG: config})
    assert (setup.size, setup.resize, source) == ((side, side), resize, None)
    assert math.floor(side / (setup.crop_fraction or 1)) == scaled


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (NORMALISATION_CONFIG | {"rescale_factor": 1 / 255}, lambda levels: (levels / 255 - MEAN) / STD),
        (NORMALISATION_CONFIG | {"rescale_factor": 1 / 127.5}, lambda levels: (levels / 127.5 - MEAN) / STD),
        (
            NORMALISATION_CONFIG | {"do_flip_channel_order": True},
            lambda levels: ((levels / 255 - MEAN) / STD)[::-1],
        ),
        ({"do_normalize": False}, lambda levels: levels / 255),
        ({"do_normalize": False, "do_rescale": False}, lambda levels: levels),
        ({"image_mean": 120, "image_std": 60, "do_rescale": False}, lambda levels: (levels - 120) / 60),
        ({"image_mean": 0, "image_std": 2}, lambda levels: levels / 255 / 2),
    ],
)
def test_transformers_normalisation_keys_set_preprocessing(load_setup, config, expected):
    levels = np.array([10, 100, 250], np.float32)
    preprocessing = load_setup({PROCESSOR_CONFIG: config})[0].preprocessing
    assert np.allclose(
        preprocessing.apply(levels.reshape(1, 3, 1, 1) / 255).ravel(), expected(levels), atol=1e-5
    )


@pytest.mark.parametrize("config", [{"do_normalize": True}, NORMALISATION_CONFIG | {"rescale_offset": True}])
def test_unknown_processor_defaults_leave_setup_empty(load_setup, config):
    assert load_setup({PROCESSOR_CONFIG: config}) == (Setup(), None)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (FISSURE_CONFIG, "{", "not valid JSON"),
        (FISSURE_CONFIG, [], "JSON object"),
        (FISSURE_CONFIG, {"means": [0.5]}, "means"),
        (FISSURE_CONFIG, {"mean": "0.5"}, '"mean"'),
        (FISSURE_CONFIG, {"mean": []}, '"mean"'),
        (FISSURE_CONFIG, {"size": [3, 224, 224]}, '"size"'),
        (FISSURE_CONFIG, {"resize": ["crop"]}, '"resize"'),
        (FISSURE_CONFIG, {"crop_fraction": 87.5}, "crop.fraction"),
        (FISSURE_CONFIG, {"class_names": "cat"}, '"class_names"'),
        (PROCESSOR_CONFIG, NORMALISATION_CONFIG | {"image_std": [0, 1, 1]}, '"image_std"'),
        (PROCESSOR_CONFIG, {"do_normalize": "false"}, '"do_normalize"'),
        (PROCESSOR_CONFIG, {"size": {"height": 224}}, '"size"'),
        (PROCESSOR_CONFIG, {"resample": 9}, '"resample"'),
        (CONFIG, '{"id2label": {', "not valid JSON"),
        (CONFIG, {"id2label": {"1": "a"}}, '"id2label"'),
        (CONFIG, {"pretrained_cfg": TIMM_CONFIG | {"crop_pct": True}}, '"crop_pct"'),
    ],
)
def test_a_malformed_config_names_file_and_key(load_setup, name, content, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        load_setup({name: content})


def test_newer_metadata_format_raises_upgrade_error(load_setup):
    with pytest.raises(InputError, match=r"metadata.*format 2.*Upgrade"):
        load_setup({}, '{"format": 2, "novelty": 1}')
