"""Parsing of an ONNX model's input declaration: element type, layout, image shape and batch size."""

import math
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, ValueInfoProto

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError

BYTE_TYPES = (TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64)
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_CHANNEL_COUNTS = (1, 3)
_MIN_FLATTENED_PIXELS = 16
_DECODER_OPERATORS = ("ImageDecoder", "DecodeImage", "DecodeJpeg", "DecodePng")

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class ImageInput:
    name: str
    element_type: int
    shape: Shape
    layout: str
    dims: tuple[int, ...]
    """The declared dimensions, excluding the batch axis."""
    batch: int | None
    """The fixed batch size, or None if the batch axis is dynamic."""
    has_batch_axis: bool

    def describe(self) -> str:
        axes = [str(self.batch or "N")] * self.has_batch_axis + [str(size) for size in self.dims]
        type_name = TensorProto.DataType.Name(self.element_type).lower()
        return f"{self.name}: {type_name} [{', '.join(axes)}], read as {self.layout.upper()}"


class DynamicSizeError(InputError):
    """The model's input size is dynamic, and no `size` is configured."""


def get_declared_dims(value_info: ValueInfoProto) -> Dims | None:
    tensor_type = value_info.type.tensor_type
    if not tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim)


def read_input(model: ModelProto, layout: str | None, size: tuple[int, int] | None) -> ImageInput:
    value_info = _get_single_input(model)
    element_type = value_info.type.tensor_type.elem_type
    if _takes_encoded_file(model, value_info):
        raise InputError(
            f"The input {value_info.name} takes the bytes of an encoded image file, which the graph "
            "decodes, and fissure needs pixels. Test an export without the decoder. Or test this one as a "
            "Python callable that encodes each image as PNG: file.py:function."
        )
    if element_type not in (*_FLOAT_TYPES, *BYTE_TYPES):
        raise InputError(
            f"The input {value_info.name} has {TensorProto.DataType.Name(element_type).lower()} values. "
            "fissure needs pixels as float32, float16, float64 or uint8: export the model with such an input."
        )
    dims = get_declared_dims(value_info) or (None,) * 4
    if len(dims) == 4 and dims[1] is None and dims[3] not in _CHANNEL_COUNTS:
        dims = (dims[0], _find_convolution_channels(model, value_info.name), *dims[2:])
    if len(dims) == 4 and dims[1] is None and dims[3] is None:
        layout = layout or _read_named_layout(value_info)
    # [3, H, W] and [H, W, 3] are single colour images; any other 3-D shape is a greyscale batch.
    has_batch_axis = not (len(dims) == 1 or (len(dims) == 3 and 3 in (dims[0], dims[2]) and dims[0] != 1))
    has_batch_axis |= len(dims) == 3 and dims[0] is None and dims[1] is not None
    batch_size, image_dims = (dims[0], dims[1:]) if has_batch_axis else (1, dims)
    if len(image_dims) == 1:
        shape, layout = _infer_flat_shape(image_dims[0], layout, size)
        input_dims: tuple[int, ...] = (math.prod(shape),)
    elif len(image_dims) <= 3 and _is_flattened(image_dims):
        input_dims = tuple(filter(None, image_dims))
        non_unit_dims = [length for length in input_dims if length > 1]
        if layout is None and len(non_unit_dims) == 2:
            layout = "nchw" if non_unit_dims[0] == 3 else "nhwc"
        shape, layout = _infer_flat_shape(math.prod(input_dims), layout, size)
    elif len(image_dims) == 2:
        shape, layout = (1, *_resolve_size(image_dims, size)), "nchw"
        input_dims = shape[1:]
    elif len(image_dims) == 3:
        shape, layout = _infer_image_shape(image_dims, layout, size)
        input_dims = shape if layout == "nchw" else (*shape[1:], shape[0])
    else:
        raise InputError(f"The input {value_info.name} has {len(dims)} axes, so it is not a batch of images.")
    return ImageInput(value_info.name, element_type, shape, layout, input_dims, batch_size, has_batch_axis)


def _find_convolution_channels(model: ModelProto, input_name: str) -> int | None:
    """The channel count of a Conv that reads the input, which is therefore NCHW."""
    weight_dims = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and node.input[0] == input_name and node.input[1] in weight_dims:
            group_count = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
            return weight_dims[node.input[1]][1] * group_count
    return None


def _read_named_layout(value_info: ValueInfoProto) -> str | None:
    """Optimum makes every axis dynamic, and names one `num_channels`."""
    axes = [
        i for i, dim in enumerate(value_info.type.tensor_type.shape.dim) if "channel" in dim.dim_param.lower()
    ]
    return {1: "nchw", 3: "nhwc"}.get(axes[0]) if len(axes) == 1 else None


def _takes_encoded_file(model: ModelProto, value_info: ValueInfoProto) -> bool:
    """True for a byte vector of dynamic length, or for bytes or strings in a graph with a decoder."""
    element_type, dims = value_info.type.tensor_type.elem_type, get_declared_dims(value_info)
    has_decoder = any(node.op_type in _DECODER_OPERATORS for node in model.graph.node)
    if element_type == TensorProto.UINT8 and dims in ((None,), (1, None)):
        return True
    return has_decoder and element_type in (TensorProto.UINT8, TensorProto.STRING)


def _is_flattened(dims: Dims) -> bool:
    """Return whether one axis contains all the pixels, as in [784, 1] or [3, 1024]."""
    if None in dims:
        return False
    *other_lengths, pixel_count = sorted(filter(None, dims))
    return pixel_count >= _MIN_FLATTENED_PIXELS and math.prod(other_lengths) in _CHANNEL_COUNTS


def _get_single_input(model: ModelProto) -> ValueInfoProto:
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs) or "none"
        hint = " For a zero-shot model, run: fissure export hf:NAME --classes FILE" * ("input_ids" in names)
        raise InputError(
            f"The model has {len(inputs)} required inputs ({names}). fissure tests classifiers whose only "
            f"input is the image: export it with the other inputs fixed.{hint}"
        )
    return inputs[0]


def _infer_image_shape(dims: Dims, layout: str | None, size: tuple[int, int] | None) -> tuple[Shape, str]:
    is_channels_first, is_channels_last = dims[0] in _CHANNEL_COUNTS, dims[2] in _CHANNEL_COUNTS
    if not (is_channels_first or is_channels_last) and dims[0] is not None and dims[2] is not None:
        raise InputError(f"The input's axes {list(dims)} have neither 1 nor 3 channels, first or last.")
    if layout is None:
        if is_channels_first == is_channels_last:
            raise InputError(
                f"The input's axes {list(dims)} do not determine the channel axis. "
                "Pass --layout nchw or --layout nhwc."
            )
        layout = "nchw" if is_channels_first else "nhwc"
    channel_count, spatial_dims = (dims[0], dims[1:]) if layout == "nchw" else (dims[2], dims[:2])
    if channel_count not in (*_CHANNEL_COUNTS, None):
        raise InputError(
            f"With --layout {layout}, the input would have {channel_count} channels, not 1 or 3."
        )
    return (channel_count or 3, *_resolve_size(spatial_dims, size)), layout


def _resolve_size(declared_dims: Dims, size: tuple[int, int] | None) -> tuple[int, int]:
    height, width = declared_dims
    if size is None:
        if height is None or width is None:
            raise DynamicSizeError(
                "The model takes images of any size. Pass the input size used in deployment as --size H,W."
            )
        return height, width
    if height not in (None, size[0]) or width not in (None, size[1]):
        raise InputError(f"The configured size is {size[0]},{size[1]}, but the model takes {height},{width}.")
    return size


def _infer_flat_shape(
    length: int | None, layout: str | None, size: tuple[int, int] | None
) -> tuple[Shape, str]:
    for channel_count in _CHANNEL_COUNTS if length else ():
        side = math.isqrt((length or 0) // channel_count)
        height, width = size or (side, side)
        if channel_count * height * width != length:
            continue
        if channel_count > 1 and layout is None:
            raise InputError(
                f"The input is a flat vector of {length} values. Pass --layout nchw if its channels are "
                "planar, or --layout nhwc if they are interleaved."
            )
        return (channel_count, height, width), layout or "nchw"
    if size is None and length:
        raise DynamicSizeError(f"The input is a flat vector of {length} values. Pass the image's --size H,W.")
    raise InputError(
        f"The input is a flat vector of {length or 'any number of'} values, which matches no image size."
    )
