"""The current results of a run, kept consistent with its store."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from fissure.engine.data import image_codec
from fissure.engine.data.images import ImageDataset
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.image_states import Attachment
from fissure.engine.results.result import (
    ERROR,
    FOOLED,
    HELD,
    LABEL_CHECK_FAILED,
    LABEL_CHECK_PASSED,
    LEFT_OUT,
    REASON_MESSAGES,
    UNFINISHED,
    Result,
)
from fissure.engine.results.run import Run
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.stage import Stage

LABEL_CHECK, SUPERSEDED = "label_check", "superseded"
"""Keys of `other_queries`: label checks that changed no result, and searches whose result was replaced by
that of a label-only search.
"""
_OPEN_SET_NAMES_KEY = "open_names"


def get_pending_stages(
    plan: Plan, results: Mapping[int, Result], indices: Sequence[int], seed: int
) -> dict[int, Stage]:
    """Return the next stage by image index, for images whose result is not final."""
    stages = {index: plan.get_next_stage(results.get(index)) for index in indices}
    pending_stages = {index: stage for index, stage in stages.items() if stage}
    if plan.label_check:
        final_results = {index: results[index] for index in indices if index not in pending_stages}
        pending_stages |= plan.label_check.get_pending_stages(final_results, seed)
    return pending_stages


class ResultTracker:
    """Records results in memory and in the `RunStore`. Thread-safe."""

    def __init__(
        self, store: RunStore, results: dict[int, Result], preflight: PreflightResult, images: ImageDataset,
        plan: Plan, indices: Sequence[int], config: RunConfig,
    ) -> None:  # fmt: skip
        self._store, self._preflight, self._images = store, preflight, images
        self._plan, self._indices, self._suffix = plan, indices, image_codec.get_suffix(config.eight_bit)
        self._lock, self._seed = threading.Lock(), config.seed
        self.open_set_names: dict[str, str] = store.get_metadata(_OPEN_SET_NAMES_KEY, {})
        """By class index, the names that the model returned and that no class list contains."""
        self.results = results
        self.statuses = Counter(map(self._get_display_status, self.results.values()))
        self.recorded_count = 0
        """The number of results that this call's searches recorded."""

    def _get_display_status(self, result: Result) -> str:
        """Return the status of `result` for the progress bar, which ignores a pending label check."""
        return UNFINISHED if self._plan.get_next_stage(result) else result.status

    def record(
        self, index: int, digest: bytes, result: Result, encoded_image: bytes | None,
        final_state: Attachment | None = None,
    ) -> None:  # fmt: skip
        if (
            result.status == HELD
            and (current_result := self.results.get(index))
            and current_result.status == FOOLED
        ):
            # A group restarted, and this member has a success from a later stage or a smaller eps.
            self._preflight.query_counter.add("abandoned", result.attack_queries)
        elif replaced_result := self._save_result(index, digest, result, encoded_image, final_state):
            retained_count = 0 if result.inherited_from else result.queries - result.attack_queries
            self._preflight.query_counter.add("abandoned", replaced_result.queries - retained_count)

    def record_check(
        self, index: int, digest: bytes, result: Result, encoded_image: bytes | None,
        final_state: Attachment | None,
    ) -> None:  # fmt: skip
        """Record the label check's `result` for a `held` image."""
        assert self._plan.label_check
        if result.status == ERROR or (result.status == FOOLED and self._plan.label_check.extension):
            self.record_replacement(index, digest, result, encoded_image, final_state)
            return
        reason = LABEL_CHECK_PASSED if result.status == HELD else LABEL_CHECK_FAILED
        checked_result = self.results[index]._replace(reason=reason, detail=REASON_MESSAGES.get(reason))
        self._save_result(index, digest, checked_result, None, final_state)
        self._preflight.query_counter.add(LABEL_CHECK, result.queries)

    def record_replacement(
        self, index: int, digest: bytes, result: Result, encoded_image: bytes | None,
        final_state: Attachment | None,
    ) -> None:  # fmt: skip
        """Replace a `held` result with the result of a label-only search whose query count started at 0."""
        if replaced_result := self._save_result(index, digest, result, encoded_image, final_state):
            self._preflight.query_counter.add(SUPERSEDED, replaced_result.queries)

    def _save_result(
        self, index: int, digest: bytes, result: Result, encoded_image: bytes | None,
        final_state: Attachment | None,
    ) -> Result | None:  # fmt: skip
        """Return the result that `result` replaces."""
        self.store_class_names(result)
        result = self._store.add_result(index, digest, result, encoded_image, self._suffix, final_state)
        with self._lock:
            if replaced_result := self.results.get(index):
                self.statuses[self._get_display_status(replaced_result)] -= 1
            self.results[index] = result
            self.statuses[self._get_display_status(result)] += 1
            self.recorded_count += not result.inherited_from
        return replaced_result

    def store_class_names(self, result: Result) -> None:
        """Store the names of the open-set classes in `result`, which are recorded nowhere else."""
        if known_names := self._preflight.model.vocabulary.open_set_names:
            classes = result.label, result.target, result.clean_prediction, result.prediction
            self.add_open_set_names({str(i): known_names[i] for i in classes if i in known_names})

    def add_open_set_names(self, names: dict[str, str]) -> None:
        with self._lock:
            if names.keys() - self.open_set_names.keys():
                self.open_set_names = names | self.open_set_names
                self._store.set_metadata(_OPEN_SET_NAMES_KEY, self.open_set_names)

    def inherit_successes(self, previous_run: Run) -> None:
        """Reuse the successes of `previous_run`, the same run at a smaller eps."""
        indices_by_name = {self._images.names[index]: index for index in self._indices}
        for result in previous_run.results:
            index = indices_by_name[result.image]
            current_result = self.results.get(index)
            if result.status != FOOLED or (current_result and current_result.status == FOOLED):
                continue
            encoded_image = previous_run.read_adversarial_file(result)
            eps = result.inherited_from or previous_run.summary["settings"]["eps"]
            self.record(
                index, self._images.get_digest(index), result._replace(inherited_from=eps), encoded_image
            )

    def _get_pending_stages(self) -> dict[int, Stage]:
        return get_pending_stages(self._plan, self.results, self._indices, self._seed)

    def get_pending_groups(self, stage: Stage) -> list[Sequence[int]]:
        """Return the index groups pending for `stage`. An interrupted group restarts, for reproducibility."""
        pending_indices = {
            index for index, pending_stage in self._get_pending_stages().items() if pending_stage is stage
        }
        group_size = stage.attack.group_size
        if group_size is None:
            return [sorted(pending_indices)] if pending_indices else []
        groups = (
            self._indices[start : start + group_size] for start in range(0, len(self._indices), group_size)
        )
        return [group for group in groups if pending_indices.intersection(group)]

    def get_rows(self) -> dict[int, Result]:
        """Return the rows of results.csv, by image index."""
        rows, pending_stages, labels = {}, self._get_pending_stages(), self._preflight.labels
        for index in self._indices:
            if (result := self.results.get(index)) is None:
                label = None if labels is None else int(labels[index])
                rows[index] = Result(self._images.names[index], label, UNFINISHED)
            elif result.status != LEFT_OUT:
                rows[index] = result._replace(status=UNFINISHED) if index in pending_stages else result
        return rows
