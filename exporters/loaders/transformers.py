"""`hf:NAME`: a transformers classifier, encoder or CLIP-style model, from the hub or a directory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoTokenizer,
)

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import EMBEDDING, MULTILABEL
from fissure.engine.data.resize_config import compute_crop_fraction
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.zero_shot import ImageEncoder, create_zero_shot_classifier

_RAMP_SIDE = 1024


class _Backbone(nn.Module):
    """Returns the pooled output, or the class token if the checkpoint has no pooling layer."""

    def __init__(self, network: nn.Module, has_pooler: bool) -> None:
        super().__init__()
        self.network, self.has_pooler = network, has_pooler

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network(pixel_values=pixels)
        embeddings: Tensor = output.pooler_output if self.has_pooler else output.last_hidden_state[:, 0]
        return embeddings


def load_transformers(name: str, overrides: Setup, prompts: Sequence[str] = ()) -> tuple[nn.Module, Setup]:
    """Return the network, and the setup from its configuration and image processor."""
    with wrap_errors(f"Cannot load hf:{name} as an image classifier"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    is_dual_encoder = (
        type(config) in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING
        and "ForImageClassification" not in architecture
    )
    is_backbone = architecture.endswith(("Model", "ModelWithProjection")) and not is_dual_encoder
    is_embedding = overrides.task == EMBEDDING or (
        is_backbone and not (overrides.task or overrides.class_names)
    )
    if prompts and (is_embedding or not is_dual_encoder):
        raise InputError("--prompt needs a CLIP-style model and --classes.")
    if is_embedding:
        network = _load_encoder(name, is_dual_encoder, architecture)
        configured_setup = Setup(task=EMBEDDING)
    elif is_dual_encoder:
        network, configured_setup = _load_zero_shot_classifier(name, overrides, prompts), Setup()
    else:
        network, configured_setup = _load_classifier(name)
    if overrides.preprocessing and overrides.size and overrides.resize:
        return network, configured_setup
    with wrap_errors(
        f"Cannot use the image processor of hf:{name}", "Give --preprocess, --size and --resize."
    ):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        mode = "L" if getattr(getattr(config, "vision_config", config), "num_channels", 3) == 1 else "RGB"
        return network, configured_setup.merge_defaults(measure_processor(processor, mode))


def _load_weights(
    auto_class: Any, name: str, kind: str, optional_prefix: str | None = None
) -> tuple[Any, bool]:
    """Return the network, and whether it lacks the weights that start with `optional_prefix`."""
    with wrap_errors(f"Cannot load hf:{name} as an image {kind}"):
        network, loading_info = auto_class.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, attn_implementation="eager"
        )
    missing_keys = loading_info["missing_keys"]
    if required_keys := [
        key for key in missing_keys if not (optional_prefix and key.startswith(optional_prefix))
    ]:
        hint = " To export its embedding, pass --task embedding." * (kind == "classifier")
        raise InputError(f"hf:{name} is not a trained {kind}: it lacks {min(required_keys)}.{hint}")
    return network.float().eval(), bool(missing_keys)


def _load_classifier(name: str) -> tuple[nn.Module, Setup]:
    network, _ = _load_weights(AutoModelForImageClassification, name, "classifier")
    labels = network.config.id2label
    class_names = tuple(labels[index] for index in range(len(labels)))
    is_multi_label = network.config.problem_type == "multi_label_classification" and len(labels) > 1
    # transformers generates LABEL_0, LABEL_1 and so on for a model without class names.
    return network, Setup(
        class_names=None if class_names[0] == "LABEL_0" or len(class_names) == 1 else class_names,
        task=MULTILABEL if is_multi_label else None,
    )


def _load_encoder(name: str, is_dual_encoder: bool, architecture: str) -> nn.Module:
    if architecture.endswith("WithProjection"):  # AutoModel would drop the projection
        raise InputError(
            f"hf:{name} is a {architecture}. Export the full model, or return its image_embeds from a module."
        )
    network, lacks_pooler = _load_weights(AutoModel, name, "encoder", "pooler.")
    return ImageEncoder(network) if is_dual_encoder else _Backbone(network, not lacks_pooler)


def _load_zero_shot_classifier(name: str, overrides: Setup, prompts: Sequence[str]) -> nn.Module:
    if not overrides.class_names:
        raise InputError(
            f"hf:{name} compares images with text. Pass --classes FILE to export a zero-shot classifier, "
            "or --task embedding to export its image encoder."
        )
    network, _ = _load_weights(AutoModel, name, "encoder")
    with wrap_errors(f"Cannot embed the class names with hf:{name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return create_zero_shot_classifier(network, tokenizer, overrides.class_names, prompts)


def measure_processor(processor: Any, mode: str) -> Setup:
    """Infer a processor's setup from its outputs, because its settings differ between model families."""

    def process_image(image: Image.Image) -> Floats:
        return np.asarray(processor(image, return_tensors="np")["pixel_values"][0], np.float32)

    black_output, white_output, red_output = (
        process_image(Image.new(mode, (64, 64), colour)) for colour in ("black", "white", "red")
    )
    _, height, width = black_output.shape
    black_values, white_values, red_values = (
        values[:, height // 2, width // 2].astype(float)
        for values in (black_output, white_output, red_output)
    )
    std = 1 / (white_values - black_values)

    def measure_resized_width(aspect_ratio: int) -> float:
        """Return the image width before cropping, from the slope of a black-to-white ramp."""
        ramp = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE)
        values = process_image(
            ramp.resize((aspect_ratio * _RAMP_SIDE, _RAMP_SIDE), Image.Resampling.NEAREST).convert(mode)
        )
        if values.shape != black_output.shape:
            raise ValueError(f"The processor's output shape varies: {values.shape} and {black_output.shape}")
        if np.ptp(values[0, :, width // 2]) * std[0] > 0.01:
            raise ValueError(f"The processor pads images of aspect ratio {aspect_ratio}")
        levels = (values[0, height // 2] - black_values[0]) * std[0] * 255
        return 256 / float(np.polyfit(np.arange(width), levels, 1)[0])

    square_width, wide_width = measure_resized_width(1), measure_resized_width(2)
    resample = getattr(processor, "resample", None)
    return Setup(
        mean=tuple((-black_values * std).round(6).tolist()),
        std=tuple(std.round(6).tolist()),
        channels="bgr" if len(std) == 3 and ((red_values - black_values) * std).argmax() == 2 else None,
        size=(height, width),
        resize="crop" if wide_width > 1.5 * square_width else "stretch",
        crop_fraction=compute_crop_fraction(width, max(width, round(square_width))),
        interpolation=None if resample is None else Image.Resampling(resample).name.lower(),
    )
