import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.classifier import prepare_classifier, run_pgd
from fissure.exporters.loaders.torch_model import load_torch
from fissure.exporters.training.augmentation import Augmentation, zoom_randomly
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.loop import Schedule

SETUP = Setup(preprocess="unit", size=(4, 4))
CPU = torch.device("cpu")


def create_brightness_dataset(image_count=40):
    labels = np.arange(image_count) % 2
    noise = np.random.default_rng(0).integers(0, 100, (image_count, 4, 4, 3))
    return TrainingData((noise + 150 * labels[:, None, None, None]).astype(np.uint8), labels)


class InterruptibleNetwork(nn.Sequential):
    """Has running statistics and dropout, and raises KeyboardInterrupt after `remaining_steps` steps."""

    def __init__(self, remaining_steps=np.inf):
        torch.manual_seed(0)
        super().__init__(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(0.2), nn.Linear(48, 2))
        self.remaining_steps = remaining_steps

    def forward(self, pixels):
        self.remaining_steps -= self.training
        if self.remaining_steps < 0:
            raise KeyboardInterrupt
        return super().forward(pixels)


def train_classifier(network, output_path, schedule, data=None, **options):
    prepare_classifier(
        network,
        data or create_brightness_dataset(),
        output_path,
        schedule,
        setup=SETUP,
        device="cpu",
        **options,
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("mnist:lenet", 61_706),
        ("mnist:convnet1", 236_618),
        ("mnist:convnet2", 178_714),
        ("mnist:fcnet", 407_050),
        ("cifar:resnet18", 11_173_962),
        ("cifar:resnet34", 21_282_122),
    ],
)
def test_networks_have_expected_parameter_counts(name, parameters):
    model = load_torch(f"fissure.models.{name}")
    assert sum(map(torch.numel, model.module.parameters())) == parameters


def test_resnext20_matches_paper_depth_and_groups():
    network = load_torch("fissure.models.cifar:resnext20").module
    grouped_layers = [layer for layer in network.modules() if getattr(layer, "groups", 1) == 8]
    assert [layer.out_channels for layer in grouped_layers] == [512, 512, 1024, 1024, 2048, 2048]


@pytest.mark.parametrize("options", [{}, {"optimiser": "sgd"}, {"bf16": True}])
def test_classifier_converges_and_saved_weights_load(tmp_path, options):
    output_path = tmp_path / "net.safetensors"
    train_classifier(
        InterruptibleNetwork(), output_path, Schedule(6, batch_size=10, learning_rate=0.03, **options)
    )
    module = load_torch(InterruptibleNetwork(), SETUP, output_path).module
    logits = module(torch.tensor([0.2, 0.8]).reshape(2, 1, 1, 1).expand(2, 3, 4, 4))
    assert logits.softmax(1).diagonal().min() > 0.95
    assert list(tmp_path.iterdir()) == [output_path]


def test_pgd_reaches_optimal_vertex_for_linear_model():
    torch.manual_seed(0)
    network, pixels = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(3, 3, 4, 4)
    ascent_direction = (network[1].weight[1] - network[1].weight[0]).sign().reshape(3, 4, 4)
    adversarial = run_pgd(network, pixels, torch.zeros(3, dtype=torch.long), eps=0.1, steps=4)
    torch.testing.assert_close(adversarial, (pixels + 0.1 * ascent_direction).clamp(0, 1))


def test_adversarial_training_ignores_non_robust_features(tmp_path):
    labels = np.arange(200) % 2
    images = np.broadcast_to(120 + 16 * labels[:, None, None, None], (200, 4, 4, 3)).astype(np.uint8)
    images[:, 0, 0, 0] = 255 * labels
    data = TrainingData(images, labels)
    pixels, true_labels = TrainingSet(data, (3, 4, 4), SETUP, 2, 0).load_batch(np.arange(2), CPU)
    robust_counts = []
    for eps in (0, 0.2):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
        train_classifier(
            network, tmp_path / "n.safetensors", Schedule(10, 20, 0.05), data, eps=eps, pgd_steps=2
        )
        robust_counts.append(
            int((network(run_pgd(network, pixels, true_labels, 0.2, 5)).argmax(1) == true_labels).sum())
        )
    assert robust_counts[0] < robust_counts[1] == 2


@pytest.fixture
def interrupted_run(tmp_path, monkeypatch):
    """The output path, schedule and options of a run interrupted during its second epoch."""
    monkeypatch.setattr("fissure.exporters.training.loop.CHECKPOINT_SECONDS", 0)
    output_path, schedule = tmp_path / "resumed.safetensors", Schedule(3, batch_size=10, seed=3)
    options = {"eps": 0.1, "pgd_steps": 1, "augmentation": Augmentation(flip=True, shift=1)}
    with pytest.raises(KeyboardInterrupt):
        train_classifier(InterruptibleNetwork(remaining_steps=6), output_path, schedule, **options)
    return output_path, schedule, options


def test_resumed_run_matches_uninterrupted_run_without_repeating_steps(tmp_path, interrupted_run):
    output_path, schedule, options = interrupted_run
    train_classifier(InterruptibleNetwork(remaining_steps=6), output_path, schedule, **options)
    train_classifier(InterruptibleNetwork(), tmp_path / "uninterrupted.safetensors", schedule, **options)
    torch.testing.assert_close(
        load_file(output_path), load_file(tmp_path / "uninterrupted.safetensors"), rtol=0, atol=0
    )


def test_mismatched_or_truncated_checkpoint_is_rejected(tmp_path, interrupted_run):
    output_path, schedule, options = interrupted_run
    (checkpoint,) = tmp_path.iterdir()
    original_bytes = checkpoint.read_bytes()
    with pytest.raises(InputError, match=r"other settings \(epochs\)"):
        train_classifier(InterruptibleNetwork(), output_path, Schedule(4, batch_size=10, seed=3), **options)
    data = create_brightness_dataset()
    with pytest.raises(InputError, match=r"other settings \(data\)"):
        train_classifier(
            InterruptibleNetwork(),
            output_path,
            schedule,
            TrainingData(255 - data.images, data.labels),
            **options,
        )
    assert checkpoint.read_bytes() == original_bytes
    checkpoint.write_bytes(original_bytes[:200])
    with pytest.raises(InputError, match=r"Cannot resume.*Delete it"):
        train_classifier(InterruptibleNetwork(), output_path, schedule, **options)


def test_older_checkpoint_resumes_unless_newer_options_are_enabled(interrupted_run, capsys):
    output_path, schedule, options = interrupted_run
    (checkpoint,) = output_path.parent.iterdir()
    state = torch.load(checkpoint)
    settings = json.loads(state["settings"])
    for name in ("max_gradient_norm", "zoom", "brightness"):
        del settings[name]
    torch.save(state | {"settings": json.dumps(settings)}, checkpoint)
    with pytest.raises(InputError, match=r"other settings \(max_gradient_norm\)"):
        train_classifier(
            InterruptibleNetwork(),
            output_path,
            Schedule(3, batch_size=10, seed=3, max_gradient_norm=1),
            **options,
        )
    train_classifier(InterruptibleNetwork(), output_path, schedule, **options)
    assert "Resuming at step 6 of 12" in capsys.readouterr().err


def test_max_gradient_norm_bounds_step_size(tmp_path):
    network, flatten = InterruptibleNetwork(), nn.utils.parameters_to_vector
    initial_weights = flatten(network.parameters()).clone()
    train_classifier(network, tmp_path / "n.safetensors", Schedule(1, 40, 1.0, "sgd", max_gradient_norm=0.01))
    # Nesterov's first step is (1 + momentum) times the gradient.
    assert (flatten(network.parameters()) - initial_weights).norm().item() == pytest.approx(0.019, rel=1e-3)


def test_sgd_learning_rate_halves_every_50_of_500_epochs():
    schedule = Schedule(500, learning_rate=0.01, optimiser="sgd")
    assert [schedule.get_learning_rate(epoch / 500) for epoch in (0, 49, 50, 100)] == [
        0.01,
        0.01,
        0.005,
        0.0025,
    ]


def test_corrupt_image_is_reported_once_and_replaced_with_next_sample(tmp_path, capsys):
    for label, name in [(0, "a"), (0, "b"), (1, "c")]:
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.new("L", (9, 6), 255 * label).save(tmp_path / str(label) / f"{name}.png")
    (tmp_path / "0" / "b.png").write_bytes(b"not an image")
    images = TrainingSet(TrainingData(tmp_path), (3, 4, 4), SETUP, 2, 0)
    pixels, labels = images.load_batch(np.array([0, 1, 2, 1]), CPU)
    assert labels.tolist() == pixels.mean((1, 2, 3)).tolist() == [0, 1, 1, 1]
    assert capsys.readouterr().err.count("b.png") == 1


def test_limit_samples_from_entire_dataset():
    images = np.arange(100, dtype=np.uint8).repeat(16).reshape(100, 4, 4, 1)
    dataset = TrainingSet(TrainingData(images, np.arange(100), limit=10), (1, 4, 4), SETUP, 100, 0)
    pixels, labels = dataset.load_batch(np.arange(len(dataset)), CPU)
    assert (255 * pixels[:, 0, 0, 0]).round().tolist() == labels.tolist()
    assert len(set(labels.tolist())) == 10 and labels.max() > 50


def test_zoom_scales_each_axis_of_each_image_within_its_range():
    torch.manual_seed(0)
    ramps = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(30.0), indexing="ij"))
    pixels = ramps.expand(300, 2, 20, 30)
    torch.testing.assert_close(zoom_randomly(pixels, 1, 1), pixels)
    zoomed_pixels = Augmentation(zoom=True)(pixels)
    heights, widths = (zoomed_pixels[:, :, 11, 16] - zoomed_pixels[:, :, 10, 15]).T
    scales, aspect_ratios = (heights * widths).sqrt(), heights / widths
    assert [scales.min().item(), scales.max().item()] == pytest.approx([0.6, 1.15], abs=0.02)
    assert [aspect_ratios.min().item(), aspect_ratios.max().item()] == pytest.approx([0.8, 1.25], abs=0.02)


def test_brightness_scales_each_image_and_keeps_pixels_valid():
    torch.manual_seed(0)
    augmented_pixels = Augmentation(brightness=0.2)(torch.tensor([0.5, 1]).expand(300, 1, 1, 2))
    assert augmented_pixels.amin((0, 1, 2)).tolist() == pytest.approx([0.4, 0.8], abs=0.01)
    assert augmented_pixels.amax((0, 1, 2)).tolist() == pytest.approx([0.6, 1], abs=0.01)


def test_augmentation_shifts_and_flips_each_image_independently():
    torch.manual_seed(0)
    pixels = torch.zeros(300, 1, 9, 9)
    pixels[:, :, 4, 2] = 1
    coordinates = Augmentation(flip=True, shift=1)(pixels).nonzero()[:, 2:].tolist()
    assert set(map(tuple, coordinates)) == {
        (row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)
    }


@pytest.mark.parametrize(
    ("out", "labels", "message"),
    [
        ("net.onnx", [0, 1], "must end in .safetensors"),
        ("file/net.safetensors", [0, 1], "Cannot write"),
        ("net.safetensors", None, "needs labelled images"),
        ("net.safetensors", [1, 2], "--label-offset"),
    ],
)
def test_invalid_options_raise_before_training(tmp_path, out, labels, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        train_classifier(
            InterruptibleNetwork(remaining_steps=0),
            tmp_path / out,
            Schedule(1),
            TrainingData(create_brightness_dataset(2).images, labels),
        )


def test_diverged_training_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="Lower --learning-rate"):
        train_classifier(
            InterruptibleNetwork(),
            tmp_path / "net.safetensors",
            Schedule(3, 10, learning_rate=1e30, optimiser="sgd"),
        )
    assert not list(tmp_path.iterdir())


def test_surrogate_infers_label_offset_or_rejects_labels():
    labels = np.arange(60) % 3
    images = np.tile(255 * np.eye(3, dtype=np.uint8)[labels][:, None, None], (1, 4, 4, 1))

    def resolve_labels(raw_labels):
        def compute_logits(pixels):
            return nn.functional.pad(pixels.mean((2, 3)), (0, 1))

        data = TrainingSet(TrainingData(images, raw_labels), (3, 4, 4), Setup(), 4, 0, compute_logits)
        return data.load_batch(np.arange(60), torch.device("cpu"))[1]

    assert resolve_labels(labels + 1).tolist() == labels.tolist()
    assert resolve_labels("none") is None
    with pytest.raises(InputError, match="--labels none"):
        resolve_labels(np.arange(60) // 20)
