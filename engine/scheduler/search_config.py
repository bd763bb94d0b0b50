"""Search configuration derived by the preflight, and the interfaces through which a search does I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fissure.engine.attacks.context import AttackContext
from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.kernels.slot_update import OUTPUT_KINDS, OutputSpec
from fissure.engine.results.result import MAX_QUERIES_PER_LOSS_CHANGE, Result
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.stage import Stage
from fissure.engine.threat.criteria import Criterion
from fissure.engine.threat.pipeline import InputPipeline
from fissure.engine.victim.output_decoder import OutputDecoder
from fissure.engine.victim.partial_outputs import MAX_TOP_K

_MARGIN_DECODER = OutputDecoder("logit", 2)  # decodes the margin that a criterion's kernel writes

type RecordResult = Callable[[int, bytes, Result, bytes | None], None]
"""Takes an image's index, its digest, its result, and the encoded success or last failed candidate."""


class ImageReader(Protocol):
    def get_name(self, index: int, /) -> str: ...

    def fetch(self, index: int, /) -> EncodedImage: ...


class CheckpointStore(Protocol):
    """Stores the state of interrupted searches, by image index."""

    @property
    def keeps_checkpoints(self) -> bool: ...

    def save_checkpoint(self, index: int, state: bytes, /) -> None: ...

    def save_final_state(self, index: int, state: bytes, /) -> None:
        """Called before the result of a failed search is recorded. `state` is empty if it is too large."""

    def load_checkpoint(self, index: int, /) -> bytes | None: ...


@dataclass(frozen=True)
class SearchResources:
    """One stage's source of images and destination of results."""

    take_indices: Callable[[int], list[int]]
    """Removes up to the given number of image indices from the queue."""
    images: ImageReader
    previous_results: Mapping[int, Result]
    """The results of the earlier stages, by image index."""
    record: RecordResult
    checkpoints: CheckpointStore
    decoded_images: Mapping[int, Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class SearchConfig:
    """The settings of a search. It contains no model or image data, so it can be pickled for Ray actors."""

    run: RunConfig
    context: AttackContext
    pipeline: InputPipeline
    labels: Integers | None
    targets: Integers | int | None
    """Target classes: per image, or one for all. In a targeted run, None selects a random one per image."""
    decoder: OutputDecoder
    search_decoder: OutputDecoder
    repeat_count: int
    criterion: Criterion | None = None
    label_sets: Sequence[str] | None = None

    def create_output_spec(self, stage: Stage) -> OutputSpec:
        decoder, top_k = _MARGIN_DECODER if self.criterion else self.search_decoder, self.run.top_k
        truncates_scores = top_k > 0 and not (decoder.is_list or decoder.is_single)
        return OutputSpec(
            OUTPUT_KINDS[decoder.kind],
            np.float32(decoder.threshold),
            self.context.targeted,
            stage.attack.success_period,
            stage.attack.label_only or not self.context.has_scores,
            stage.stall_timeout,
            MAX_QUERIES_PER_LOSS_CHANGE,
            top_k=(top_k or MAX_TOP_K) if decoder.is_list else top_k * truncates_scores,
            truncates_scores=truncates_scores,
        )
