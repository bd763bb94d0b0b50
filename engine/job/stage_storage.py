"""Storage of one stage's results and search states in the run store."""

from collections.abc import Callable

from fissure.engine.results.image_states import SEARCH_STATE_PREFIX, Attachment
from fissure.engine.results.result import Result
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.stage import Stage

type RecordWithState = Callable[[int, bytes, Result, bytes | None, Attachment | None], None]


def get_state_name(plan: Plan, stage: Stage) -> str:
    """Return the name of the attachment with the final states of `stage`. It is independent of the budget."""
    is_extension = bool(plan.label_check and stage is plan.label_check.extension)
    return SEARCH_STATE_PREFIX + stage.name + "-extension" * is_extension


class StageStorage:
    """Implements `CheckpointStore`. A final state is stored in one transaction with the image's result."""

    def __init__(self, store: RunStore, state_name: str, record: RecordWithState) -> None:
        self._store, self._state_name, self._record = store, state_name, record
        self._final_states: dict[int, bytes] = {}

    @property
    def keeps_checkpoints(self) -> bool:
        return self._store.keeps_checkpoints

    def save_checkpoint(self, index: int, state: bytes) -> None:
        self._store.states.save_checkpoint(index, state)

    def save_final_state(self, index: int, state: bytes) -> None:
        self._final_states[index] = state

    def load_checkpoint(self, index: int) -> bytes | None:
        """Return the state of an interrupted search, or else the final state saved by a run with a smaller
        budget.
        """
        states = self._store.states
        return states.load_checkpoint(index) or states.load_attachment(index, self._state_name)

    def record(self, index: int, digest: bytes, result: Result, encoded_image: bytes | None) -> None:
        state = self._final_states.pop(index, None)
        attachment = None if state is None else Attachment(self._state_name, state)
        self._record(index, digest, result, encoded_image, attachment)
