"""Time other libraries' Square Attack through their public APIs. speed.py runs this in their environment."""

import argparse
import contextlib
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch


class TimeLimitError(Exception):
    pass


class CountingModel(torch.nn.Module):
    """Counts input rows from the second call on, and raises TimeLimitError after `seconds`."""

    def __init__(self, model: torch.nn.Module, variant: str, seconds: float) -> None:
        """`variant` is default, channels_last, or float16, which uses channels_last too."""
        super().__init__()
        self.format = torch.contiguous_format if variant == "default" else torch.channels_last
        self.use_float16 = variant == "float16"
        self.model, self.seconds = model.to(memory_format=self.format), seconds
        self.call_count = self.row_count = 0
        self.start_time = self.elapsed_seconds = 0.0

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.call_count += 1
        if self.call_count <= 2:
            self.start_time, self.row_count = time.perf_counter(), 0
        self.elapsed_seconds = time.perf_counter() - self.start_time
        if self.elapsed_seconds > self.seconds:
            raise TimeLimitError
        self.row_count += len(images)
        with torch.autocast(images.device.type, torch.float16, enabled=self.use_float16):
            return self.model(images.contiguous(memory_format=self.format)).float()


class OnnxModule(torch.nn.Module):
    def __init__(self, path: str) -> None:
        import onnxruntime

        super().__init__()
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.session.run(None, {"pixels": images.numpy()})[0])


def load_network(name: str) -> torch.nn.Module:
    """Load an ONNX file, the pretrained ResNet-18, or a randomly initialised LeNet for timing."""
    if name.endswith(".onnx"):
        return OnnxModule(name)
    if name == "lenet":
        with mock.patch.dict(sys.modules, {"fissure.engine.model_setup": mock.Mock()}):
            return runpy.run_path(str(Path(__file__).parents[2] / "models" / "mnist.py"))["lenet"]()
    import timm
    from torchvision.transforms import Normalize

    model = timm.create_model("resnet18.tv_in1k", pretrained=True)
    return torch.nn.Sequential(Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), model)


def run_peer_attack(
    peer: str, model: CountingModel, images: torch.Tensor, labels: torch.Tensor, eps: float, class_count: int,
    budget: int = 5000,
) -> torch.Tensor:  # fmt: skip
    if peer == "autoattack":
        from pyautoattack.square import SquareAttack

        return SquareAttack(model, n_queries=budget, eps=eps, device=images.device).perturb(images, labels)
    if peer == "torchattacks":
        from torchattacks import Square

        return Square(model, eps=eps, n_queries=budget)(images, labels)
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    device = "gpu" if images.is_cuda else "cpu"
    loss, shape = torch.nn.CrossEntropyLoss(), tuple(images.shape[1:])
    classifier = PyTorchClassifier(model, loss, shape, class_count, clip_values=(0, 1), device_type=device)
    attack = SquareAttack(classifier, eps=eps, max_iter=budget, batch_size=len(images), verbose=False)
    return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["lenet", "resnet18"])
    parser.add_argument("images", type=Path, help="an .npy file of float32 NCHW pixels")
    parser.add_argument("device")
    parser.add_argument("eps", type=float)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = load_network(args.model).eval().requires_grad_(False).to(args.device)
    images = torch.from_numpy(np.load(args.images)).to(args.device)
    scores = model(images)
    print("ready", flush=True)
    # One request line per timing, so that speed.py can interleave timings without restarting.
    for line in sys.stdin:
        peer, variant, batch_size, seconds = line.split()
        counting_model = CountingModel(model, variant, float(seconds)).eval()
        with contextlib.suppress(TimeLimitError), contextlib.redirect_stdout(sys.stderr):
            run_peer_attack(
                peer,
                counting_model,
                images[: int(batch_size)],
                scores[: int(batch_size)].argmax(1),
                args.eps,
                scores.shape[1],
            )
        print(counting_model.row_count / counting_model.elapsed_seconds, flush=True)


if __name__ == "__main__":
    main()
