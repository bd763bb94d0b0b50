"""White-box robust accuracy of a small ONNX classifier: PGD through a torch interpreter of its graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

STEP_COUNT, TARGET_COUNT = 50, 3


def run_conv(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    padding = "same" if attributes.get("auto_pad") == b"SAME_UPPER" else attributes.get("pads", [0, 0])[:2]
    return functional.conv2d(inputs, weight, bias, attributes.get("strides", 1), padding)


def run_reshape(inputs: Tensor, shape: Tensor) -> Tensor:
    """Ignore a fixed batch size in `shape`. Weight tensors also pass through this operator."""
    return inputs.reshape(-1, *shape[1:].tolist()) if shape[0] in (1, -1) else inputs.reshape(shape.tolist())


def run_unsqueeze(tensor: Tensor, *inputs: Tensor, axes: list[int] | None = None) -> Tensor:
    return tensor.unsqueeze(axes[0] if axes else int(inputs[0]))


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "Constant": lambda value: torch.tensor(numpy_helper.to_array(value)),
    "Conv": run_conv,
    "Dropout": lambda x, **_: x,
    "Flatten": lambda x, **_: x.flatten(1),
    "Gather": lambda x, index, **_: x[index],
    "Gemm": lambda x, weight, bias, **attrs: x @ (weight.T if attrs.get("transB") else weight) + bias,
    "GlobalAveragePool": lambda x: x.mean((2, 3)),
    "LinearClassifier": lambda x, coefficients, intercepts, **_: functional.linear(
        x, torch.tensor(coefficients).view(len(intercepts), -1), torch.tensor(intercepts)
    ),
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, **_: functional.max_pool2d(x, kernel_shape, strides),
    "Relu": torch.relu,
    "Reshape": run_reshape,
    "Shape": lambda x: torch.tensor(x.shape),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": run_unsqueeze,
}


def load_logit_function(path: Path) -> Callable[[Tensor], Tensor]:
    """Return a function from the model's input to its logits, in float32."""
    graph = onnx.load(path).graph
    weights = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    weights = {name: value.float() if value.is_floating_point() else value for name, value in weights.items()}
    input_name = next(value.name for value in graph.input if value.name not in weights)

    def compute_logits(inputs: Tensor) -> Tensor:
        tensors = weights | {input_name: inputs}
        for node in graph.node:
            if node.op_type == "Softmax":
                return tensors[node.input[0]]
            attributes = {
                attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
            }
            output = OPERATORS[node.op_type](*(tensors[name] for name in node.input), **attributes)
            if node.op_type == "LinearClassifier":
                return output
            tensors[node.output[0]] = output
        return tensors[graph.output[0].name]

    return compute_logits


def measure_accuracies(
    compute_logits: Callable[[Tensor], Tensor], images: np.ndarray, labels: np.ndarray, eps: float
) -> tuple[float, float]:
    """Clean and robust accuracy on NHWC uint8 `images`. `compute_logits` takes NCHW pixels in [0, 1].

    Targeted PGD runs once for each of the TARGET_COUNT incorrect classes with the highest logits.
    """
    pixels, true_labels = torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels).long()
    logits = compute_logits(pixels)
    is_robust = logits.argmax(1) == true_labels
    clean_accuracy = is_robust.float().mean().item()
    for targets in logits.scatter(1, true_labels[:, None], -torch.inf).topk(TARGET_COUNT).indices.T:
        perturbation = torch.zeros_like(pixels)
        for step in range(STEP_COUNT + 1):
            if not len(indices := is_robust.nonzero()[:, 0]):
                break
            candidate = (pixels[indices] + perturbation[indices]).clamp(0, 1).requires_grad_()
            logits = compute_logits(candidate)
            is_robust[indices] = logits.argmax(1) == true_labels[indices]
            loss = logits.gather(1, targets[indices, None]) - logits.gather(1, true_labels[indices, None])
            (gradient,) = torch.autograd.grad(loss.sum(), candidate)
            next_pixels = candidate.detach() + eps / 2 * (1 - step / STEP_COUNT) * gradient.sign()
            perturbation[indices] = (next_pixels - pixels[indices]).clamp(-eps, eps)
    return clean_accuracy, is_robust.float().mean().item()
