"""Five-class victims: an ImageNet backbone with a new head, and the images of those classes."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import center_crop, resize

from bench.common import WORK
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export

BACKBONES = {
    "resnet18": "resnet18.tv_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "densenet121": "densenet121.tv_in1k",
}
INPUT_SIDE = 224
# ImageNet class indices per coarse class.
CLASS_GROUPS = {
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "mammal": [*range(101, 107), *range(147, 300), *range(330, 389)],
    "invertebrate": [*range(69, 80), *range(107, 127), *range(300, 330)],
    "vehicle": [
        403, 404, 405, 407, 408, 436, 444, 466, 468, 472, 484, 510, 511, 547, 554, 555, 561, 565, 569, 573,
        575, 576, 586, 595, 603, 609, 625, 627, 628, 654, 656, 661, 665, 670, 671, 675, 705, 717, 724, 734,
        751, 757, 779, 780, 802, 803, 814, 817, 820, 829, 833, 847, 864, 866, 867, 871, 874, 895, 914,
    ],
    "food": [*range(924, 970)],
}  # fmt: skip
_GROUP_INDICES = {member: index for index, members in enumerate(CLASS_GROUPS.values()) for member in members}
_WEIGHT_DECAY = 1e-3


class _Normalisation(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(config[key]).view(3, 1, 1)) for key in ("mean", "std"))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels - self.mean) / self.std


def load_photos(directory: Path, labels_path: Path) -> dict[str, Any]:
    """Return the images whose class is in a group, as NHWC uint8 `data` at the input size, and `labels`."""
    with labels_path.open(newline="") as file:
        label_rows = [row for row in csv.DictReader(file) if int(row["label"]) in _GROUP_INDICES]
    images = (Image.open(directory / row["image"]).convert("RGB") for row in label_rows)
    return {
        "data": np.stack(
            [
                center_crop(resize(image, INPUT_SIDE, InterpolationMode.BICUBIC), INPUT_SIDE)
                for image in images
            ]
        ),
        "labels": np.array([_GROUP_INDICES[int(row["label"])] for row in label_rows]),
    }


def load_network(name: str, data_directory: Path) -> nn.Module:
    """Return the victim, which takes NCHW pixels in [0, 1]. Its head is trained on the first call."""
    backbone: Any = timm.create_model(BACKBONES[name], pretrained=True, num_classes=0)
    feature_extractor = nn.Sequential(_Normalisation(backbone.pretrained_cfg), backbone).eval()
    head, head_path = nn.Linear(backbone.num_features, len(CLASS_GROUPS)), WORK / f"fine-tuned-{name}.head.pt"
    if not head_path.exists():
        _train_head(feature_extractor, head, data_directory / "imagenet-train")
        WORK.mkdir(exist_ok=True)
        torch.save(head.state_dict(), head_path)
    head.load_state_dict(torch.load(head_path))
    return nn.Sequential(feature_extractor, head).eval().requires_grad_(False)


def _train_head(feature_extractor: nn.Module, head: nn.Linear, directory: Path) -> None:
    """Fit `head` by logistic regression. The loss is convex, so initialisation has no effect."""
    dataset = load_photos(directory / "images", directory / "labels.csv")
    with torch.no_grad():
        batches = torch.tensor(dataset["data"]).permute(0, 3, 1, 2).split(16)
        inputs = torch.cat([feature_extractor(batch / 255) for batch in batches])
    nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(head(inputs), torch.tensor(dataset["labels"]))
        loss = loss + _WEIGHT_DECAY * head.weight.square().sum()
        loss.backward()
        return loss

    optimiser.step(compute_loss)


def export_victim(name: str, data_directory: Path) -> Path:
    path = WORK / f"fine-tuned-{name}.onnx"
    if not path.exists():
        setup = Setup(preprocess="unit", size=(INPUT_SIDE, INPUT_SIDE), class_names=tuple(CLASS_GROUPS))
        export(load_network(name, data_directory), path, setup)
    return path
