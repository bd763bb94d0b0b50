"""Evaluate the outputs of bench/train.sh on the tuning images.

For classifiers, print the clean and PGD accuracy. For generators, print the success rate of the initial
perturbation on correctly classified images, before any search.
"""

from pathlib import Path

import numpy as np
import torch

from bench.common import WORK, create_argument_parser
from fissure.engine.generator import Generator
from fissure.exporters.classifier import run_pgd
from fissure.exporters.graph.agreement import open_session, run_session
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.surrogates import load_surrogate

ARTEFACT_DIRECTORY = Path(__file__).parents[2] / "models/artefacts"
TUNING_ROWS = slice(1000, 2000)
CLASSIFIERS = {
    "lenet": "mnist:lenet",
    "convnet1-star": "mnist:convnet1",
    "convnet1": "mnist:convnet1",
    "convnet2": "mnist:convnet2",
    "fcnet": "mnist:fcnet",
    "resnet": "cifar:resnet10",
    "resnet-adv": "cifar:resnet10",
    "resnext-adv": "cifar:resnext11",
}
IMAGENET_VICTIMS = ["timm:resnet34.tv_in1k", "timm:densenet121.tv_in1k", "timm:mobilenetv2_100.ra_in1k"]
VICTIMS = {
    ARTEFACT_DIRECTORY / "tremba-mnist.npz": ["convnet1-star", "convnet1", "convnet2", "fcnet"],
    ARTEFACT_DIRECTORY / "tremba-cifar10.npz": ["resnet-adv", "resnet", "resnext-adv"],
    ARTEFACT_DIRECTORY / "tremba-imagenet.npz": IMAGENET_VICTIMS,
    WORK / "imagenet-untrained.npz": IMAGENET_VICTIMS,
    WORK / "imagenet-target0.npz": IMAGENET_VICTIMS,
}


def load_model_and_data(name, directory):
    """Return the network, and its tuning images and labels."""
    is_local_model = name in CLASSIFIERS
    surrogate = load_surrogate(
        f"fissure.models.{CLASSIFIERS[name]}={WORK / name}.safetensors" if is_local_model else name
    )
    if is_local_model:
        archive = np.load(
            directory / ("mnist_test.npz" if "mnist" in CLASSIFIERS[name] else "cifar10_test.npz")
        )
        data = TrainingData(archive["x"][TUNING_ROWS], archive["y"][TUNING_ROWS])
    else:
        data = TrainingData(directory / "nips17/tune", directory / "nips17/tune.csv")
    model = surrogate.model
    images = TrainingSet(data, model.shape, model.setup, surrogate.classes, seed=0)
    return model.module, *images.load_batch(np.arange(len(images)), torch.device("cpu"))


def predict_classes(module, pixels):
    return torch.cat([module(batch).argmax(1) for batch in pixels.split(10)])


def main() -> None:
    directory = create_argument_parser(__doc__).parse_args().data
    torch.manual_seed(0)
    for name in CLASSIFIERS:
        module, pixels, labels = load_model_and_data(name, directory)
        line = f"{name}: accuracy {(predict_classes(module, pixels) == labels).float().mean():.1%}"
        if name.endswith("-adv"):
            adversarial = run_pgd(module, pixels, labels, 8 / 255, steps=20)
            line += (
                f", under 20 PGD steps {(predict_classes(module, adversarial) == labels).float().mean():.1%}"
            )
        print(line)
    for path, victims in VICTIMS.items():
        generator = Generator.load(path)
        encoder, decoder = open_session(generator.encoder), open_session(generator.decoder)
        for name in victims:
            module, pixels, labels = load_model_and_data(name, directory)
            is_correct = predict_classes(module, pixels) == labels
            pixels, labels = pixels[is_correct], labels[is_correct]
            perturbations = [
                run_session(decoder, *run_session(encoder, batch.numpy()))[0] for batch in pixels.split(10)
            ]
            predictions = predict_classes(
                module, (pixels + generator.eps * torch.from_numpy(np.concatenate(perturbations))).clamp(0, 1)
            )
            is_fooled = predictions == generator.targets[0] if generator.targets else predictions != labels
            print(f"{path.stem} on {name}: fools {is_fooled.float().mean():.1%} of {len(labels)}")


if __name__ == "__main__":
    main()
