"""Export of a module and its input gradient as one ONNX graph, so that attacks need no torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import SDPBackend, sdpa_kernel

from fissure.exporters.graph.agreement import (
    BATCH_SIZES,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    open_session,
    require_close,
    run_session,
)
from fissure.exporters.graph.backward_rules import DECOMPOSITIONS, ResizeByMatrices
from fissure.exporters.graph.error_handling import suppress_output, wrap_errors
from fissure.exporters.graph.torch_graph import export_torch_graph


def gradient_graph(
    module: nn.Module,
    example_inputs: Sequence[Tensor],
    input_names: Sequence[str] = ("input",),
    output_name: str = "output",
) -> onnx.ModelProto:
    """Export `module` in eval mode, and check the graph against autograd on rows of `example_inputs`.

    Inputs: the module's, then `weights`, the gradient of any loss with respect to the output.
    Outputs: the module's, then `gradient`, the gradient of that loss with respect to the first input.
    Axis 0 of each is a dynamic batch. `example_inputs` may have any batch size.
    """
    graph = trace_gradient(module, example_inputs, input_names, output_name)
    check_gradient(open_session(graph.SerializeToString()), module, example_inputs)
    return graph


def trace_gradient(
    module: nn.Module, example_inputs: Sequence[Tensor], input_names: Sequence[str], output_name: str
) -> onnx.ModelProto:
    def run_forward_and_backward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        with ResizeByMatrices():
            return _compute_output_and_gradient(module, inputs)

    with _freeze_module(module), suppress_output(), wrap_errors("torch cannot trace this model's gradient"):
        inputs = _create_inputs_with_weights(module, example_inputs, 2)
        # ONNX lacks the backward operators of the fused attention kernels.
        with sdpa_kernel(SDPBackend.MATH):
            traced_module = make_fx(run_forward_and_backward, DECOMPOSITIONS, "symbolic")(
                *_create_symbolic_inputs(inputs)
            )
        traced_module.graph.eliminate_dead_code()
        traced_module.recompile()
        return export_torch_graph(traced_module, inputs, [*input_names, "weights"], [output_name, "gradient"])


def check_gradient(
    session: onnxruntime.InferenceSession, module: nn.Module, example_inputs: Sequence[Tensor]
) -> float:
    """Return the gradient's maximum relative error against autograd."""
    errors = []
    with _freeze_module(module):
        for batch_size in BATCH_SIZES:
            inputs = _create_inputs_with_weights(module, example_inputs, batch_size)
            output, gradient = run_session(session, *(tensor.numpy() for tensor in inputs))
            expected_output, expected_gradient = _compute_output_and_gradient(module, inputs)
            require_close("output", output, expected_output.numpy(), OUTPUT_TOLERANCE)
            errors.append(require_close("gradient", gradient, expected_gradient.numpy(), GRADIENT_TOLERANCE))
    return max(errors)


def _compute_output_and_gradient(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    first_input, *other_inputs, weights = inputs
    with torch.enable_grad():
        first_input = first_input.detach().requires_grad_()
        output = module(first_input, *other_inputs)
        (gradient,) = torch.autograd.grad(output, first_input, weights)
    return output.detach(), gradient


def _create_inputs_with_weights(
    module: nn.Module, examples: Sequence[Tensor], batch_size: int
) -> list[Tensor]:
    """Return `batch_size` rows of each example, followed by seeded output weights."""
    inputs = [example.detach()[torch.arange(batch_size) % len(example)] for example in examples]
    output_shape = module(*(tensor[:1] for tensor in inputs)).shape[1:]
    return [
        *inputs,
        torch.randn(batch_size, *output_shape, generator=torch.Generator().manual_seed(batch_size)),
    ]


def _create_symbolic_inputs(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Create fake tensors with one shared batch symbol. By default every dimension would be symbolic."""
    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    dimension_specs = ([DimDynamic.DUCK] + [DimDynamic.STATIC] * (tensor.ndim - 1) for tensor in inputs)
    return [
        fake_mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes))
        for tensor, dynamic_sizes in zip(inputs, dimension_specs, strict=True)
    ]


@contextmanager
def _freeze_module(module: nn.Module) -> Iterator[None]:
    """Set eval mode and disable parameter gradients. Restore both on exit: the module may be in training."""
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    trainable_parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.eval().requires_grad_(False)
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)
