"""AdvFlow's normalising flow, from FrEIA's invertible blocks."""

from functools import partial

import torch
from FrEIA.framework import SequenceINN
from FrEIA.modules import Fixed1x1Conv, GLOWCouplingBlock, IRevNetDownsampling
from torch import Tensor, nn

_CLAMP = 1.5
_MEAN, _STD = 0.5, 0.25


def _build_subnet(in_channels: int, out_channels: int, width: int, kernel: int | None) -> nn.Module:
    layer = partial(nn.Conv2d, kernel_size=kernel, padding="same") if kernel else nn.Linear
    output_layer = layer(width, out_channels)
    for parameter in output_layer.parameters():  # so that the flow is initially a rotation
        nn.init.zeros_(parameter)
    return nn.Sequential(layer(in_channels, width), nn.LeakyReLU(0.1), output_layer)


class Flow(nn.Module):
    """Convolutional couplings at two scales, then dense couplings on 1/4 of the values. H and W are even."""

    def __init__(self, shape: tuple[int, int, int], width: int) -> None:
        super().__init__()
        self.channels = channels = shape[0]
        self.local, self.dense = SequenceINN(*shape), SequenceINN(channels * shape[1] * shape[2] // 4)

        def append_coupling(network: SequenceINN, kernel: int | None) -> None:
            subnet = partial(_build_subnet, width=width, kernel=kernel)
            network.append(GLOWCouplingBlock, subnet_constructor=subnet, clamp=_CLAMP)

        for _ in range(4 if channels > 1 else 0):  # a coupling layer needs 2 or more channels to split
            append_coupling(self.local, 3)
        self.local.append(IRevNetDownsampling)
        for index in range(6):
            self.local.append(Fixed1x1Conv, M=torch.linalg.qr(torch.randn(4 * channels, 4 * channels))[0])
            append_coupling(self.local, 1 if index % 2 else 3)
            append_coupling(self.dense, None)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the mean negative log-likelihood per value, in nats, up to a constant."""
        latent, log_determinant = self.local((pixels - _MEAN) / _STD)
        latent, dense_log_determinant = self._apply_dense_couplings(latent, rev=False)
        losses: Tensor = latent.square().sum((1, 2, 3)) / 2 - log_determinant - dense_log_determinant
        return losses.mean() / pixels[0].numel()

    def _apply_dense_couplings(self, latent: Tensor, rev: bool) -> tuple[Tensor, Tensor]:
        dense_channels, other_channels = latent[:, : self.channels], latent[:, self.channels :]
        dense_output, log_determinant = self.dense(dense_channels.flatten(1), rev=rev)
        return torch.cat(
            [dense_output.reshape(-1, *dense_channels.shape[1:]), other_channels], 1
        ), log_determinant

    def encode(self, pixels: Tensor) -> Tensor:
        return self._apply_dense_couplings(self.local((pixels - _MEAN) / _STD)[0], rev=False)[0]

    def decode(self, latent: Tensor) -> Tensor:
        standardised_pixels: Tensor = self.local(self._apply_dense_couplings(latent, rev=True)[0], rev=True)[
            0
        ]
        return standardised_pixels * _STD + _MEAN

    @property
    def encoder(self) -> nn.Module:
        return _FlowMethod(self, "encode")

    @property
    def decoder(self) -> nn.Module:
        return _FlowMethod(self, "decode")


class _FlowMethod(nn.Module):
    def __init__(self, flow: Flow, method: str) -> None:
        super().__init__()
        self.flow, self.method = flow, method
        self.train(flow.training)

    def forward(self, values: Tensor) -> Tensor:
        output: Tensor = getattr(self.flow, self.method)(values)
        return output
