"""The wheel contains every file, and runs the demo without torch from a read-only directory."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("cli", "engine", "exporters", "models")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(
            ROOT / name,
            source_directory / name,
            ignore=shutil.ignore_patterns("__pycache__", ".*", "*.checkpoint"),
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    expected_files = {
        f"fissure/{path.relative_to(source_directory).as_posix()}"
        for name in PACKAGES
        for path in (source_directory / name).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source_directory],
        check=True,
        capture_output=True,
    )
    return next(source_directory.glob("dist/*.whl")), expected_files


def test_wheel_contains_every_module_and_artefact(wheel):
    path, expected_files = wheel
    with zipfile.ZipFile(path) as archive:
        assert {name for name in archive.namelist() if name.startswith("fissure/")} == expected_files


def test_demo_runs_from_wheel_without_torch_or_writable_cache(wheel, tmp_path):
    with zipfile.ZipFile(wheel[0]) as archive:
        archive.extractall(tmp_path / "site")
    # Root ignores permissions, so block each numba cache directory with a file of the same name.
    for directory in {path.parent for path in (tmp_path / "site").rglob("*.py")}:
        (directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import fissure.cli.main as command\n"
        "assert 'site' in command.__file__.split('fissure')[0]\n"
        "command.main()"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path / "home")}
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        environment.pop(name, None)
    process = subprocess.run(
        [sys.executable, "-c", script, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    summary = json.loads((tmp_path / "fissure-demo" / "summary.json").read_text())
    assert (
        summary["images"] == 200
        and summary["fooled"] == len(list(tmp_path.glob("fissure-demo/adversarial/*.png"))) > 50
    )
