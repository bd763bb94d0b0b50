"""Replay of another run's adversarial images on a model. Each passes the same verification as a success."""

import copy
import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, repeat
from pathlib import Path
from typing import NamedTuple

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data import image_codec
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import Step
from fissure.engine.job.stage_storage import StageStorage
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.image_states import Attachment
from fissure.engine.results.result import ERROR, HELD, REPLAY, Result
from fissure.engine.results.run import Run
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.requests import INVALID_OUTPUT_MESSAGE, AttackRequest, RequestProcessor
from fissure.engine.scheduler.search_config import SearchConfig, SearchResources
from fissure.engine.scheduler.stage import Stage
from fissure.engine.scheduler.verification import SuccessCandidate, verify_candidates
from fissure.engine.threat import norms
from fissure.engine.threat.pipeline import CleanImage, SavedImage
from fissure.engine.victim.victim import QueryCounter


class ReplayOutcome(NamedTuple):
    result: Result
    """`held` if the image did not fool the model, or could not be used."""
    is_usable: bool
    """False if the file is not within eps of this run's clean image, for example if the input
    size differs.
    """


@dataclass
class _NoSearch(Attack):
    def create_steps(self, slots: SlotPool) -> list[Step]:
        return []


class _SavedCandidate(CleanImage):
    """A `CleanImage` whose `encode_candidate` returns an existing file, for verification of a replay."""

    def __init__(self, content: bytes, saved: SavedImage) -> None:
        self._content, self._saved = content, saved

    def encode_candidate(self, candidate: Floats) -> tuple[bytes, SavedImage]:
        return self._content, self._saved


class Replay:
    """Replays saved successes. Each outcome is cached by file hash, so a resume repeats no query."""

    def __init__(
        self, source_run: Run, successes: Mapping[int, Result], preflight: PreflightResult,
        config: SearchConfig, images: ImageDataset, store: RunStore,
    ) -> None:  # fmt: skip
        """`successes` are the results of `source_run` to replay, by image index."""
        self.source_run, self.successes = source_run, successes
        self._preflight, self._config, self._images, self._store = preflight, config, images, store
        self._hashes = {
            index: hashlib.sha256(source_run.read_adversarial_file(result)).hexdigest()
            for index, result in successes.items()
        }
        self.outcomes: dict[int, ReplayOutcome] = {}
        for index, file_hash in self._hashes.items():
            if content := store.states.load_attachment(index, REPLAY):
                stored_hash, is_usable, values = json.loads(content)
                if stored_hash == file_hash:
                    self.outcomes[index] = ReplayOutcome(Result(*values), is_usable)

    @property
    def is_complete(self) -> bool:
        return len(self.outcomes) == len(self.successes)

    def run(self, should_stop: Callable[[], bool], on_result: Callable[[Result], None]) -> None:
        """Replay the images without an outcome.

        `should_stop` is called after each round of chunks, and `on_result` before a result is stored.
        """
        victim, thread_count = self._preflight.victim, self._config.run.workers
        thread_count = thread_count or self._preflight.model.thread_count
        chunk_size = 1 if self._config.pipeline.perturbs_source else victim.verification_chunk_size
        chunks = batched(sorted(self.successes.keys() - self.outcomes.keys()), chunk_size, strict=False)
        with ThreadPoolExecutor(thread_count) as executor:
            for round_chunks in batched(chunks, thread_count, strict=False):
                try:
                    list(executor.map(self._replay_chunk, round_chunks, repeat(on_result)))
                except KeyboardInterrupt:
                    victim.cancel()
                    raise
                if should_stop():
                    return

    def _replay_chunk(self, indices: Sequence[int], on_result: Callable[[Result], None]) -> None:
        victim, results = copy.copy(self._preflight.victim), dict[int, Result]()
        victim.query_counter = QueryCounter()
        storage = StageStorage(
            self._store, REPLAY, lambda index, _, result, *__: results.update({index: result})
        )
        resources = SearchResources(lambda _: [], self._images, {}, storage.record, storage)
        stage = Stage(REPLAY, _NoSearch(self._config.context), self._config.repeat_count or 1)
        processor = RequestProcessor(self._config, stage, victim, resources)
        try:
            requests = processor.prepare_requests(indices)
            candidates = {r.image_index: c for r in requests if (c := self._create_candidate(r))}
            if candidates:
                verify_candidates(processor, list(candidates.values()))
        finally:
            for purpose, row_count in victim.query_counter.drain().items():
                is_query = purpose in ("recheck", "repeat")
                self._preflight.query_counter.add(REPLAY if is_query else purpose, row_count)
        for request in requests:
            candidate = candidates.get(request.image_index)
            result = request.result._replace(status=HELD, queries=candidate.queries if candidate else 0)
            if candidate and candidate.has_invalid_output:
                result = result._replace(status=ERROR, detail=INVALID_OUTPUT_MESSAGE)
            results.setdefault(request.image_index, result)
        unusable_indices = {request.image_index for request in requests} - candidates.keys()
        for index, result in results.items():
            on_result(result)
            self.outcomes[index] = outcome = ReplayOutcome(result, index not in unusable_indices)
            if result.status != ERROR:  # a resume retries an error
                content = json.dumps([self._hashes[index], outcome.is_usable, result]).encode()
                self._store.states.save_attachment(index, Attachment(REPLAY, content))

    def _create_candidate(self, request: AttackRequest) -> SuccessCandidate | None:
        success = self.successes[request.image_index]
        content = self.source_run.read_adversarial_file(success)
        try:
            saved_image = self._decode_file(request.image, success, content)
        except UnreadableImageError:
            self._require_readable(success)
            return None  # the file has another shape
        if not norms.is_within_eps(saved_image.distance, request.radius):
            return None
        request.image = _SavedCandidate(content, saved_image)
        # On a randomised model, verification adds each of its repeats to the query count.
        return SuccessCandidate(request, saved_image.model_input, int(not self._config.repeat_count), 0)

    def _require_readable(self, success: Result) -> None:
        if directory := self.source_run.directory:
            try:
                image_codec.read_image(directory, success.file, None)
            except UnreadableImageError as error:
                raise InputError(f"{directory}: {error} Rerun its command to restore it.") from error

    def _decode_file(self, clean_image: CleanImage, success: Result, content: bytes) -> SavedImage:
        if self.source_run.directory:
            return clean_image.read_saved_image(self.source_run.directory, success.file)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / f"image{image_codec.get_suffix(self._config.run.eight_bit)}"
            path.write_bytes(content)
            return clean_image.read_saved_image(path.parent, path.name)
