import numpy as np
import pytest
import torch
from generator_helpers import IMAGES, PIXELS, ChannelMeanClassifier, compute_perturbation

from fissure.engine.core.errors import InputError
from fissure.engine.core.prior_files import get_shipped_prior_path
from fissure.engine.generator import Generator
from fissure.engine.textures import Textures
from fissure.exporters import generator as trainer
from fissure.exporters.generator import Goal, prepare_tremba
from fissure.exporters.training.dataset import TrainingData
from fissure.exporters.training.loop import Schedule

NO_TRAINING, DEFAULT_GOAL = Schedule(0), Goal()


@pytest.fixture
def train_network(monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "export_generator", lambda network, *_: network)

    def train_without_export(start, schedule=NO_TRAINING, goal=DEFAULT_GOAL, **options):
        data, output_path = TrainingData(IMAGES), tmp_path / "prior.npz"
        return prepare_tremba(
            [ChannelMeanClassifier()], data, output_path, schedule, goal, start=start, **options
        )

    return train_without_export


def test_start_restores_generator_weights_and_statistics(train_network):
    start_path, pixels = (
        get_shipped_prior_path("tremba-cifar10"),
        np.random.default_rng(0).random((3, 3, 32, 32), np.float32),
    )
    network = train_network(start_path, goal=Goal(targets=(1,)), size=(32, 32))
    expected = compute_perturbation(Generator.load(start_path), pixels)
    np.testing.assert_allclose(network(torch.from_numpy(pixels)).detach(), expected, atol=1e-3)


def test_generator_reproduces_start_textures_at_any_phase(train_network, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_TEXTURE_PHASE_FRACTION", 1.0)
    vertical_stripes = np.tile(np.int8([1, -1]), (3, 1, 1))
    Textures([vertical_stripes], {}).save(start_path := tmp_path / "textures.npz")
    network = train_network(start_path, Schedule(20, 8, 0.03), Goal(diversity=0), width=0.25)
    output = network(torch.from_numpy(PIXELS))
    assert (output[..., 1:] * output[..., :-1]).mean() < -0.5
    assert (output[..., 1:, :] * output[..., :-1, :]).mean() > 0.5


def test_hinge_loss_replaces_texture_loss_after_pretraining(train_network, tmp_path):
    Textures([np.int8([1, -1, 1]).reshape(3, 1, 1)], {}).save(start_path := tmp_path / "textures.npz")
    # Clipping equalises the two losses' gradient norms: this surrogate's gradient is unrealistically small.
    schedule = Schedule(25, 8, 0.03, max_gradient_norm=0.1)
    network = train_network(start_path, schedule, Goal(0.2, (1,), diversity=0), width=0.25)
    assert network(torch.from_numpy(PIXELS)).mean((0, 2, 3)).sign().tolist() == [-1, 1, -1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("basis-robust", {}, "kind 'basis'"),
        ("absent", {}, "Cannot read the prior"),
        ("tremba-mnist", {}, r"\(16, 1, 3, 3\), not \(16, 3, 3, 3\)"),
        ("tremba-cifar10", {"width": 0.5}, "--width"),
        ("tremba-cifar10", {"goal": Goal(targets=(0, 1))}, "embedding.weight is None"),
    ],
)
def test_incompatible_start_file_is_rejected(train_network, name, options, message):
    with pytest.raises(InputError, match=message):
        train_network(get_shipped_prior_path(name), **options)
