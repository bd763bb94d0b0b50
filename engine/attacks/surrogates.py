"""White-box surrogates of the victim, loaded as gradient graphs from `fissure export --gradient`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.linear_head import LinearHead
from fissure.engine.attacks.resizing import FULL_CROP, Bilinear, Crop
from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.core.errors import InputError
from fissure.engine.device.network import Network
from fissure.engine.model_setup import MAX_SIDE
from fissure.engine.victim.graph_inputs import get_declared_dims
from fissure.engine.victim.onnx_file import find_weights_directory, load_onnx

_KAPPA = 100
"""The hinge loss is constant once the margin is below -_KAPPA."""


class GradientGraph(NamedTuple):
    proto: onnx.ModelProto
    sha256: str
    shape: Shape
    class_count: int

    @classmethod
    def load(cls, path: Path) -> GradientGraph:
        proto, sha256 = load_onnx(path)
        input_dims = {value.name: get_declared_dims(value) or () for value in proto.graph.input}
        output_names = {value.name for value in proto.graph.output}
        if (set(input_dims), output_names) != ({"pixels", "weights"}, {"logits", "gradient"}):
            raise InputError(f"{path.name} is not a surrogate. Create one with `fissure export --gradient`.")
        if (len(input_dims["pixels"]), len(input_dims["weights"])) != (4, 2) or not all(
            0 < (size or 0) <= MAX_SIDE for size in input_dims["pixels"][1:]
        ):
            raise InputError(f"{path.name} has invalid input shapes: {list(input_dims.values())}.")
        channel_count, height, width = (size or 0 for size in input_dims["pixels"][1:])
        return cls(proto, sha256, (channel_count, height, width), input_dims["weights"][1] or 0)


class Surrogate:
    """A gradient graph that accepts images at the victim's size. `head` maps its logits to victim classes."""

    def __init__(self, path: Path, task: AttackContext, head: LinearHead | None = None) -> None:
        graph = GradientGraph.load(path)
        if graph.shape[0] != task.shape[0]:
            raise InputError(
                f"{path.name} takes {graph.shape[0]} channel(s), but the victim takes {task.shape[0]}."
            )
        if task.targeted and task.class_count is None:
            raise InputError(
                f"The victim's class count is unknown, so {path.name} cannot be used with --target. "
                "Give --classes."
            )
        self.sha256, self._input_size, self._head = graph.sha256, graph.shape[1:], head
        self.class_count = len(head.bias) if head else graph.class_count
        self.has_victim_classes = self.class_count == task.class_count
        self._network = Network(graph.proto.SerializeToString(), task.device, find_weights_directory(path))

    def __call__(
        self, images: Floats, weights: Floats, crop: Crop | None = None, *, unbatched: bool = False
    ) -> tuple[Floats, Floats]:
        """Return the logits of `crop` of `images`, and the gradient of `(logits * weights).sum()`.

        A caller that always has one image sets `unbatched`, so that a GPU does not pad the batch.
        """
        logits, gradient = self._run_graph(images, self._get_graph_weights(weights), crop, unbatched)
        return self._head(logits) if self._head else logits, gradient

    def sample_gradient(
        self, image: Floats, weights: Floats, weight_scale: float, crop: Crop, rng: np.random.Generator
    ) -> Floats:
        """Return the gradient for a random unit vector of weights, plus `weights` at norm `weight_scale`.

        The random vector weights the graph's own logits, which have a higher rank than the head's outputs.
        """
        graph_weights = self._get_graph_weights(weights)
        noise = rng.standard_normal(graph_weights.shape, np.float32)
        scale = weight_scale / (float(np.linalg.norm(graph_weights)) or 1)
        mixed_weights = noise / np.linalg.norm(noise) + np.float32(scale) * graph_weights
        return np.asarray(self._run_graph(image[None], mixed_weights, crop, unbatched=True)[1][0])

    def compute_logits(self, images: Floats) -> Floats:
        return self(images, np.zeros((len(images), self.class_count), np.float32))[0]

    def _get_graph_weights(self, weights: Floats) -> Floats:
        return self._head.apply_transpose(weights) if self._head else weights

    def _run_graph(
        self, images: Floats, weights: Floats, crop: Crop | None, unbatched: bool
    ) -> tuple[Floats, Floats]:
        resize = None
        if crop is not None or images.shape[2:] != self._input_size:
            resize = Bilinear(self._input_size, images.shape[2:], crop or FULL_CROP)
            images = resize(images)
        run_network = self._network.run if unbatched else self._network.run_rows
        logits, gradient = run_network({"pixels": images, "weights": weights}, ["logits", "gradient"])
        return logits, resize.apply_transpose(gradient) if resize else gradient


class Ensemble:
    def __init__(self, task: AttackContext, attack_name: str) -> None:
        if not task.surrogates:
            raise InputError(f"{attack_name} needs --surrogate FILE, made by `fissure export --gradient`.")
        self.members = [
            Surrogate(path, task, task.surrogate_heads.get(index))
            for index, path in enumerate(task.surrogates)
        ]
        self.targeted = task.targeted
        self.sha256 = hashlib.sha256("".join(member.sha256 for member in self.members).encode()).hexdigest()


class Margin:
    """One image's margin loss on each surrogate, against the victim's or the surrogate's runner-up class."""

    def __init__(self, ensemble: Ensemble, clean: Floats, reference_class: int) -> None:
        self._ensemble, self._clean, self._reference_class = ensemble, clean, reference_class
        self._logits: dict[int, Floats] = {}
        self._clean_predictions: dict[int, int] = {}

    def compute_weights(self, member_index: int, runner_up: int) -> Floats:
        """Return the loss as one weight per logit. If `runner_up` is -1, use the surrogate's runner-up."""
        member = self._ensemble.members[member_index]
        weights = np.zeros((1, member.class_count), np.float32)
        uses_surrogate_runner_up = not 0 <= runner_up < member.class_count or not member.has_victim_classes
        if uses_surrogate_runner_up and member_index not in self._logits:
            self._logits[member_index] = member.compute_logits(self._clean[None])[0]
            self._clean_predictions[member_index] = int(self._logits[member_index].argmax())
        reference_class = (
            self._reference_class if member.has_victim_classes else self._clean_predictions[member_index]
        )
        if uses_surrogate_runner_up:
            runner_up = int(
                np.where(
                    np.arange(member.class_count) == reference_class, -np.inf, self._logits[member_index]
                ).argmax()
            )
        weights[0, [reference_class, runner_up]] = (-1, 1) if self._ensemble.targeted else (1, -1)
        return weights

    def compute_gradient(
        self, member_index: int, image: Floats, weights: Floats, crop: Crop | None = None
    ) -> Floats:
        (self._logits[member_index],), (gradient,) = self._ensemble.members[member_index](
            image[None], weights, crop, unbatched=True
        )
        return np.asarray(gradient)


class Hinge:
    """The sum of the surrogates' hinge losses on a batch of images, over the steps of a gradient descent.

    A graph needs the runner-up class as an input, so each step uses that of the previous step, which saves
    a forward pass.
    """

    def __init__(self, ensemble: Ensemble, clean: Floats, reference_classes: Integers) -> None:
        self._ensemble = ensemble
        members = ensemble.members
        self._logits = [member.compute_logits(clean) for member in members]
        # For a surrogate with other classes, the reference class is its prediction on the clean image.
        self._reference_classes: Sequence[Integers] = [
            reference_classes if member.has_victim_classes else logits.argmax(axis=1)
            for member, logits in zip(members, self._logits, strict=True)
        ]

    def compute_gradient(self, images: Floats) -> Floats:
        total_gradient, row_indices = np.zeros_like(images), np.arange(len(images))
        loss_sign = -1 if self._ensemble.targeted else 1
        for member_index, (member, reference_classes) in enumerate(
            zip(self._ensemble.members, self._reference_classes, strict=True)
        ):
            other_logits = self._logits[member_index].copy()
            other_logits[row_indices, reference_classes] = -np.inf
            weights = np.zeros_like(other_logits)
            weights[row_indices, reference_classes], weights[row_indices, other_logits.argmax(axis=1)] = (
                loss_sign,
                -loss_sign,
            )
            self._logits[member_index], gradient = member(images, weights)
            is_active = (self._logits[member_index] * weights).sum(axis=1) > -_KAPPA
            total_gradient[is_active] += gradient[is_active]
        return total_gradient


def run_white_box_attack(
    ensemble: Ensemble, images: Floats, reference_classes: Integers, eps: float, method: str
) -> Floats:
    """Return perturbations in units of eps: 50 signed steps for `pgd`, one of size eps for `fgsm`."""
    step_count, step_size = (1, 1.0) if method == "fgsm" else (50, 0.16 if ensemble.targeted else 0.25)
    hinge, perturbation = Hinge(ensemble, images, reference_classes), np.zeros_like(images)
    for _ in range(step_count):
        gradient = hinge.compute_gradient((images + eps * perturbation).clip(0, 1))
        perturbation = (perturbation - step_size * np.sign(gradient)).clip(-1, 1)
    return perturbation
