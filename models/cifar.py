"""CIFAR-10 ResNets (He et al. 2016) and ResNeXts (Xie et al. 2017), at the papers' sizes and smaller."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fissure.engine.model_setup import Setup

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


def _build_basic_branch(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return nn.Sequential(
        _build_conv_norm(in_channels, out_channels, 3, stride),
        nn.ReLU(inplace=True),
        _build_conv_norm(out_channels, out_channels, 3),
    )


def _build_grouped_branch(
    in_channels: int, out_channels: int, stride: int, cardinality: int, expansion: float
) -> nn.Module:
    inner_channels = round(out_channels * expansion)
    return nn.Sequential(
        _build_conv_norm(in_channels, inner_channels, 1),
        nn.ReLU(inplace=True),
        _build_conv_norm(inner_channels, inner_channels, 3, stride, cardinality),
        nn.ReLU(inplace=True),
        _build_conv_norm(inner_channels, out_channels, 1),
    )


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = (
            nn.Identity()
            if (in_channels, stride) == (out_channels, 1)
            else _build_conv_norm(in_channels, out_channels, 1, stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.branch(features) + self.shortcut(features)
        return output.relu_()


class _ResidualNetwork(nn.Sequential):
    """A stem, then `blocks[i]` blocks of `widths[i]` channels. Each later stage halves the resolution."""

    input_shape = (3, 32, 32)
    fissure_setup = Setup(preprocess="unit", class_names=CLASSES)

    def __init__(
        self,
        branch: Callable[[int, int, int], nn.Module],
        stem_channels: int,
        widths: Sequence[int],
        blocks: Sequence[int],
    ) -> None:
        super().__init__(_build_conv_norm(3, stem_channels, 3), nn.ReLU(inplace=True))
        in_channels = stem_channels
        for stage, (width, block_count) in enumerate(zip(widths, blocks, strict=True)):
            for block in range(block_count):
                stride = 2 if stage and not block else 1
                self.append(_Residual(branch(in_channels, width, stride), in_channels, width, stride))
                in_channels = width
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, len(CLASSES))])


def resnet(blocks: Sequence[int], width: int) -> nn.Module:
    return _ResidualNetwork(
        _build_basic_branch, width, [width << stage for stage in range(len(blocks))], blocks
    )


def resnext(depth: int, cardinality: int, widen: int, width: int = 64) -> nn.Module:
    """The first stage has `width * widen` channels, and `cardinality` groups of `width` inside its blocks."""
    if depth < 11 or (depth - 2) % 9:
        raise ValueError(f"depth must be 9n + 2, such as 11, 20 or 29, got {depth}.")
    branch = partial(_build_grouped_branch, cardinality=cardinality, expansion=cardinality / widen)
    widths = [width * widen << stage for stage in range(3)]
    return _ResidualNetwork(branch, width, widths, [(depth - 2) // 9] * 3)


def resnet10() -> nn.Module:
    """A reduced network, for adversarial training on one CPU core."""
    return resnet((1, 1, 1, 1), width=16)


def resnet18() -> nn.Module:
    """The surrogate for the Energy Attack paper's robust basis."""
    return resnet((2, 2, 2, 2), width=64)


def resnet34() -> nn.Module:
    """The surrogate for the Energy Attack paper's non-robust basis."""
    return resnet((3, 4, 6, 3), width=64)


def resnext11() -> nn.Module:
    """A reduced network, for adversarial training on one CPU core."""
    return resnext(11, cardinality=2, widen=4, width=8)


def resnext20() -> nn.Module:
    """The TREMBA paper's defended victim."""
    return resnext(20, cardinality=8, widen=4)


class _ShallowNetwork(nn.Sequential):
    input_shape = (3, 32, 32)
    fissure_setup = Setup(preprocess="unit", class_names=CLASSES)


def convnet() -> nn.Module:
    """A three-convolution surrogate. Adversarial training takes minutes on one CPU core."""
    return _ShallowNetwork(
        *(
            _build_conv_norm(3, 16, 3, 2),
            nn.ReLU(),
            _build_conv_norm(16, 32, 3, 2),
            nn.ReLU(),
            _build_conv_norm(32, 32, 3),
            nn.ReLU(),
        ),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, len(CLASSES))),
    )
