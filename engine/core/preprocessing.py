"""Preprocessing: the affine transform from RGB pixels in [0, 1] to a network's input values."""

from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.arrays import Floats


@dataclass(frozen=True)
class Preprocessing:
    """`(pixels * scale - mean) / std`, with `mean` and `std` in the network's channel order."""

    name: str
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    def supports_channels(self, channel_count: int) -> bool:
        return {len(self.mean), len(self.std)} <= {1, channel_count}

    def swap_channels(self) -> Preprocessing:
        """Return the equivalent preprocessing for a network with the reverse channel order."""
        return replace(self, mean=self.mean[::-1], std=self.std[::-1], bgr=not self.bgr)

    def apply(self, images: Floats) -> Floats:
        pixels = images[:, ::-1] if self.bgr else images
        return np.asarray(
            (pixels * self.scale - to_channel_array(self.mean)) / to_channel_array(self.std), np.float32
        )

    def invert(self, values: Floats) -> Floats:
        pixels = np.asarray(
            (values * to_channel_array(self.std) + to_channel_array(self.mean)) / self.scale, np.float32
        )
        return pixels[:, ::-1] if self.bgr else pixels

    @property
    def flags(self) -> str:
        """The command-line flags that select this preprocessing."""
        preset = PRESETS.get(self.name)
        if preset is None:
            mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
            return f"--mean {mean} --std {std}" + (" --channels bgr" if self.bgr else "")
        channels_flag = f" --channels {'bgr' if self.bgr else 'rgb'}" if self.bgr != preset.bgr else ""
        return f"--preprocess {self.name}{channels_flag}"


def to_channel_array(values: tuple[float, ...]) -> Floats:
    return np.array(values, np.float32).reshape(1, -1, 1, 1)


PRESETS = {
    preprocessing.name: preprocessing
    for preprocessing in (
        Preprocessing("unit"),
        Preprocessing("byte", scale=255.0),
        Preprocessing("symmetric", mean=(0.5,), std=(0.5,)),
        Preprocessing("imagenet", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        Preprocessing("caffe", scale=255.0, mean=(104.0, 117.0, 123.0), bgr=True),
        Preprocessing("cifar10", mean=(0.4914, 0.4822, 0.4465), std=(0.2471, 0.2435, 0.2616)),
        Preprocessing("mnist", mean=(0.1307,), std=(0.3081,)),
        Preprocessing(
            "clip", mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
        ),
    )
}
UNIT = PRESETS["unit"]
