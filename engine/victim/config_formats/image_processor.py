"""Parser for transformers' preprocessor_config.json. Key semantics depend on the processor family."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from fissure.engine.data.resize_config import compute_crop_fraction
from fissure.engine.data.text import parse_json, read_text, wrap_read_errors
from fissure.engine.model_setup import MAX_CROP_FRACTION, Setup
from fissure.engine.victim.config_formats.hub_config import read_hub_config
from fissure.engine.victim.config_formats.schema import (
    Deviations,
    Means,
    PositiveNumber,
    Side,
    Sides,
    build_normalisation,
    convert_config,
    to_size,
    to_tuple,
)

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# Whether a scalar `size` specifies a square or the shorter side.
_SQUARE_FAMILIES = ("vit", "deit", "beit", "swin", "swinv2", "pvt", "segformer", "siglip", "efficientnet")
_SHORTER_SIDE_FAMILIES = ("clip", "bit", "mobilenetv1", "mobilenetv2", "mobilevit", "levit")


class _SizeDict(Struct):
    shortest_edge: Side | None = None
    height: Side | None = None
    width: Side | None = None

    def __post_init__(self) -> None:
        if (self.height is None) != (self.width is None):
            raise ValueError("Expected both `height` and `width`")


class _ProcessorConfig(Struct):
    """null, like a missing key, selects the processor class's default."""

    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_rescale: bool | None = None
    rescale_factor: PositiveNumber | None = None
    rescale_offset: bool | None = None
    do_normalize: bool | None = None
    image_mean: Means | None = None
    image_std: Deviations | None = None
    include_top: bool | None = None
    do_flip_channel_order: bool | None = None
    do_resize: bool | None = None
    size: Sides | _SizeDict | None = None
    resize_short: Side | None = None
    resample: Annotated[float, Meta(ge=0, lt=len(_PILLOW_FILTERS), multiple_of=1)] | None = None
    do_center_crop: bool | None = None
    crop_size: Sides | _SizeDict | None = None
    crop_pct: PositiveNumber | None = None


def read_image_processor(path: Path) -> Setup:
    config = convert_config(parse_json(read_text(path)), _ProcessorConfig)
    family = _get_family(config, path)
    interpolation = None if config.resample is None else _PILLOW_FILTERS[int(config.resample)]
    setup = _get_normalisation(config, family).merge_defaults(_get_resizing(config, family))
    return replace(setup, interpolation=interpolation)


def _get_family(config: _ProcessorConfig, path: Path) -> str:
    """Fall back to `model_type` if the file specifies no processor, as transformers does."""
    if processor := config.image_processor_type or config.feature_extractor_type:
        return processor.lower().partition("imageprocessor")[0].partition("featureextractor")[0]
    with wrap_read_errors("the adjacent config.json"):
        model_type = str(read_hub_config(path.with_name("config.json")).model_type).replace("_", "")
    return "mobilevit" if model_type == "mobilevitv2" else model_type


def _get_normalisation(config: _ProcessorConfig, family: str) -> Setup:
    should_rescale = config.do_rescale is not False
    pixel_scale = round(255 * (config.rescale_factor or 1 / 255), 6) if should_rescale else 255.0
    mean, std = config.image_mean, config.image_std
    # MobileViT's processor stores `image_mean` and `image_std` but never applies them.
    if config.do_normalize is False or family == "mobilevit":
        mean, std = 0.0, 1.0
    if mean is None or std is None or not pixel_scale:
        return Setup()
    means, deviations = to_tuple(mean), to_tuple(std)
    if config.rescale_offset or config.include_top:
        if family != "efficientnet" or config.do_normalize is False:
            return Setup()
        # This processor may subtract 1 after rescaling, and divide by `image_std` twice.
        means = tuple(value + bool(config.rescale_offset and should_rescale) for value in means)
        deviations = tuple(value ** (1 if config.include_top is False else 2) for value in deviations)
    should_flip = config.do_flip_channel_order
    if family == "pplcnet" or (family == "mobilevit" if should_flip is None else should_flip):
        return replace(build_normalisation(means[::-1], deviations[::-1], pixel_scale), channels="bgr")
    return build_normalisation(means, deviations, pixel_scale)


def _get_resizing(config: _ProcessorConfig, family: str) -> Setup:
    size, resize_mode = _parse_size(config.size)
    crop_size, _ = _parse_size(config.crop_size)
    should_crop = config.do_center_crop
    if family == "pplcnet":  # this processor ignores `size`
        size, resize_mode, should_crop = to_size(config.resize_short or 256), "crop", should_crop is not False
    if size is None or config.do_resize is False:
        return Setup()
    if (crop_size and should_crop is None) or (should_crop and not crop_size):
        return Setup()
    if config.crop_pct and (resize_mode != "stretch" or family == "poolformer"):
        # ConvNeXt's processor, also used by ResNets, does not crop if `size` is at least 384.
        if size[0] >= 384 and family != "poolformer":
            return Setup(size=size, resize="stretch")
        return Setup(size=size, resize="crop", crop_fraction=config.crop_pct)
    if resize_mode is None and family in (*_SQUARE_FAMILIES, *_SHORTER_SIDE_FAMILIES):
        resize_mode = "stretch" if family in _SQUARE_FAMILIES else "crop"
    if not (should_crop and crop_size):
        return Setup(size=size, resize=resize_mode if resize_mode == "stretch" else None)
    if family == "levit" and resize_mode == "crop":
        size = to_size(int(256 / 224 * size[0]))
    elif family == "perceiver":  # it crops first, to `size / crop_size` of the shorter side
        size, crop_size, resize_mode = crop_size, size, "crop"
    crop_fraction = compute_crop_fraction(crop_size[0], size[0])
    if (
        resize_mode is None
        or crop_fraction > MAX_CROP_FRACTION
        or math.floor(crop_size[1] / crop_fraction) != size[1]
    ):
        return Setup(size=crop_size)
    return Setup(size=crop_size, resize=resize_mode, crop_fraction=crop_fraction)


def _parse_size(value: Sides | _SizeDict | None) -> tuple[tuple[int, int] | None, str | None]:
    """Return the size, and the resize mode if the form of `value` implies one."""
    match value:
        case _SizeDict(shortest_edge=float(side)):
            return to_size(side), "crop"
        case _SizeDict(height=float(height), width=float(width)):
            return to_size((height, width)), "stretch"
        case tuple():
            return to_size(value), "stretch"
        case float():
            return to_size(value), None
    return None, None
