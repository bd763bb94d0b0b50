"""Exports of timm, torchvision and transformers models, compared with each library's preprocessing."""

import math

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from export_helpers import read_exported_setup, run_model
from PIL import Image

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export
from fissure.exporters.loaders.torch_model import load_torch
from fissure.exporters.loaders.transformers import measure_processor

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize((400, 300))


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def preprocess_image(size, crop_fraction, interpolation, resize="crop", **_):
    """Convert IMAGE to pixels with the resize settings of an exported setup."""
    side = math.floor(size[0] / crop_fraction)
    resized_size = (side * 4 // 3 if resize == "crop" else side, side)
    image = IMAGE.resize(resized_size, Image.Resampling[interpolation.upper()])
    functional = torchvision.transforms.functional
    return functional.to_tensor(functional.center_crop(image, list(size)))[None]


@torch.no_grad()
def assert_same_scores(model, network, transform):
    expected = network.eval()(transform(IMAGE)[None])
    actual = model.module(preprocess_image(**vars(model.setup)))
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_timm_hub_model_matches_timm_scores_and_class_names(monkeypatch):
    # An inherited HF_HUB_ETAG_TIMEOUT above 2**31 ms overflows epoll in httpcore2.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 300)
    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model hub is unreachable: {type(error).__name__}")
    model = load_torch("timm:resnet18.a1_in1k")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert_same_scores(
        model, network, timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    )
    assert model.setup.class_names[1] == "n01443537 goldfish, Carassius auratus"


def test_timm_fine_tuned_weights_load_without_class_names(tmp_path):
    network = timm.create_model("test_resnet", num_classes=7)
    torch.save(network.state_dict(), tmp_path / "w.pt")
    model = load_torch("timm:test_resnet", weights=tmp_path / "w.pt")
    assert_same_scores(
        model, network, timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    )
    assert model.setup.class_names is None


@pytest.mark.parametrize(
    ("name", "tag", "options"),
    [
        ("squeezenet1_1", "DEFAULT", {}),
        ("googlenet", "IMAGENET1K_V1", {"transform_input": True, "aux_logits": False, "init_weights": False}),
    ],
)
def test_torchvision_model_matches_scores_with_library_transforms(tmp_path, name, tag, options):
    network = torchvision.models.get_model(name, num_classes=7, **options)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # so that the scores depend on the image
    torch.save(network.state_dict(), tmp_path / "w.pt")
    model = load_torch(f"torchvision:{name}.{tag}", weights=tmp_path / "w.pt")
    assert_same_scores(model, network, torchvision.models.get_model_weights(name)[tag].transforms())


def test_torchvision_weights_load_from_download_cache(tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), tmp_path / "hub" / "checkpoints" / weights.url.rpartition("/")[2])
    model = load_torch("torchvision:squeezenet1_1")
    assert_same_scores(model, network, weights.transforms())
    assert model.setup.class_names[1] == "goldfish"


def create_vit_config():
    size_options = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    labels = {0: "cat", 1: "dog", 2: "owl"}
    return transformers.ViTConfig(
        image_size=32, patch_size=16, id2label=labels, initializer_range=0.3, **size_options
    )


def test_transformers_directory_exports_with_matching_logits(tmp_path):
    network = transformers.ViTForImageClassification(create_vit_config()).eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    output_path = tmp_path / "vit.onnx"

    export(f"hf:{tmp_path}", output_path)

    expected = network(**processor(IMAGE, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(
        run_model(output_path, preprocess_image(**read_exported_setup(output_path))), expected, atol=1e-4
    )
    assert read_exported_setup(output_path)["class_names"] == ["cat", "dog", "owl"]
    assert str(tmp_path).encode() not in output_path.read_bytes()


def test_transformers_model_without_head_or_processor_raises(tmp_path):
    transformers.ViTModel(create_vit_config()).save_pretrained(tmp_path / "backbone")
    with pytest.raises(InputError, match="not a trained classifier"):
        load_torch(f"hf:{tmp_path / 'backbone'}", Setup(task="classification"))
    transformers.ViTForImageClassification(create_vit_config()).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="Give --preprocess, --size and --resize"):
        load_torch(f"hf:{tmp_path / 'bare'}")
    overrides = Setup(preprocess="unit", size=(32, 32), resize="crop")
    assert load_torch(f"hf:{tmp_path / 'bare'}", overrides).shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("family", "options", "resize", "side", "scaled"),
    [
        ("ViT", {"do_rescale": False, "do_normalize": False}, "stretch", 224, 224),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.95}, "crop", 224, 235),
        ("ConvNext", {"size": {"shortest_edge": 384}}, "stretch", 384, 384),
        ("DeiT", {}, "stretch", 224, 256),
        ("Levit", {}, "crop", 224, 256),
        ("CLIP", {}, "crop", 224, 224),
        ("PPLCNet", {}, "crop", 224, 256),
        ("MobileViT", {"size": {"shortest_edge": 288}}, "crop", 256, 288),
    ],
)
def test_measured_setup_reproduces_processor_output(family, options, resize, side, scaled):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    setup = measure_processor(processor, "RGB")
    assert (setup.resize, setup.size, math.floor(side / setup.crop_fraction)) == (
        resize,
        (side, side),
        scaled,
    )
    expected = processor(IMAGE, return_tensors="np")["pixel_values"]
    actual = setup.preprocessing.apply(preprocess_image(**vars(setup)).numpy())
    # Libraries round the crop's offset differently, which shifts the image by one pixel.
    assert np.abs(actual - expected).mean() < 0.02 * np.ptp(expected)


def test_multi_label_transformers_model_is_rejected_as_surrogate(tmp_path):
    config = create_vit_config()
    config.problem_type = "multi_label_classification"
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="task is multilabel"):
        load_torch(f"hf:{tmp_path}", Setup(preprocess="unit", size=(32, 32), resize="crop"))
