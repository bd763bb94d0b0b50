"""Creation of an ImageDataset from any supported source."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from fissure.engine.core.errors import InputError, UnreadableImageError, require_extra
from fissure.engine.data.array_files import StoredArray
from fissure.engine.data.dataset import ImageDataset
from fissure.engine.data.file_readers import DirectoryReader, TarReader, ZipReader
from fissure.engine.data.image_arrays import ImageArray
from fissure.engine.data.image_files import ImageFiles
from fissure.engine.data.npz_files import NpzImages
from fissure.engine.data.parquet_files import ParquetImages, open_parquet_directory
from fissure.engine.data.python_datasets import convert_to_array, is_python_dataset, open_python_dataset
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.data.scan import IMAGE_EXTENSION, DirectoryScan
from fissure.engine.data.split_names import SplitRequest
from fissure.engine.data.text import wrap_read_errors

__all__ = ["ImageDataset", "ImageSource", "open_images"]

_TRAINING_SPLIT = SplitRequest()
_TAR_SUFFIX = re.compile(r".*\.(tar(\.\w+)?|t[gx]z|tbz2?|tzst)", re.IGNORECASE)
_FAILED_DOWNLOAD_MESSAGES = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page. Download the data again",
    rb"version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` replaces with the data",
}


class IndexedDataset(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


type ImageSource = str | Path | NDArray[Any] | ImageDataset | IndexedDataset | Iterable[Any]


def open_images(source: ImageSource, request: SplitRequest = _TRAINING_SPLIT) -> ImageDataset:
    """Open a path, an array, a sequence of image paths, or a torch or Hugging Face dataset.

    `request` selects among the splits of an .npz file, of Parquet files or of a DatasetDict.
    """
    if isinstance(source, ImageDataset):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with wrap_read_errors(f"the images in {path}"):
            images = _open_directory(path, request) if path.is_dir() else _open_container(path, request)
        return images or _open_single_image(path)
    with wrap_read_errors("the images"):
        if isinstance(source, Sequence) and all(isinstance(item, str | os.PathLike) for item in source):
            return ImageFiles.from_paths(source)
        if is_python_dataset(source):
            return open_python_dataset(source, request)
        array = convert_to_array(source)
        return ImageFiles.from_paths(array.ravel().tolist()) if array.dtype.kind == "U" else ImageArray(array)


def _open_directory(path: Path, request: SplitRequest) -> ImageDataset:
    if (path / "dataset_dict.json").exists() or (
        (path / "state.json").exists() and any(path.glob("*.arrow"))
    ):
        with require_extra("data"):
            import datasets
        return open_python_dataset(datasets.load_from_disk(str(path.absolute())), request)
    scan = DirectoryScan(path)
    parquet_paths = [name for name in scan.skipped if name.endswith(".parquet") and "/." not in f"/{name}"]
    if parquet_paths and not scan.images:
        return open_parquet_directory(path, parquet_paths, request)
    return ImageFiles.from_listing(DirectoryReader(path), scan.images, scan.directories, scan.skipped)


def _open_container(path: Path, request: SplitRequest) -> ImageDataset | None:
    """Return None if `path` is not a file of several images."""
    with path.open("rb") as file:
        header = file.read(512)
    for pattern, cause in _FAILED_DOWNLOAD_MESSAGES.items():
        if re.match(pattern, header):
            raise InputError(cause)
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return NpzImages(path, request) if header.startswith(b"PK") else ImageArray(StoredArray(path))
    if header.startswith(b"PAR1"):
        return ParquetImages([path])
    reader: ZipReader | TarReader
    if header.startswith(b"PK"):
        reader = ZipReader(path)
    elif _TAR_SUFFIX.fullmatch(path.name) or header[257:262] == b"ustar":
        reader = TarReader(path)
    else:
        return None
    return ImageFiles.from_listing(reader, reader.images, sorted(reader.directories), reader.skipped)


def _open_single_image(path: Path) -> ImageDataset:
    image = ImageFiles.from_paths([path])
    try:
        # For a single file, a decode failure is an argument error, not an `error` result.
        image.load(0, ResizeConfig((1, 1, 1), "stretch"))
    except UnreadableImageError as error:
        if IMAGE_EXTENSION.fullmatch(path.suffix):
            raise
        raise InputError(
            f"Cannot read {path}: it is not an image, nor a zip, tar, Parquet, .npz or .npy file. Convert it "
            "to an .npz file: numpy.savez('data.npz', x=images, y=labels), with uint8 images in NHWC."
        ) from error
    return image
