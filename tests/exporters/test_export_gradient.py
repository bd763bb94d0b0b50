import numpy as np
import pytest
import torch
from export_helpers import PIXELS, open_session, read_exported_setup
from torch import nn
from torch.nn import functional

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export
from fissure.exporters.gradient import gradient_graph
from fissure.exporters.graph import backward_rules


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes = nn.Embedding(5, 3)
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=1),
            nn.BatchNorm2d(4),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 2, 3, groups=2),
            nn.Upsample(size=(9, 40), mode="bicubic", align_corners=True),
            nn.Upsample(scale_factor=(2, 1.5)),
            nn.Tanh(),
        )

    def forward(self, latent, target):
        return self.layers(latent + self.classes(target)[:, :, None, None])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, images):
        attention_output = functional.scaled_dot_product_attention(
            *self.project(self.norm(images)).chunk(3, -1)
        )
        return functional.gelu(attention_output)[:, :, 0].flatten(1)


def build_convolution_stack():
    return nn.Sequential(
        nn.Conv2d(3, 6, (3, 5), padding=(1, 4), dilation=(1, 2)),
        nn.SiLU(),
        nn.Conv2d(6, 4, 3, padding=3, groups=2),
        nn.Hardswish(),
        nn.Conv2d(4, 8, 3, padding=1, groups=2),
        nn.ReLU6(),
        nn.Conv2d(8, 8, 3, stride=(2, 3), groups=8),
        nn.ReLU(inplace=True),
    )


def build_pooling_stack():
    return nn.Sequential(
        nn.MaxPool2d(3, stride=1, padding=1),
        nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False),
        nn.AvgPool2d((2, 3), ceil_mode=True),
        nn.AdaptiveAvgPool2d((2, 5)),
    )


def assert_matches_autograd(session, module, inputs):
    first_input = inputs[0].clone().requires_grad_()
    output = module.eval()(first_input, *inputs[1:])
    weights = torch.randn_like(output)
    (gradient,) = torch.autograd.grad((output * weights).sum(), first_input)
    input_names = [port.name for port in session.get_inputs()]
    actual = session.run(
        None, dict(zip(input_names, (tensor.numpy() for tensor in (*inputs, weights)), strict=True))
    )
    for values, expected in zip(actual, (output.detach(), gradient), strict=True):
        assert expected.abs().max() > 1e-3
        np.testing.assert_allclose(values, expected, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("build", [build_convolution_stack, build_pooling_stack, Attention])
def test_gradient_graph_matches_autograd_and_uses_standard_operators(build):
    module = build()
    graph = gradient_graph(module, [torch.rand(1, 3, 6, 8)])
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    assert_matches_autograd(open_session(graph.SerializeToString()), module, [torch.tensor(PIXELS)])


def test_conditional_decoder_exports_and_remains_trainable():
    decoder = Decoder()
    graph = gradient_graph(decoder, [torch.randn(2, 3, 6, 8), torch.tensor([0, 4])], ["latent", "target"])

    assert all(submodule.training for submodule in decoder.modules())
    assert all(parameter.requires_grad for parameter in decoder.parameters())
    assert [port.name for port in graph.graph.input] == ["latent", "target", "weights"]
    assert [port.name for port in graph.graph.output] == ["output", "gradient"]
    inputs = [torch.tensor(PIXELS), torch.arange(7) % 5]
    assert_matches_autograd(open_session(graph.SerializeToString()), decoder, inputs)


def test_surrogate_export_returns_gradient_with_respect_to_pixels(tmp_path):
    layer = nn.Linear(144, 2)
    setup = Setup(mean=(0.5,), std=(0.25,), size=(6, 8))
    export(nn.Sequential(nn.Flatten(), layer), tmp_path / "s.onnx", setup, gradient=True)

    weights = np.random.default_rng(0).standard_normal((7, 2), np.float32)
    feed = {"pixels": PIXELS, "weights": weights}
    logits, gradient = open_session(tmp_path / "s.onnx").run(["logits", "gradient"], feed)
    weight_matrix, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
    np.testing.assert_allclose(logits, (PIXELS.reshape(7, -1) - 0.5) * 4 @ weight_matrix.T + bias, atol=1e-5)
    np.testing.assert_allclose(gradient.reshape(7, -1), weights @ weight_matrix * 4, atol=1e-5)
    assert read_exported_setup(tmp_path / "s.onnx")["size"] == [6, 8]


def test_incorrect_gradient_raises_input_error(monkeypatch):
    monkeypatch.setitem(
        backward_rules.DECOMPOSITIONS,
        torch.ops.aten.tanh_backward.default,
        lambda gradient, output: gradient * output,
    )
    with pytest.raises(InputError, match="gradient differs"):
        gradient_graph(nn.Tanh(), [torch.randn(2, 4)])


def test_gradient_export_rejects_non_torch_source(tmp_path):
    with pytest.raises(InputError, match="--gradient needs"):
        export(np.negative, tmp_path / "s.onnx", gradient=True)
