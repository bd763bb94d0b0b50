"""Behaviour that a refactoring must not change: attack results, JSON keys and stored field names.

After an intended change, `python tests/support/snapshots.py [GROUP...]` rewrites tests/expected.
Review the diff: a stored name that was removed or renamed needs a migration.
"""

import hashlib
import io
import json
import sqlite3
import sys
from contextlib import chdir, closing, redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from devices import VARIANTS, get_attack_options
from PIL import Image
from victims import LinearVictim

from fissure.cli.main import main
from fissure.engine import ServerError, evaluate

EXPECTED_DIRECTORY = Path(__file__).parents[1] / "expected"
VICTIM = LinearVictim.create_random((3, 5, 6))
IMAGES, LABELS = VICTIM.generate_images(6, spread=30)
RUN_OPTIONS = {"labels": LABELS, "preprocess": "unit", "budget": 120, "workers": 1, "batch_size": 6}
RUN_OPTIONS["device"] = "cpu"  # a GPU rounds differently
ATTACK_COMMAND = ["attack", "model.onnx", "data.npz", "--preprocess", "unit", "--budget", 30]
# The keys of these objects are data, not field names.
MAPPING_KEYS = {"versions", "providers", "fooled_by", "parameters", "open_classes"}


def list_key_paths(value, prefix=""):
    """Return every key of the JSON `value`, as a sorted list of dotted paths."""
    if isinstance(value, list):
        return sorted({path for item in value for path in list_key_paths(item, prefix)})
    paths = []
    for key, item in sorted(value.items()) if isinstance(value, dict) else ():
        paths += [prefix + key, *([] if key in MAPPING_KEYS else list_key_paths(item, f"{prefix}{key}."))]
    return paths


def run_command(*arguments):
    argv, output = ["fissure", *map(str, arguments)], io.StringIO()
    with mock.patch("sys.argv", argv), redirect_stdout(output), suppress(SystemExit):
        main()
    return output.getvalue()


def write_inputs():
    VICTIM.save("model.onnx")
    np.savez("data.npz", x=IMAGES, y=LABELS)


def query_database(sql):
    with closing(sqlite3.connect("run/run.sqlite")) as database:
        return database.execute(sql).fetchall()


def format_results(run):
    """Format one line per result. A saved image is hashed by its pixels, since PNG encoders differ."""
    lines = []
    for result in run.results:
        line = (
            f"{result.status} by={result.attack} queries={result.queries} moves={result.moves} "
            f"prediction={result.prediction} linf={result.linf and round(result.linf * 255, 2)}"
        )
        if result.file:
            with Image.open(run.directory / result.file) as image:
                line += f" pixels={hashlib.sha256(image.tobytes()).hexdigest()[:8]}"
        lines.append(line)
    return lines


def evaluate_with_pause(**options):
    """Run on a callable that fails once during the search. Returns the run and a paused search's dtypes."""
    call_counter = count(1)

    def predict(batch):
        if Path("run/adversarial").exists() and next(call_counter) == 12:
            raise ServerError("The test server is down.")
        return VICTIM(batch)

    evaluate_callable = partial(evaluate, predict, IMAGES, out="run", eps="2/255", **RUN_OPTIONS, **options)
    with suppress(ServerError):
        evaluate_callable()
    dtypes = []
    for (state,) in query_database("SELECT state FROM paused LIMIT 1"):
        with np.load(io.BytesIO(state)) as archive:
            arrays = list(archive.values())[:-1]  # the last array is variable-length host state
        dtypes = [
            f"{' '.join(field[1] for field in array.dtype.descr)} {array.shape[1:]}" for array in arrays
        ]
    return evaluate_callable(), dtypes


def collect_attack_results(name, parameters, feedback="scores"):
    def get_options(targeted):
        options = {"attack": name} if name == "auto" else get_attack_options(name, VICTIM, Path(), targeted)
        return options | {"parameters": parameters, "feedback": feedback}

    run, paused_dtypes = evaluate_with_pause(**get_options(targeted=False))
    targeted_run = evaluate(
        VICTIM.save("model.onnx"), IMAGES, eps="5/255", target="random", pixels="float", **RUN_OPTIONS,
        **get_options(targeted=True),
    )  # fmt: skip
    return {
        "stored_parameters": list_key_paths(run.summary["settings"]["parameters"]),
        "paused_dtypes": paused_dtypes,
        "untargeted_uint8": format_results(run),
        "targeted_float": format_results(targeted_run),
    }


def collect_json_keys(*commands):
    """Run `commands`, and return the JSON key paths that the last one prints with --json."""
    write_inputs()
    for command in commands[:-1]:
        run_command(*command)
    return list_key_paths(json.loads(run_command(*commands[-1], "--json")))


def collect_verify_keys():
    write_inputs()
    run_command(*ATTACK_COMMAND, "--out", "run")
    min(Path("run/adversarial").iterdir()).unlink()
    return list_key_paths(json.loads(run_command("verify", "run", "--json")))


def collect_run_directory():
    def predict(batch):
        return VICTIM(batch).argmax(axis=1)

    evaluate(predict, IMAGES, out="run", eps="2/255", class_names=list("abcd"), **RUN_OPTIONS)
    metadata = {name: json.loads(text) for name, text in query_database("SELECT name, json FROM facts")}
    columns_query = (
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c ORDER BY t.name, c.cid"
    )
    with np.load("run/fingerprint-images.npz") as archive:
        return {
            "files": sorted(path.name for path in Path("run").iterdir()),
            "csv_columns": Path("run/results.csv").read_text().partition("\n")[0].split(","),
            "sql_columns": [".".join(row) for row in query_database(columns_query)],
            "facts": list_key_paths(metadata),
            "fingerprint_arrays": list(archive),
        }


def collect_checkpoint(*arguments):
    """Return the setting and tensor names that a checkpoint needs for `fissure prepare` to resume."""
    from safetensors.torch import save_file

    from fissure.engine.api.demo import DIGITS
    from fissure.exporters.training.loop import Checkpoint
    from fissure.models.mnist import lenet

    checkpoint_keys = {}

    def capture_names(checkpoint, **components):
        checkpoint_keys["settings"] = list_key_paths(json.loads(json.dumps(checkpoint.settings)))
        checkpoint_keys.update(
            {name: " ".join(component.state_dict()) for name, component in components.items()}
        )
        raise SystemExit

    save_file(lenet().state_dict(), "lenet.safetensors")
    output_path = "out.safetensors" if arguments[0] == "classifier" else "out.npz"
    with mock.patch.object(Checkpoint, "restore", capture_names):
        run_command(
            "prepare",
            *(DIGITS if argument == "DATA" else argument for argument in arguments),
            "--out",
            output_path,
        )
    assert checkpoint_keys
    return checkpoint_keys


_SURROGATE_FLAGS = ("--surrogate", "fissure.models.mnist:lenet=lenet.safetensors", "--limit", 16)
_TWO_RUNS = [
    [*ATTACK_COMMAND, "--eps", "2/255", "--attack", name, "--out", name] for name in ("rays", "mosaic")
]
_JSON_COMMANDS = {
    "attack": [[*ATTACK_COMMAND, "--min-robust-accuracy", 0.5, "--out", "run"]],
    "attack-eps-series": [[*ATTACK_COMMAND, "--eps", "1/255,2/255", "--out", "run"]],
    "inspect": [["inspect", "model.onnx", "data.npz", "--preprocess", "unit"]],
    "compare": [*_TWO_RUNS, ["compare", "rays", "mosaic"]],
    "bases": [["bases", "robust", "non-robust"]],
    "bench": [["bench", "model.onnx", "--device=cpu", "--batch-size=1", "--attack=square", "--seconds=0.01"]],
    "doctor": [["doctor", "--device", "cpu"]],
}
COLLECTORS = {
    "attacks": {
        **{
            "-".join([name, *parameters]): partial(collect_attack_results, name, parameters)
            for name, parameters in VARIANTS
        },
        **{
            f"auto-{kind}": partial(collect_attack_results, "auto", {}, kind)
            for kind in ("scores", "label", "top3")
        },
    },
    "json-keys": {
        **{name: partial(collect_json_keys, *commands) for name, commands in _JSON_COMMANDS.items()},
        "verify": collect_verify_keys,
    },
    "store": {"run-directory": collect_run_directory},
    "checkpoints": {
        "classifier": partial(collect_checkpoint, "classifier", "fissure.models.mnist:lenet", "DATA"),
        "textures": partial(collect_checkpoint, "textures", "DATA", *_SURROGATE_FLAGS),
        "tremba": partial(collect_checkpoint, "tremba", "DATA", *_SURROGATE_FLAGS),
        "autozoom": partial(collect_checkpoint, "autozoom", "DATA"),
        "advflow": partial(collect_checkpoint, "advflow", "DATA"),
    },
}


def collect_snapshot(group, name):
    with TemporaryDirectory() as directory, chdir(directory):
        return COLLECTORS[group][name]()


def load_expected(group):
    return json.loads((EXPECTED_DIRECTORY / f"{group}.json").read_text())


if __name__ == "__main__":
    for group in sys.argv[1:] or COLLECTORS:
        snapshots = {name: collect_snapshot(group, name) for name in COLLECTORS[group]}
        (EXPECTED_DIRECTORY / f"{group}.json").write_text(json.dumps(snapshots, indent=1) + "\n")
