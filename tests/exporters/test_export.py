import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import typer
from export_helpers import PIXELS, read_exported_setup, run_model
from torch import nn
from typer.testing import CliRunner
from victims import LinearVictim

from fissure.cli.export import export as export_command
from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export
from fissure.exporters.graph import onnx_files
from fissure.exporters.graph.scores import find_final_activation
from fissure.exporters.loaders.candidate import create_converted_candidate
from fissure.exporters.loaders.converted import Converted
from fissure.exporters.loaders.torch_model import load_torch

UNIT = Setup(preprocess="unit", size=(6, 8))
FACTORY = """
from torch import nn
from sibling import CLASSES

def build():
    print("factory output")
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, CLASSES))
"""


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.onnx"


def build_linear_model(classes=4, channels=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 48, classes))


def run_network(network, values):
    return network(torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)).detach().numpy()


class PostprocessedModel(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, images):
        return self.function(self.network(images))


class Payload:
    """Creates `marker_path` when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def test_export_embeds_preprocessing_channel_order_and_layout(output_path):
    network = build_linear_model()
    setup = Setup(preprocess="caffe", layout="nhwc", size=(6, 8), resize="stretch", class_names=tuple("abcd"))
    export(network, output_path, setup)

    expected = run_network(network, PIXELS.transpose(0, 2, 3, 1)[..., ::-1] * 255 - [104, 117, 123])
    np.testing.assert_allclose(run_model(output_path, PIXELS), expected, rtol=1e-4, atol=1e-3)
    assert read_exported_setup(output_path) == {
        "format": 1,
        "preprocess": "unit",
        "size": [6, 8],
        "resize": "stretch",
        "output_kind": "logits",
        "class_names": list("abcd"),
    }
    assert list(output_path.parent.iterdir()) == [output_path]
    for forbidden_text in (Path(__file__).parent, Path(torch.__file__).parent, "stack_trace"):
        assert str(forbidden_text).encode() not in output_path.read_bytes()


def test_command_exports_greyscale_factory_with_weights(tmp_path, output_path):
    (tmp_path / "net.py").write_text(FACTORY)
    (tmp_path / "sibling.py").write_text("CLASSES = 2")
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    trained_network = nn.Sequential(nn.Flatten(), nn.Identity(), nn.Linear(48, 2))
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(trained_network).state_dict()}, tmp_path / "net.pt")
    app = typer.Typer()
    app.command()(export_command)

    flags = ["--out", output_path, "--weights", tmp_path / "net.pt", "--classes", tmp_path / "classes.txt"]
    flags += ["--mean", "0.25", "--std", "0.5", "--size", "6,8"]
    result = CliRunner().invoke(
        app, [f"{tmp_path / 'net.py'}:build", *map(str, flags)], catch_exceptions=False
    )

    assert "6×8 grey" in result.stdout and "2 named classes" in result.stdout
    assert "factory output" not in result.output and not result.stderr
    grey_pixels = PIXELS[:, :1]
    np.testing.assert_allclose(
        run_model(output_path, grey_pixels),
        run_network(trained_network.cpu(), (grey_pixels - 0.25) / 0.5),
        atol=1e-5,
    )
    assert read_exported_setup(output_path)["class_names"] == ["cat", "dog"]


def test_command_module_does_not_import_torch_or_onnx():
    code = "import sys, fissure.cli.export; print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_flags_override_setup_declared_by_module(tmp_path):
    network, trained_network = build_linear_model(channels=1), build_linear_model(channels=1)
    network.input_shape, network.fissure_setup = (1, 6, 8), Setup(preprocess="byte", resize="stretch")
    safetensors.torch.save_file(trained_network.state_dict(), tmp_path / "w.safetensors")
    grey_pixels = PIXELS[:, :1]

    model = load_torch(network, weights=tmp_path / "w.safetensors")
    assert (model.shape, model.setup.resize, model.module.training) == ((1, 6, 8), "stretch", False)
    np.testing.assert_allclose(
        run_network(model.module, grey_pixels), run_network(trained_network, grey_pixels * 255), atol=1e-3
    )
    model = load_torch(network, Setup(preprocess="symmetric"))
    np.testing.assert_allclose(
        run_network(model.module, grey_pixels), run_network(trained_network, grey_pixels * 2 - 1), atol=1e-5
    )


def test_export_removes_final_softmax(output_path):
    network = build_linear_model()
    export(nn.Sequential(network, nn.Softmax(1)), output_path, UNIT)
    np.testing.assert_allclose(run_model(output_path, PIXELS), run_network(network, PIXELS), atol=1e-5)


def test_single_sigmoid_is_exported_as_two_logits(output_path):
    network = build_linear_model(classes=1)
    assert (
        export(
            PostprocessedModel(network, lambda logits: logits.sigmoid().squeeze(1)), output_path, UNIT
        ).classes
        == 2
    )
    np.testing.assert_allclose(
        run_model(output_path, PIXELS), [0, 1] * run_network(network, PIXELS), atol=1e-5
    )


def test_averaged_softmax_is_exported_as_probabilities(output_path):
    ensemble = PostprocessedModel(build_linear_model(), lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2)
    export(ensemble, output_path, UNIT)
    assert read_exported_setup(output_path)["output_kind"] == "probabilities"
    np.testing.assert_allclose(
        run_model(output_path, PIXELS, "scores"), run_network(ensemble, PIXELS), atol=1e-6
    )
    logits = run_network(load_torch(ensemble, UNIT).module, PIXELS)
    np.testing.assert_allclose(np.exp(logits), run_network(ensemble, PIXELS), atol=1e-6)


def test_load_torch_converts_thresholded_sigmoid_to_logits():
    network = build_linear_model(classes=1)
    setup = Setup(output_kind="sigmoid", threshold=0.75).merge_defaults(UNIT)
    logits = run_network(load_torch(nn.Sequential(network, nn.Sigmoid()), setup).module, PIXELS)
    np.testing.assert_allclose(logits, [0, 1] * (run_network(network, PIXELS) - np.log(3)), atol=1e-5)


def test_output_option_selects_one_of_several_outputs():
    network = build_linear_model()
    model = load_torch(
        PostprocessedModel(network, lambda logits: (-logits, logits)), Setup(output="1").merge_defaults(UNIT)
    )
    np.testing.assert_array_equal(run_network(model.module, PIXELS), run_network(network, PIXELS))


@pytest.mark.parametrize(
    ("network", "setup", "message"),
    [
        (build_linear_model(), Setup(size=(6, 8)), "--preprocess"),
        (build_linear_model(), Setup(preprocess="unit"), "--size"),
        (build_linear_model(), Setup(preprocess="unit", size=(9, 9)), "does not classify 9×9"),
        (
            build_linear_model(channels=1),
            Setup(preprocess="imagenet", size=(6, 8)),
            "another number of channels",
        ),
        (nn.Conv2d(3, 4, 1), UNIT, r"shape \(2, 4, 6, 8\)"),
        (PostprocessedModel(build_linear_model(), lambda z: (z, z)), UNIT, "--output: 0, 1"),
        (PostprocessedModel(build_linear_model(), lambda z: z.argmax(1)), UNIT, "int64 values"),
        (PostprocessedModel(build_linear_model(classes=1), nn.Softmax(1)), UNIT, "softmax over one unit"),
        (PostprocessedModel(build_linear_model(), lambda z: z * torch.nan), UNIT, "NaN"),
        (
            PostprocessedModel(build_linear_model(), lambda z: z + torch.rand_like(z)),
            UNIT,
            "differs from the source's",
        ),
        (
            PostprocessedModel(build_linear_model(), lambda z: z if z.sum() > 0 else -z),
            UNIT,
            "torch cannot export",
        ),
        (
            build_linear_model(),
            Setup(class_names=("a", "b")).merge_defaults(UNIT),
            "2 class names, but the model has 4",
        ),
    ],
)
def test_invalid_model_raises_and_keeps_existing_file(output_path, network, setup, message):
    output_path.write_text("old")
    with pytest.raises(InputError, match=message):
        export(network, output_path, setup)
    assert list(output_path.parent.iterdir()) == [output_path] and output_path.read_text() == "old"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("resnet18", "There is no file resnet18"),
        ("no_such_package.nets:build", "No module named 'no_such_package'"),
        ("absent.py:build", "Cannot import absent.py"),
        ("json:nothing", "Cannot find nothing in json"),
        ("json:loads", "without arguments"),
        ("os:getcwd", "returned a str, not a model"),
        ("model.pth", "--weights"),
        ("model.joblib", "pickle"),
        ("model.onnx", "ONNX already"),
        ("model.pt2", "Cannot read"),
        ("timm:no_such_model", "Unknown model"),
        ("torchvision:fasterrcnn_resnet50_fpn", "no classifier"),
        ("torchvision:resnet18.V9", "IMAGENET1K_V1"),
    ],
)
def test_invalid_source_raises_input_error(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    if source.startswith("model."):
        Path(source).write_text("junk")
    with pytest.raises(InputError, match=message):
        export(source, "new/out.onnx", UNIT)
    assert not Path("new").exists()


def test_invalid_output_path_raises_input_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"must name an \.onnx file"):
        export(build_linear_model(), tmp_path / "weights.pt", UNIT)
    with pytest.raises(InputError, match="Cannot write"):
        export(build_linear_model(), tmp_path / "file" / "model.onnx", UNIT)


def test_mismatched_or_pickled_weights_raise_without_running_code(tmp_path):
    torch.save(build_linear_model(classes=5).state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match="do not match"):
        load_torch(build_linear_model(), UNIT, tmp_path / "other.pt")
    torch.save({"weight": Payload(tmp_path / "marker")}, tmp_path / "code.pt")
    with pytest.raises(InputError, match="could run code"):
        load_torch(build_linear_model(), UNIT, tmp_path / "code.pt")
    assert not (tmp_path / "marker").exists()


def test_large_model_uses_relocatable_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "MAX_EMBEDDED_BYTES", 1000)
    network, directory = build_linear_model(), tmp_path / "new"
    directory.mkdir()
    (directory / "big.onnx.data").write_text("left by an earlier export")
    monkeypatch.chdir(directory)
    export(network, "big.onnx", UNIT)
    monkeypatch.chdir(tmp_path)
    moved_directory = directory.rename(tmp_path / "moved")
    assert (moved_directory / "big.onnx.data").stat().st_size == 4 * 144 * 4
    np.testing.assert_allclose(
        run_model(moved_directory / "big.onnx", PIXELS), run_network(network, PIXELS), atol=1e-5
    )


class ClassToken(nn.Module):
    """Stores its batch size in a constant that rewriting Reshape nodes does not update."""

    def __init__(self):
        super().__init__()
        self.token, self.head = nn.Parameter(torch.randn(1, 6)), nn.Linear(150, 4)

    def forward(self, images):
        return self.head(torch.cat([self.token.expand(len(images), -1), images.flatten(1)], dim=1))


@pytest.mark.parametrize(
    ("build", "batch", "is_dynamic", "expects_scan"),
    [
        (build_linear_model, 2, True, False),
        (build_linear_model, 1, False, False),
        (ClassToken, 3, False, True),
    ],
)
def test_exported_pt2_program_accepts_any_batch_size(
    tmp_path, output_path, build, batch, is_dynamic, expects_scan
):
    network = build().eval()
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    program = torch.export.export(network, (torch.zeros(batch, 3, 6, 8),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, tmp_path / "net.pt2")

    export(tmp_path / "net.pt2", output_path, Setup(preprocess="symmetric"))

    np.testing.assert_allclose(
        run_model(output_path, PIXELS), run_network(network, PIXELS * 2 - 1), atol=1e-5
    )
    assert any(node.op_type == "Scan" for node in onnx.load(output_path).graph.node) == expects_scan


def test_pt2_program_is_not_unpickled(tmp_path, output_path):
    program = torch.export.export(build_linear_model(), (torch.zeros(1, 3, 6, 8),))
    program._example_inputs = ((Payload(tmp_path / "marker"),), {})
    torch.export.save(program, tmp_path / "net.pt2")
    with pytest.raises(InputError, match="Cannot read"):
        export(tmp_path / "net.pt2", output_path, UNIT)
    assert not (tmp_path / "marker").exists()


def test_converted_model_keeps_per_class_sigmoid():
    victim = LinearVictim.create_random((3, 6, 8))
    graph = victim.build_graph(head=[("Sigmoid", [], {})])
    converted = Converted(graph, lambda batch: 1 / (1 + np.exp(-victim(batch))))
    assert find_final_activation(create_converted_candidate(converted, UNIT).graph.graph) == "sigmoid"
