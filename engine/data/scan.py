"""Recursive listing of the images in a directory, without a stat call per file."""

import os
import re
from collections import defaultdict
from pathlib import Path

from fissure.engine.core.errors import InputError
from fissure.engine.data.dataset import MAX_IMAGES

RUN_MARKER = "run.sqlite"
# Unsupported formats are included, so that their files are reported as errors, not skipped.
IMAGE_EXTENSION = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|webp|bmp|tiff?|gif|p[bgnp]m|avif|jp2|hei[cf]|jxl|dcm|dng|cr[23]|nef|arw|exr|psd|tga)\b",
    re.IGNORECASE,
)
IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|GIF8[79]a|....ftyp(hei|mif1|avif)",
    re.DOTALL,
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "__pycache__")
_SIGNATURE_SAMPLE_SIZE = 64


def is_hidden(name: str) -> bool:
    return name[0] == "." or name in _SYSTEM_DIRECTORIES


class DirectoryScan:
    """`images`, `directories` and `skipped` contain POSIX paths relative to `root`."""

    def __init__(self, root: Path) -> None:
        self.images: list[str] = []
        self.directories: list[str] = []
        self.skipped: list[str] = []
        self._root = root
        self._unclassified: dict[str, list[str]] = defaultdict(list)
        self._entry_count = 0
        if (root / RUN_MARKER).exists():
            raise InputError("it is a fissure run directory. Give the image directory")
        pending_directories: list[tuple[str, tuple[Path, ...]]] = [("", (root.resolve(),))]
        while pending_directories:
            prefix, ancestors = pending_directories.pop()
            for name in self._scan_directory(prefix):
                resolved_path = (root / name).resolve()
                if (resolved_path / RUN_MARKER).exists() or any(
                    ancestor.is_relative_to(resolved_path) for ancestor in ancestors
                ):
                    self.skipped.append(f"{name}/")
                else:
                    self.directories.append(name)
                    pending_directories.append((f"{name}/", (*ancestors, resolved_path)))
        for names in self._unclassified.values():
            self._classify_by_signature(sorted(names))

    def _scan_directory(self, prefix: str) -> list[str]:
        """Classify the files in the directory `prefix`, and return its subdirectories."""
        subdirectories = []
        with os.scandir(self._root / prefix) as entries:
            for entry in entries:
                self._entry_count += 1
                if self._entry_count > MAX_IMAGES:
                    raise InputError(f"it exceeds the limit of {MAX_IMAGES:,} files")
                name = entry.name
                extension = name[name.rfind(".") :]
                if is_hidden(name):
                    self.skipped.append(prefix + name)
                elif IMAGE_EXTENSION.fullmatch(extension) and not entry.is_dir(follow_symlinks=False):
                    self.images.append(prefix + name)
                elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    subdirectories.append(prefix + name)
                else:
                    self._unclassified[extension if extension[1:].isalpha() else ""].append(prefix + name)
        return subdirectories

    def _classify_by_signature(self, names: list[str]) -> None:
        """Classify `names`, which share an unknown extension. If all sampled files agree, skip the rest."""
        sample_results = {
            self._has_image_signature(name) for name in names[:: max(1, len(names) // _SIGNATURE_SAMPLE_SIZE)]
        }
        for name in names:
            is_image = True in sample_results if len(sample_results) == 1 else self._has_image_signature(name)
            (self.images if is_image else self.skipped).append(name)

    def _has_image_signature(self, name: str) -> bool:
        path = self._root / name
        if not (path.is_file() and os.access(path, os.R_OK)):
            return False
        with path.open("rb") as file:
            return IMAGE_SIGNATURE.match(file.read(16)) is not None
