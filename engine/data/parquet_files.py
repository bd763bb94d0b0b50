"""Image datasets in Parquet files, as the Hugging Face Hub stores them: one encoded image per row."""

import json
import re
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError, UnreadableImageError, get_first_line, require_extra
from fissure.engine.data.column_roles import find_image_column, find_label_column
from fissure.engine.data.dataset import MAX_IMAGES, StoredLabels, stack_labels
from fissure.engine.data.image_files import ImageFiles
from fissure.engine.data.split_names import SplitRequest
from fissure.engine.data.text import wrap_read_errors

MAX_ROW_GROUP_BYTES = 2**31
_CACHED_ROW_GROUP_COUNT = 2
_SHARD_SUFFIX = re.compile(r"[-_]?(part[-_])?\d+(-of-\d+.*)?$")


def open_parquet_directory(root: Path, paths: Sequence[str], request: SplitRequest) -> ParquetImages:
    """`paths` are shard paths, such as data/test-00000-of-00002.parquet or test/0000.parquet."""
    shards: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(paths):
        shards[_SHARD_SUFFIX.sub("", path.removesuffix(".parquet")).rstrip("/")].append(root / path)
    if len({name.rpartition("/")[0] for name in shards}) == 1:
        shards = {name.rpartition("/")[2]: files for name, files in shards.items()}
    split = request.choose_split(shards, lambda name: ParquetImages(shards[name]).has_labels())
    images = ParquetImages(shards[split])
    images.split = split
    images.notes += request.describe_choice(shards, split)
    return images


class _ParquetReader:
    """A `FileReader` whose paths are row indices. Parquet is decompressed one row group at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        with require_extra("data"):
            import pyarrow
            import pyarrow.parquet
        self._pyarrow, self._lock = pyarrow, threading.Lock()
        self._row_groups: list[tuple[Path, int]] = []
        self._offsets = [0]
        self.paths = [path.absolute() for path in paths]
        self.schema = pyarrow.parquet.read_schema(paths[0])
        candidates = [field.name for field in self.schema if self._is_image_type(field.type)]
        self.image_column = find_image_column(self.schema.names, candidates)
        for path in self.paths:
            metadata = pyarrow.parquet.read_metadata(path)
            if metadata.schema.to_arrow_schema().names != self.schema.names:
                raise InputError(f"{path.name} and {paths[0].name} have different columns. Give one file")
            for index in range(metadata.num_row_groups):
                if metadata.row_group(index).total_byte_size > MAX_ROW_GROUP_BYTES:
                    raise InputError(
                        f"a row group of {path.name} exceeds the limit of {MAX_ROW_GROUP_BYTES >> 30} GiB. "
                        "Write it with a smaller row_group_size"
                    )
                self._row_groups.append((path, index))
                self._offsets.append(self._offsets[-1] + metadata.row_group(index).num_rows)
        self.row_count = self._offsets[-1]
        if not 0 < self.row_count <= MAX_IMAGES:
            raise InputError(f"it has {self.row_count:,} rows, and there must be from 1 to {MAX_IMAGES:,}")
        self._get_row_group = lru_cache(_CACHED_ROW_GROUP_COUNT)(self._read_row_group)

    def _is_image_type(self, column_type: Any) -> bool:
        types = self._pyarrow.types
        if types.is_struct(column_type):
            return bool(column_type.get_field_index("bytes") >= 0)
        return bool(types.is_binary(column_type) or types.is_large_binary(column_type))

    def _read_row_group(self, group_index: int) -> Any:
        path, index = self._row_groups[group_index]
        with self._pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read_row_group(index, [self.image_column], use_threads=False).column(0)

    def read_file(self, path: str) -> bytes:
        group_index = bisect_right(self._offsets, int(path)) - 1
        try:
            with self._lock:
                cell = self._get_row_group(group_index)[int(path) - self._offsets[group_index]].as_py()
        except (self._pyarrow.ArrowException, IndexError) as error:
            raise UnreadableImageError(f"the Parquet file is corrupt ({get_first_line(error)})") from error
        # A path in a downloaded file could name any local file, so it is not followed.
        content: bytes | None = cell["bytes"] if isinstance(cell, dict) else cell
        if not content:
            raise UnreadableImageError(
                "the row has no image bytes. Load the file with `datasets`, and pass it to `evaluate`"
            )
        return content

    def read_column(self, column: str) -> list[Any]:
        values = []
        for path in self.paths:
            with self._pyarrow.parquet.ParquetFile(path) as file:
                values += file.read([column]).column(0).to_pylist()
        return values

    def get_class_names(self) -> dict[str, list[str]]:
        """The names of each `ClassLabel` column, which `datasets` stores in the schema's metadata."""
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            return {
                column: list(map(str, label_type["names"]))
                for column, feature in features.items()
                if isinstance(feature, dict) and "names" in (label_type := feature.get("feature", feature))
            }
        return {}


class ParquetImages(ImageFiles):
    has_file_names = False

    def __init__(self, paths: Sequence[Path]) -> None:
        self._parquet = _ParquetReader(paths)
        super().__init__(self._parquet, [str(index) for index in range(self._parquet.row_count)])

    def has_labels(self) -> bool:
        """False for a split whose labels are withheld, which the Hub writes as -1."""
        with suppress(InputError):
            return (labels := self.get_stored_labels()) is not None and labels.labels[0] not in (-1, None)
        return True

    def get_stored_labels(self, column: str | None = None) -> StoredLabels | None:
        reader, class_names = self._parquet, self._parquet.get_class_names()
        with wrap_read_errors(f"the labels in {reader.paths[0]}"):
            columns = [name for name in reader.schema.names if name != reader.image_column]
            if not (column := find_label_column(columns, list(class_names), column)):
                return None
            labels = stack_labels(reader.read_column(column))
        return StoredLabels(f"{column} in {reader.paths[0].name}", labels, None, class_names.get(column, ()))
