"""The encoder-decoders of TREMBA (its paper's Table 13) and AutoZOOM, for images of any size."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fissure.engine.core.arrays import Shape

_EMBEDDING_SIZE = 32


@dataclass(frozen=True)
class Layout:
    """The channels of each block, grouped by resolution."""

    encoder: tuple[tuple[int, ...], ...]
    """A max-pool follows each group. The last block's channels are the latent's."""
    decoder: tuple[tuple[int, ...], ...]
    """The last block of each group doubles the resolution."""


MNIST = Layout(((16, 32, 32), (32, 16, 2)), ((32, 32, 64), (64, 64, 16)))
CIFAR10 = Layout(((16, 32, 32), (32, 32, 8)), ((32, 32, 64), (64, 64, 16)))
IMAGENET = Layout(((16, 32), (64, 64), (128, 128), (32, 8)), ((32, 64), (128, 128), (128, 64), (32, 16)))


def select_layout(shape: Shape) -> Layout:
    channels, *size = shape
    if max(size) > 64:
        return IMAGENET
    return MNIST if channels == 1 and max(size) <= 32 else CIFAR10


class Block(nn.Module):
    """Convolution, ReLU, batch normalisation. A class `embedding` adds a scale and shift (FiLM)."""

    def __init__(
        self, in_channels: int, out_channels: int, conditional: bool, upsample: bool = False
    ) -> None:
        super().__init__()
        self.convolution: nn.Module = (
            nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
            if upsample
            else nn.Conv2d(in_channels, out_channels, 3, padding=1)
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.modulation = nn.Linear(_EMBEDDING_SIZE, 2 * out_channels) if conditional else None

    def forward(self, features: Tensor, embedding: Tensor | None) -> Tensor:
        output: Tensor = self.norm(self.convolution(features).relu())
        if self.modulation is not None:
            scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
            output = output * (1 + scale) + shift
        return output


def _create_class_embedding(targets: Sequence[int]) -> nn.Embedding | None:
    return nn.Embedding(max(targets) + 1, _EMBEDDING_SIZE) if len(targets) > 1 else None


class Encoder(nn.Module):
    def __init__(self, channels: int, groups: Sequence[Sequence[int]], targets: Sequence[int]) -> None:
        super().__init__()
        self.embedding = _create_class_embedding(targets)
        self.layers = nn.ModuleList()
        for group in groups:
            for out_channels in group:
                self.layers.append(Block(channels, out_channels, self.embedding is not None))
                channels = out_channels
            self.layers.append(nn.MaxPool2d(2, ceil_mode=True))

    def forward(self, pixels: Tensor, target: Tensor | None = None) -> Tensor:
        embedding = self.embedding and self.embedding(target)
        for layer in self.layers:
            pixels = layer(pixels, embedding) if isinstance(layer, Block) else layer(pixels)
        return pixels


class Decoder(nn.Module):
    def __init__(
        self, channels: int, groups: Sequence[Sequence[int]], targets: Sequence[int], shape: Shape
    ) -> None:
        super().__init__()
        self.size = shape[1:]
        self.embedding = _create_class_embedding(targets)
        self.blocks = nn.ModuleList()
        for group in groups:
            for index, out_channels in enumerate(group, start=1):
                self.blocks.append(
                    Block(channels, out_channels, self.embedding is not None, index == len(group))
                )
                channels = out_channels
        self.head = nn.Conv2d(channels, shape[0], 1)

    def forward(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        return self.compute_preactivation(latent, target).tanh()

    def compute_preactivation(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        embedding = self.embedding and self.embedding(target)
        for block in self.blocks:
            latent = block(latent, embedding)
        return crop_images(self.head(latent), self.size)


def crop_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Crop to `size`. Pooling rounds odd sizes up, so a decoded image may be larger."""
    height, width = size
    return images[:, :, :height, :width]


class TrembaGenerator(nn.Module):
    """Maps pixels to a perturbation in [-1, 1]. With several targets, it is conditioned on the class."""

    def __init__(self, shape: Shape, targets: Sequence[int] = (), width: float = 1.0) -> None:
        """`width` multiplies the channel count of every block except the latent block."""
        super().__init__()
        layout = select_layout(shape)
        encoder, decoder = (
            [[max(round(channels * width), 1) for channels in group] for group in groups]
            for groups in (layout.encoder, layout.decoder)
        )
        latent_channels = encoder[-1][-1] = layout.encoder[-1][-1]
        self.encoder = Encoder(shape[0], encoder, targets)
        self.decoder = Decoder(latent_channels, decoder, targets, shape)

    def forward(self, pixels: Tensor, target: Tensor | None = None) -> Tensor:
        return self.compute_preactivation(pixels, target).tanh()

    def compute_preactivation(self, pixels: Tensor, target: Tensor | None = None) -> Tensor:
        """The input of the final tanh, in float32: in bfloat16, tanh's gradient is 0 beyond about 3.5."""
        latent = self.encoder(pixels, target)
        return crop_images(self.decoder.compute_preactivation(latent, target), pixels.shape[2:]).float()


class _Crop(nn.Module):
    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return crop_images(images, self.size)


class Autoencoder(nn.Module):
    """AutoZOOM's autoencoder: reconstructs `pixels - 0.5` through a lower-resolution latent."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, *size = shape
        stage_count = {MNIST: 1, CIFAR10: 2, IMAGENET: 3}[select_layout(shape)]
        self.encoder, self.decoder = nn.Sequential(), nn.Sequential()
        for in_channels in [channels] + [16] * (stage_count - 1):
            self.encoder.extend(
                [nn.Conv2d(in_channels, 16, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2, ceil_mode=True)]
            )
            # Without biases, the attack's initial latent of 0 decodes to a zero perturbation.
            self.decoder.extend(
                [nn.Conv2d(in_channels, 16, 3, padding=1, bias=False), nn.Tanh(), nn.Upsample(None, 2)]
            )
        self.encoder.append(nn.Conv2d(16, channels, 3, padding=1))
        self.decoder.extend([nn.Conv2d(16, channels, 3, padding=1, bias=False), _Crop(size)])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decoder(self.encoder(pixels))  # type: ignore[no-any-return]
