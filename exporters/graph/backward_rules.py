"""Decompositions of the backward operators that ONNX lacks into forward operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
Pair = Sequence[int]


def _compute_convolution_gradient(
    gradient: Tensor,
    images: Tensor,
    kernel: Tensor,
    _bias_shape: object,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    transposed: bool,
    _output_padding: Pair,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, None, None]:
    if output_mask[1] or output_mask[2]:
        raise NotImplementedError("Convolution weights that depend on the input are not supported.")
    axes = range(2, images.ndim)
    convolve = partial(aten.convolution, bias=None, stride=stride, dilation=dilation, groups=groups)
    if transposed:
        input_gradient = convolve(
            gradient, kernel, padding=padding, transposed=False, output_padding=[0] * len(axes)
        )
        return input_gradient[..., *(slice(images.shape[axis]) for axis in axes)], None, None
    extents = [step * (side - 1) for step, side in zip(dilation, kernel.shape[2:], strict=True)]
    complementary_padding = [extent - pad for extent, pad in zip(extents, padding, strict=True)]
    if max(stride) == 1 and min(complementary_padding) >= 0:
        # onnxruntime runs Conv several times faster than the equivalent ConvTranspose.
        flipped_kernel = (
            torch.unflatten(kernel, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
        )
        input_gradient = convolve(
            gradient,
            flipped_kernel,
            padding=complementary_padding,
            transposed=False,
            output_padding=[0] * len(axes),
        )
        return input_gradient, None, None
    output_padding = [
        (images.shape[axis] + 2 * pad - extent - 1) % step
        for axis, pad, extent, step in zip(axes, padding, extents, stride, strict=True)
    ]
    return (
        convolve(gradient, kernel, padding=padding, transposed=True, output_padding=output_padding),
        None,
        None,
    )


def _compute_resampling_matrices(
    resample_rows: Callable[[Tensor, int], Tensor], images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the factors of the separable linear map `row_matrix @ images @ column_matrix.T`.

    `resample_rows(images, axis)` applies the map's resampling along `axis` to the rows of `images`.
    """
    # Tracing is disabled so that the matrices become graph constants.
    with _disable_current_modes():
        row_matrix, column_matrix = (
            resample_rows(torch.eye(length)[None, None], axis)
            for axis, length in enumerate(images.shape[-2:])
        )
        return row_matrix[0, 0], column_matrix[0, 0]


def _compute_average_pool_gradient(
    gradient: Tensor,
    images: Tensor,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    if divisor is not None:
        raise NotImplementedError(f"Average pooling with divisor_override={divisor} is not supported.")

    def pool_rows(rows: Tensor, axis: int) -> Tensor:
        side, step, pad = (
            values[axis % len(values)] for values in (kernel_size, stride or kernel_size, padding)
        )
        return functional.avg_pool2d(rows, (side, 1), (step, 1), (pad, 0), ceil_mode, count_padding)

    row_matrix, column_matrix = _compute_resampling_matrices(pool_rows, images)
    return row_matrix.T @ gradient @ column_matrix


def _compute_adaptive_pool_gradient(gradient: Tensor, images: Tensor) -> Tensor:
    def pool_rows(rows: Tensor, axis: int) -> Tensor:
        return functional.adaptive_avg_pool2d(rows, (gradient.shape[axis - 2], None))

    row_matrix, column_matrix = _compute_resampling_matrices(pool_rows, images)
    return row_matrix.T @ gradient @ column_matrix


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    # Forward operators are not decomposed, because onnxruntime has fast kernels for them.
    **{
        operator: rule
        for operator, rule in _core_aten_decompositions_post_autograd().items()
        if "backward" in str(operator)
    },
    aten.convolution_backward.default: _compute_convolution_gradient,
    aten.avg_pool2d_backward.default: _compute_average_pool_gradient,
    aten._adaptive_avg_pool2d_backward.default: _compute_adaptive_pool_gradient,
}


class ResizeByMatrices(TorchFunctionMode):
    """Rewrites `interpolate` as two matrix products. Its default gradient uses slow scatter operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.interpolate and args[0].ndim == 4:
            return _resize_by_matrices(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _resize_by_matrices(images: Tensor, size: Any, scale_factor: Any, **options: Any) -> Tensor:
    def get_axis_value(axis: int, values: Any) -> Any:
        return values[axis] if isinstance(values, Sequence) else values

    def resize_rows(rows: Tensor, axis: int) -> Tensor:
        if size is None:
            return functional.interpolate(
                rows, scale_factor=(get_axis_value(axis, scale_factor), 1), **options
            )
        return functional.interpolate(rows, (get_axis_value(axis, size), rows.shape[-1]), **options)

    row_matrix, column_matrix = _compute_resampling_matrices(resize_rows, images)
    return row_matrix @ images @ column_matrix.T
