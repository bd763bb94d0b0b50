"""The messages between the driver and its actors, which share no file system."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.registry import ATTACKS
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.versions import get_versions
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.result import Result
from fissure.engine.scheduler.auto import OutputTraits
from fissure.engine.scheduler.search_config import SearchConfig
from fissure.engine.victim.graph_outputs import ScoreOutput
from fissure.engine.victim.onnx_file import OnnxFile, find_weights_directory, list_external_files, load_onnx


@dataclass(frozen=True)
class FileBundle:
    """A file and its external weights, keyed by their paths relative to its directory."""

    main_name: str
    contents: dict[str, bytes]

    @classmethod
    def from_file(cls, path: Path) -> FileBundle:
        return cls(path.name, {path.name: path.read_bytes()})

    @classmethod
    def from_onnx_file(cls, path: Path) -> FileBundle:
        model, _ = load_onnx(path)
        return cls(path.name, {path.name: model.SerializeToString()} | _read_external_weights(path, model))

    def unpack(self, directory: Path) -> Path:
        for name, content in self.contents.items():
            if not (path := (directory / name).resolve()).is_relative_to(directory.resolve()):
                raise InputError(f"{self.main_name} stores its weights in {name}, outside its directory.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return directory / self.main_name


def _read_external_weights(path: Path, model: onnx.ModelProto) -> dict[str, bytes]:
    directory = find_weights_directory(path)
    return {name: (directory / name).read_bytes() for name in list_external_files(model)}


@dataclass(frozen=True)
class ActorConfig:
    """The arguments of `Actor.initialize` that all actors share."""

    version: str
    search_config: SearchConfig
    output_traits: OutputTraits
    attacks: dict[str, type[Attack]]
    """The driver's registry, which may include a user's attacks."""
    graph: FileBundle
    """The model with its preprocessing."""
    output: ScoreOutput
    victim_fields: dict[str, Any]
    """The fields of `Victim` that the preflight determined."""
    prior: FileBundle | None
    surrogates: list[FileBundle]
    keeps_checkpoints: bool

    @classmethod
    def create(
        cls,
        search_config: SearchConfig,
        output_traits: OutputTraits,
        preflight: PreflightResult,
        keeps_checkpoints: bool,
    ) -> ActorConfig:
        model, victim, context = preflight.model, preflight.victim, search_config.context
        assert isinstance(model, OnnxFile) and victim.runner.network
        return cls(
            get_versions()["fissure"],
            search_config,
            output_traits,
            ATTACKS,
            FileBundle(
                model.name,
                {model.name: victim.runner.network.model} | _read_external_weights(model.path, model.proto),
            ),
            model.output,
            {
                "fixed_batch": victim.fixed_batch,
                "unbatched": victim.unbatched,
                "reads_logits": victim.reads_logits,
                "tolerance": victim.tolerance,
            },
            FileBundle.from_file(context.prior) if context.prior else None,
            list(map(FileBundle.from_onnx_file, context.surrogates)),
            keeps_checkpoints,
        )


class WorkItem(NamedTuple):
    image_index: int
    name: str
    image: EncodedImage | UnreadableImageError
    previous_result: Result | None
    checkpoint: bytes | None


class ActorRequest(NamedTuple):
    stage_index: int
    pending_count: int
    total_count: int
    """`pending_count` and `total_count` are per actor."""
    items: list[WorkItem]
    queue_empty: bool
    stop: bool


@dataclass
class ActorResponse:
    """The events since the previous response."""

    records: list[tuple[int, bytes, Result, bytes | None]] = field(default_factory=list)
    checkpoints: list[tuple[int, bytes]] = field(default_factory=list)
    final_states: list[tuple[int, bytes]] = field(default_factory=list)
    other_rows: Counter[str] = field(default_factory=Counter)
    query_count: int = 0
    requested_count: int = 0
    """The number of images that the actor's blocked workers have requested."""
    is_idle: bool = True
    device: str = ""
    parallelism: dict[str, int] = field(default_factory=dict)
