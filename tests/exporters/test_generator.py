from dataclasses import replace
from functools import partial
from importlib.resources import files

import numpy as np
import pytest
import torch
from generator_helpers import IMAGES, PIXELS, ChannelMeanClassifier, compute_perturbation, run_graph
from typer.testing import CliRunner

from fissure.cli.prepare import app
from fissure.engine import generator as generator_file
from fissure.engine.core.errors import InputError
from fissure.engine.generator import SHIPPED_DATASET_BY_SHAPE, Generator
from fissure.exporters import generator as trainer
from fissure.exporters.generator import Goal, prepare_tremba
from fissure.exporters.training.augmentation import Augmentation
from fissure.exporters.training.dataset import TrainingData
from fissure.exporters.training.loop import Schedule
from fissure.exporters.training.surrogates import load_surrogate
from fissure.models.generators import Autoencoder, TrembaGenerator

ARTEFACTS = files("fissure.models.artefacts")
SCHEDULE = Schedule(15, batch_size=8, learning_rate=0.03)


def create_paper_goal(*args, **options):
    """Disable the diversity penalty: ChannelMeanClassifier has one optimal perturbation for all images."""
    return Goal(0.2, *args, diversity=0, **options)


@pytest.fixture
def train_network(monkeypatch, tmp_path):
    """Return a function that trains a generator and returns the torch network, skipping the slow export."""
    monkeypatch.setattr(trainer, "export_generator", lambda network, *_: network)

    def train_without_export(surrogates, goal, labels=None, schedule=SCHEDULE, **options):
        data, output_path = TrainingData(IMAGES, labels), tmp_path / "prior.npz"
        return prepare_tremba(surrogates, data, output_path, schedule, goal, width=0.25, **options)

    return train_without_export


@pytest.fixture(scope="module")
def conditional_generator(tmp_path_factory):
    output_path = tmp_path_factory.mktemp("conditional") / "prior.npz"
    schedule = Schedule(20, batch_size=8, learning_rate=0.01)
    prepare_tremba(
        [ChannelMeanClassifier()],
        TrainingData(IMAGES),
        output_path,
        schedule,
        create_paper_goal((0, 2)),
        width=0.5,
    )
    return Generator.load(output_path)


@pytest.mark.parametrize(
    ("shape", "tremba", "autozoom"),
    [
        ((1, 28, 28), (2, 7, 7), (1, 14, 14)),
        ((3, 32, 32), (8, 8, 8), (3, 8, 8)),
        ((3, 224, 224), (8, 14, 14), (3, 28, 28)),
        ((1, 37, 9), (8, 10, 3), (1, 10, 3)),
        ((3, 50, 99), (8, 4, 7), (3, 7, 13)),
    ],
)
def test_latent_shapes_match_papers_and_decoder_restores_input_shape(shape, tremba, autozoom):
    for network, expected in [(TrembaGenerator(shape, width=0.25), tremba), (Autoencoder(shape), autozoom)]:
        latent = network.encoder(torch.zeros(2, *shape))
        assert (latent.shape[1:], network.decoder(latent).shape[1:]) == (expected, shape)


def test_conditional_generator_perturbs_towards_each_target(conditional_generator):
    assert (conditional_generator.shape, conditional_generator.targets, conditional_generator.eps) == (
        (3, 9, 14),
        (0, 2),
        0.2,
    )
    target = np.array([0, 2, 2, 0, 2])
    output = compute_perturbation(conditional_generator, PIXELS[:5], target=target)
    assert np.abs(output).max() == pytest.approx(1)
    channel_means = output.mean((2, 3))
    assert (channel_means.argmax(1) == target).all() and (np.diff(np.sort(channel_means))[:, -1] > 1).all()


def test_gradient_graph_matches_decoder_finite_differences(tmp_path):
    output_path, schedule = tmp_path / "prior.npz", Schedule(0)
    conditional_generator = prepare_tremba(
        [ChannelMeanClassifier()],
        TrainingData(IMAGES),
        output_path,
        schedule,
        create_paper_goal((0, 2)),
        width=0.5,
    )
    rng, target = np.random.default_rng(1), np.array([2])
    latent, direction = rng.standard_normal((2, 1, *conditional_generator.latent_shape), np.float32)
    # Where tanh is saturated, rounding error dominates a finite difference.
    (output,) = run_graph(conditional_generator.decoder, latent=latent, target=target)
    weights = 1 - output**2
    _, gradient = run_graph(
        conditional_generator.decoder_gradient, latent=latent, target=target, weights=weights
    )
    forward_output, backward_output = (
        run_graph(conditional_generator.decoder, latent=latent + step_size * direction, target=target)[0]
        for step_size in (2e-3, -2e-3)
    )
    assert (gradient * direction).sum() == pytest.approx(
        ((forward_output - backward_output) * weights).sum() / 4e-3, rel=0.1
    )


@pytest.mark.parametrize(("labels", "suppressed_class"), [(None, 0), (np.full(16, 1), 1)])
def test_untargeted_training_suppresses_label_or_predicted_class(train_network, labels, suppressed_class):
    network = train_network([ChannelMeanClassifier(red=0.1)], create_paper_goal(), labels)
    channel_means = network(torch.from_numpy(PIXELS)).mean((2, 3))
    assert channel_means[:, suppressed_class].max() < -0.8 and channel_means.amax(1).min() > 0.8


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_training_uses_every_surrogate_at_its_input_size(train_network, one_at_a_time):
    class MaskedModel(ChannelMeanClassifier):
        def __init__(self, size, columns):
            super().__init__(size)
            self.mask = torch.zeros(size)
            self.mask[:, columns] = 1

        def forward(self, pixels):
            return super().forward(pixels * self.mask)

    surrogates = [MaskedModel((9, 14), slice(0, 7)), MaskedModel((20, 20), slice(10, 20))]
    network = train_network(surrogates, create_paper_goal((1,), one_at_a_time=one_at_a_time))
    column_means = network(torch.from_numpy(PIXELS)).mean((0, 2))
    assert column_means[1].min() > 0.7 and column_means[[0, 2]].max() < -0.7


def test_hinge_loss_saturates_at_kappa(train_network):
    confident_model = ChannelMeanClassifier(red=5.0)
    large_kappa_mean, small_kappa_mean = (
        train_network([confident_model], create_paper_goal((0,), kappa))(torch.from_numpy(PIXELS))[
            :, 0
        ].mean()
        for kappa in (200, 1)
    )
    assert large_kappa_mean > 0.8 and abs(small_kappa_mean) < 0.5


def test_diversity_penalty_makes_perturbations_differ_between_images(train_network):
    sign_flip_rates = []
    for diversity in (0, 30):
        network = train_network([ChannelMeanClassifier()], Goal(0.2, (1,), diversity=diversity))
        outputs = network(torch.from_numpy(PIXELS))
        sign_flip_rates.append((outputs[1:] * outputs[:-1] < 0).float().mean())
    assert sign_flip_rates[1] > 3 * sign_flip_rates[0] + 0.05


def test_keep_first_surrogate_selects_it_in_every_step():
    torch.manual_seed(0)
    goal = Goal(one_at_a_time=True, keep_first_surrogate=True)
    assert {"".join(goal.select_surrogates(list("abc"))) for _ in range(30)} == {"ab", "ac"}
    assert goal.select_surrogates(["a"]) == ["a"]


def test_saturation_penalty_bounds_tanh_input(train_network):
    unpenalised_mean, penalised_mean = (
        train_network([ChannelMeanClassifier()], create_paper_goal((1,), saturation_penalty=weight))
        .compute_preactivation(torch.from_numpy(PIXELS))
        .abs()
        .mean()
        for weight in (0, 3)
    )
    assert penalised_mean < 1.5 and unpenalised_mean > 2


def test_saturated_output_has_nonzero_gradient_in_bfloat16():
    network = TrembaGenerator((3, 9, 14), width=0.25)
    torch.nn.init.zeros_(network.decoder.head.weight)
    torch.nn.init.constant_(network.decoder.head.bias, 5)
    with torch.autocast("cpu", torch.bfloat16):
        network(torch.from_numpy(PIXELS)).sum().backward()
    assert network.decoder.head.bias.grad.min() > 0


def test_surrogate_zoom_spreads_gradient_over_columns(train_network):
    class CentreColumn(ChannelMeanClassifier):
        def forward(self, pixels):
            return super().forward(pixels * (torch.arange(14) == 7))

    unzoomed_gradient, zoomed_gradient = [], []
    for zoom, gradients in [(0, unzoomed_gradient), (0.5, zoomed_gradient)]:
        compute_overlap = trainer._compute_overlap
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "_compute_overlap", partial(record_gradient, compute_overlap, gradients))
            train_network(
                [CentreColumn()], create_paper_goal((1,), surrogate_zoom=zoom), schedule=Schedule(1, 16)
            )
    assert unzoomed_gradient[0].abs().sum((0, 1, 2)).count_nonzero() == 1
    assert zoomed_gradient[0].abs().sum((0, 1, 2)).count_nonzero() > 3


def record_gradient(function, gradients, output):
    output.register_hook(gradients.append)
    return function(output)


def test_tremba_command_forwards_training_flags(monkeypatch, conditional_generator):
    calls = []
    monkeypatch.setattr(
        trainer,
        "prepare_tremba",
        lambda *args, **kwargs: calls.append((args, kwargs)) or conditional_generator,
    )
    flags = "--one-at-a-time --keep-first-surrogate --saturation-penalty=2 --surrogate-zoom=0.1 --start=g.npz"
    flags += " --max-gradient-norm=5 --zoom --brightness=0.2"
    CliRunner().invoke(app, ["tremba", "images", "--surrogate=s", "--out=o", *flags.split()])
    (((*_, schedule, goal), options),) = calls
    assert goal == Goal(
        one_at_a_time=True, keep_first_surrogate=True, saturation_penalty=2, surrogate_zoom=0.1
    )
    assert (schedule.max_gradient_norm, options["start"].name) == (5, "g.npz")
    assert options["augmentation"] == Augmentation(zoom=True, brightness=0.2)


@pytest.mark.parametrize(
    ("constructor", "name", "value"),
    [
        (Goal, "keep_first_surrogate", True),
        (Goal, "saturation_penalty", -1),
        (Goal, "surrogate_zoom", 1),
        (Augmentation, "brightness", float("nan")),
        (partial(Schedule, 1), "max_gradient_norm", 0),
    ],
)
def test_invalid_training_option_error_names_flag(constructor, name, value):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')}"):
        constructor(**{name: value})


def test_untrained_generator_output_depends_on_latent(train_network):
    network = train_network([ChannelMeanClassifier()], Goal(), schedule=Schedule(0))
    latent = network.encoder(torch.from_numpy(PIXELS))
    assert 0.3 < latent.std() < 3
    assert (network.decoder(latent + torch.randn_like(latent)) - network.decoder(latent)).std() > 0.1


def test_surrogate_converts_channels_and_preserves_crop_scale():
    received_inputs = []
    surrogate = load_surrogate(ChannelMeanClassifier((20, 40)))
    surrogate.model.module.forward = lambda pixels: received_inputs.append(pixels) or pixels
    surrogate.compute_logits(torch.full((1, 1, 5, 5), 0.25), (1, 10, 10))
    torch.testing.assert_close(received_inputs, [torch.full((1, 3, 10, 20), 0.25)])


@pytest.mark.parametrize(
    ("surrogates", "goal", "options", "message"),
    [
        ([ChannelMeanClassifier()], Goal(targets=(3,)), {}, "classes are 0 to 2"),
        ([ChannelMeanClassifier(), "fissure.models.mnist:fcnet"], Goal(), {}, r"same classes.*\[3, 10\]"),
        (["victim.onnx"], Goal(), {}, "learned from a torch model"),
        (["fissure.models.mnist:fcnet=absent.safetensors"], Goal(), {}, "Cannot read the weights"),
        ([ChannelMeanClassifier()], Goal(), {"size": (4, 40)}, "from 8 to"),
        (
            [ChannelMeanClassifier((40, 40))],
            Goal(),
            {"augmentation": Augmentation(crop=32)},
            "Leave out --crop",
        ),
        ([ChannelMeanClassifier()], Goal(), {"augmentation": Augmentation(crop=32)}, "fit in 9x14"),
    ],
)
def test_invalid_options_raise_input_error(train_network, surrogates, goal, options, message):
    with pytest.raises(InputError, match=message):
        train_network(surrogates, goal, **options)


def test_training_resumes_after_failed_export(train_network, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "export_generator", lambda *_: 1 / 0)
        train_network([ChannelMeanClassifier()], Goal(), schedule=Schedule(2, 8))
    train_network([ChannelMeanClassifier()], Goal(), schedule=Schedule(2, 8))
    assert "Resuming at step 4 of 4" in capsys.readouterr().err


def test_autozoom_command_learns_to_reconstruct_images(tmp_path):
    levels = np.linspace(0, 255, 32).astype(np.uint8)
    np.save(tmp_path / "x.npy", levels.repeat(9 * 11).reshape(32, 9, 11, 1))
    flags = ["--out", str(tmp_path / "prior.npz"), "--batch-size", "8", "--learning-rate", "0.02"]
    result = CliRunner().invoke(app, ["autozoom", str(tmp_path / "x.npy"), *flags], catch_exceptions=False)
    assert "1x9x11 inputs, with a latent of 1x5x6" in result.stdout
    generator = Generator.load(tmp_path / "prior.npz")
    assert (generator.kind, generator.decoder_gradient) == ("autozoom", None)
    pixels = np.float32([0.1, 0.9]).repeat(99).reshape(2, 1, 9, 11)
    assert np.abs(compute_perturbation(generator, pixels) + 0.5 - pixels).mean() < 0.05
    assert not run_graph(generator.decoder, latent=np.zeros((1, 1, 5, 6), np.float32))[0].any()


@pytest.mark.parametrize(
    ("targets", "expected"),
    [(["7"], (7,)), (["3,10-12", "1"], (1, 3, 10, 11, 12)), (["5-2"], None), (["cat"], None)],
)
def test_target_flag_parses_lists_and_ranges(monkeypatch, conditional_generator, targets, expected):
    goals = []
    monkeypatch.setattr(
        trainer, "prepare_tremba", lambda *args, **_: goals.append(args[4]) or conditional_generator
    )
    flags = [f"--target={target}" for target in targets]
    result = CliRunner().invoke(app, ["tremba", "images", "--surrogate=s", "--out=o", "--eps=1/4", *flags])
    assert goals == ([Goal(0.25, expected)] if expected else [])
    assert expected or "--target has" in str(result.exception)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"decoder": b"\xff\xff"}, "decoder is not a valid ONNX graph"),
        ({"latent_shape": (8, 3, 5)}, "encoder maps"),
        ({"targets": (0,)}, "encoder maps"),
        ({"kind": "basis"}, "kind 'basis'"),
    ],
)
def test_inconsistent_generator_file_is_rejected(tmp_path, conditional_generator, overrides, message):
    replace(conditional_generator, **overrides).save(tmp_path / "prior.npz")
    with pytest.raises(InputError, match=message):
        Generator.load(tmp_path / "prior.npz")


def test_truncated_or_oversized_generator_file_is_rejected(tmp_path, conditional_generator, monkeypatch):
    path = tmp_path / "prior.npz"
    conditional_generator.save(path)
    monkeypatch.setattr(generator_file, "_MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more than"):
        Generator.load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="Cannot read the generator"):
        Generator.load(path)


@pytest.mark.parametrize("shape", SHIPPED_DATASET_BY_SHAPE)
def test_shipped_generator_matches_shape_and_contains_no_paths(shape):
    generator = Generator.load_shipped(shape)
    assert (generator.kind, generator.shape, generator.targets) == ("tremba", shape, ())
    assert "/" not in str(generator.provenance) and b"site-packages" not in generator.decoder_gradient
    assert Generator.load_shipped((3, 28, 28)) is None


def test_shipped_mnist_generator_transfers_to_held_out_model():
    with (ARTEFACTS / "demo-digits.npz").open("rb") as file:
        dataset = dict(np.load(file))
    pixels = dataset["x"].transpose(0, 3, 1, 2) / np.float32(255)
    adversarial = (pixels + 0.2 * compute_perturbation(Generator.load_shipped((1, 28, 28)), pixels)).clip(
        0, 1
    )
    (logits,) = run_graph((ARTEFACTS / "demo-lenet.onnx").read_bytes(), pixels=adversarial)
    assert (logits.argmax(1) != dataset["y"]).mean() > 0.1


def test_briefly_trained_generator_output_depends_on_latent(tmp_path):
    generator = prepare_tremba(
        [ChannelMeanClassifier()], TrainingData(IMAGES), str(tmp_path / "g.npz"), Schedule(1, 8)
    )
    latent = run_graph(generator.encoder, pixels=PIXELS)[0]
    noisy_latent = latent + np.random.default_rng(0).normal(size=latent.shape).astype(np.float32)
    assert (
        np.abs(
            run_graph(generator.decoder, latent=noisy_latent)[0]
            - run_graph(generator.decoder, latent=latent)[0]
        ).mean()
        > 0.05
    )


def test_dataset_file_is_not_overwritten(tmp_path):
    np.savez(data := tmp_path / "mine.npz", x=IMAGES)
    with pytest.raises(InputError, match="did not create it"):
        trainer.prepare_autozoom(TrainingData(data), data, Schedule(1))
    np.testing.assert_array_equal(np.load(data)["x"], IMAGES)
