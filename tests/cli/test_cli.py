import errno
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from victims import LinearVictim

from fissure.cli.display import print_table
from fissure.engine.api.demo import DIGITS, MODEL


def test_attack_prints_summary_metrics(fissure, tmp_path):
    status, stdout, _ = fissure(
        "attack",
        MODEL,
        DIGITS,
        "--out",
        "run",
        "--eps",
        "0.25",
        "--budget",
        "200",
        "--limit",
        "40",
        "--attack",
        "square",
        "--set",
        "p_init=0.3",
    )
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (
        status == 0
        and summary["settings"]["parameters"]["square"]["p_init"] == 0.3
        and 0 < summary["fooled"] < 40
    )
    assert f"at most {summary['robust_accuracy']:.1%} ({summary['held']} of 40; 95% interval" in stdout
    assert "eps 63/255 after resizing" in stdout and "rounded down" in stdout


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--eps", "8"], "write 8/255"),
        (["--budget", "0"], "--budget is 0"),
        (["--attack", "fgsm"], "no attack named 'fgsm'"),
        (["--attack", "energy", "--attack", "energy"], "given twice"),
        (["--labels", "missing.csv"], "missing.csv"),
        (["--prior", "missing.npz"], "missing.npz"),
        (["--size", "32,32"], "takes 28,28"),
        (["--set", "threshold"], "KEY=VALUE"),
        (["--pixels", "half"], "uint8 or float"),
    ],
    ids=str,
)
def test_invalid_flag_exits_2_and_creates_no_directory(fissure, tmp_path, flags, expected_message):
    status, stdout, stderr = fissure("attack", MODEL, DIGITS, "--out", "run", *flags)
    assert (status, stdout) == (2, "") and expected_message in stderr
    assert not (tmp_path / "run").exists()


def test_unreadable_image_exits_3_and_its_name_is_escaped(fissure, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("L", (40, 30)).save(tmp_path / "photos" / "good.png")
    (tmp_path / "photos" / "\x1b[2J[red].png").write_text("nothing")
    status, stdout, _ = fissure("attack", MODEL, "photos", "--out", "run", "--budget", "20")
    assert status == 3 and "1 with errors" in stdout and "own clean prediction" in stdout
    assert "\\x1b[2J[red].png" in stdout and "\x1b" not in stdout


def test_inspect_prints_inferred_setup_and_refusal(fissure, tmp_path):
    victim = LinearVictim.create_random()
    model = victim.save(tmp_path / "m.onnx", layout="nhwc", dtype=np.float16, batch=1)
    status, stdout, _ = fissure("inspect", model)
    assert status == 0 and "float16 [1, 8, 10, 3], read as NHWC" in stdout and "logits of 4 classes" in stdout
    np.save(tmp_path / "images.npy", victim.generate_images(5)[0])
    status, stdout, stderr = fissure("inspect", model, "images.npy", "--json")
    assert status == 2 and "--preprocess" in stderr and json.loads(stdout)["refusal"] in stderr


def test_bench_prints_one_row_per_batch_size_and_attack(fissure):
    status, stdout, _ = fissure(
        "bench",
        MODEL,
        "--device",
        "cpu",
        "--batch-size",
        "8",
        "--seconds",
        "0.05",
        "--json",
        "--attack",
        "energy",
        "--attack",
        "square",
    )
    timings = json.loads(stdout)
    assert status == 0 and [(timing["batch_size"], timing["attack"]) for timing in timings] == [
        (8, "energy"),
        (8, "square"),
    ]
    assert all(
        timing["queries_per_second"] > 0 < timing["bare_per_second"] and timing["outside_victim"] < 1
        for timing in timings
    )


def test_doctor_exits_1_for_unavailable_device(fissure):
    assert fissure("doctor", "--device", "cpu")[0] == 0
    status, stdout, _ = fissure("doctor", "--device", "abacus")
    assert status == 1 and "Cannot use --device abacus" in stdout


def test_cli_import_loads_no_large_package_and_disables_telemetry():
    large_packages = {"numpy", "numba", "onnx", "onnxruntime", "torch", "rich", "pygal", "jinja2"}
    expression = f"{large_packages} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY']"
    script = f"import os, sys, fissure.cli.main; print({expression})"
    environment = {"PATH": "", "ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "set() 1\n"


@pytest.mark.parametrize("error_type", [ValueError, AssertionError, EOFError])
def test_internal_error_exits_4_with_traceback(fissure, monkeypatch, error_type):
    def raise_error(*arguments):
        raise error_type("unexpected value")

    monkeypatch.setattr("fissure.engine.api.demo.run_demo", raise_error)
    status, _, stderr = fissure("demo")
    assert status == 4 and "Traceback" in stderr and "unexpected value" in stderr
    assert "internal error in fissure" in stderr.splitlines()[-1]


def test_broken_pipe_exits_2(fissure, monkeypatch):
    def raise_error(*arguments):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("fissure.engine.api.demo.run_demo", raise_error)
    assert fissure("demo")[0] == 2


def test_table_is_aligned_without_markup_or_wrapping(capsys, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    long_name = "long name " * 30 + "end"
    print_table([["[red]a[/b] :cat:", "1"], [long_name, "猫"], ["\x1b[2J\n", "100"]], left_aligned_count=1)
    assert capsys.readouterr().out.splitlines() == [
        "[red]a[/b] :cat:".ljust(len(long_name)) + "    1",
        long_name + "   猫",
        "\\x1b[2J\\n".ljust(len(long_name)) + "  100",
    ]


def test_table_propagates_broken_pipe(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys, "stdout", mock.Mock(write=mock.Mock(side_effect=BrokenPipeError)))
        print_table([["cell"]])
