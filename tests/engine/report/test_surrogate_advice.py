"""Tests of the `--surrogate` recommendation in the HTML report and the terminal output."""

import copy

import numpy as np
import pytest
from victims import LinearVictim

from fissure.cli.display import print_run
from fissure.engine import evaluate
from fissure.engine.report.surrogate_advice import format_surrogate_advice

VICTIM = LinearVictim.create_random((3, 66, 66))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("advice")
    images, labels = VICTIM.generate_images(8, spread=100)
    np.savez(directory / "data.npz", x=images, y=labels)
    model = VICTIM.save(directory / "model.onnx")
    return evaluate(
        model, directory / "data.npz", out=directory / "run", eps="1/255", budget=2, preprocess="unit"
    )


def test_report_and_terminal_output_include_surrogate_command(run, capsys):
    print_run(run)
    for text in (capsys.readouterr().out, (run.directory / "report.html").read_text()):
        assert f"{run.summary['command']} --surrogate timm:resnet18.a1_in1k" in text


@pytest.mark.parametrize(
    ("changes", "setting_changes"),
    [
        ({"held": 1}, {}),
        ({"clean_correct": 1000}, {}),
        ({"verdict": "unfinished"}, {}),
        ({}, {"attack": "square"}),
        ({}, {"parameters": {"guided": {"surrogates_sha256": "0"}}}),
        ({}, {"geometry": {"shape": [1, 66, 66]}}),
        ({}, {"geometry": {"shape": [3, 32, 32]}}),
    ],
)
def test_advice_is_omitted_where_it_does_not_apply(run, changes, setting_changes):
    summary = copy.deepcopy(run.summary) | changes
    summary["settings"] |= setting_changes
    assert format_surrogate_advice(summary) is None
