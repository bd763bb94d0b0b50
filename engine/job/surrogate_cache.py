"""`--surrogate timm:NAME`: a gradient graph that is exported once into the user's cache directory."""

import logging
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import platformdirs

from fissure.engine.core.errors import InputError

_PREFIX = "timm:"


def resolve_surrogate(source: Path) -> Path:
    """Return the ONNX file of `source`, which is either that file or `timm:NAME`."""
    name = source.as_posix()
    if not name.startswith(_PREFIX) or source.exists():
        return source
    path = platformdirs.user_cache_path("fissure") / "surrogates" / f"{quote(name, safe='')}.onnx"
    if not path.exists():
        logging.getLogger("fissure").warning(f"Exporting the surrogate {name} to {path}.")
        # A subprocess keeps torch out of the attack's process. The export writes `path` atomically.
        command = [
            sys.executable,
            "-P",
            "-m",
            "fissure.cli",
            "export",
            name,
            "--gradient",
            "--out",
            str(path),
        ]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if process.returncode:
            cause = process.stderr.strip().removeprefix("Error: ") or f"Exit status {process.returncode}."
            raise InputError(f"Cannot export --surrogate {name}. {cause}")
    return path
