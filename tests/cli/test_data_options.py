"""`--split`, `--label-column`, class directory names in the output files, and read-only run directories."""

import csv
import errno
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fissure.engine import InputError, evaluate, load_run


def test_split_and_label_column_reach_attack_inspect_and_verify(fissure, small_run):
    images, labels = small_run.images, small_run.labels
    np.savez(small_run.data, x_train=images[:20], kind_train=labels[:20], x_test=images[20:])
    flags = "--split", "train", "--label-column", "kind"
    status, output, _ = fissure("inspect", small_run.model, small_run.data, "--preprocess", "unit", *flags)
    assert status == 0 and "20 of 20" in output
    summary = json.loads(fissure(*small_run.command, *flags, "--json")[1])
    assert summary["labelled"] and summary["clean_correct"] == 20 and summary["fooled"] > 0
    assert "--label-column kind --split train" in summary["command"]
    assert fissure("verify", small_run.output_directory)[0] == 0


def test_class_directory_names_reach_results_and_report(small_run, tmp_path):
    names = [f"kind-{letter}" for letter in "abcd"]
    for name in names:
        (tmp_path / "data" / name).mkdir(parents=True)
    for index, (image, label) in enumerate(zip(small_run.images, small_run.labels, strict=True)):
        Image.fromarray(image).save(tmp_path / "data" / names[label] / f"{index}.png")
    run = evaluate(small_run.model, tmp_path / "data", preprocess="unit", budget=100, out=tmp_path / "run")
    rows = list(csv.DictReader((run.directory / "results.csv").read_text().splitlines()))
    assert all(row["label_name"] == row["image"].partition("/")[0] for row in rows)
    assert all(row["prediction_name"] == names[int(row["prediction"])] for row in rows)
    assert "<b>kind-" in (run.directory / "report.html").read_text()
    assert load_run(run.directory).get_class_name(1) == "kind-b"


def test_read_only_file_system_is_named_as_the_cause(small_run, monkeypatch):
    def raise_read_only(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", raise_read_only)
    with pytest.raises(InputError, match="it is read-only"):
        small_run.run()
