"""A worker's slots. Each slot is one row of every array in a set of device arrays."""

import copy
import io
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import DTypeLike

from fissure.engine.attacks import final_state
from fissure.engine.attacks.context import AttackContext
from fissure.engine.core.arrays import Array
from fissure.engine.core.prior_files import CORRUPT_ARCHIVE_ERRORS
from fissure.engine.device.cpu import Device, Step
from fissure.engine.kernels.buffers import SLOT_STATE, SlotBuffers
from fissure.engine.kernels.registry import Kernel


class HostState(Protocol):
    """Per-slot search state in host memory, which checkpoints must include."""

    def save_slot(self, slot: int) -> np.ndarray: ...

    def restore_slot(self, slot: int, state: np.ndarray, /) -> None: ...


class SlotPool:
    def __init__(self, device: Device, slot_count: int, task: AttackContext) -> None:
        self.device, self.count = device, slot_count
        self._arrays: list[Array] = []
        self._initialised_arrays: list[Array] = []
        self._host_states: list[HostState] = []  # a list, so that views register with their pool
        self.buffers = SlotBuffers(
            slot_states=device.zeros((slot_count,), SLOT_STATE),
            clean=self.allocate(np.float32, task.shape, from_start=True),
            candidate=self.allocate(np.float32, task.shape),
            is_probe=self.allocate(np.int32),
            eps=np.float32(task.eps),
            eight_bit=task.eight_bit,
        )
        self.radii: Array = (
            self.allocate(np.float32)
            if task.minimises_eps
            else device.upload(np.full(slot_count, task.eps, np.float32))
        )
        """[slot]. The current bound on each slot's perturbation. Only `--eps min` changes it."""

    def allocate(self, dtype: DTypeLike, shape: tuple[int, ...] = (), from_start: bool = False) -> Array:
        """Allocate one row per slot. Rows are swapped with their image, and not cleared on slot reuse.

        With `from_start`, a new image's row is filled from the attack's `create_initial_state`.
        """
        self._arrays.append(self.device.zeros((self.count, *shape), dtype))
        if from_start:
            self._initialised_arrays.append(self._arrays[-1])
        return self._arrays[-1]

    def register_host_state(self, state: HostState) -> None:
        """Include `state` in each slot's checkpoint. The format supports only one host state."""
        if self._host_states:
            raise RuntimeError("This SlotPool already has a registered host state.")
        self._host_states.append(state)

    def create_view(self, slot_states: Array) -> SlotPool:
        """Return a pool with the same arrays, for a nested attack that is controlled by `slot_states`."""
        view = copy.copy(self)
        view.buffers = self.buffers._replace(slot_states=slot_states)
        return view

    def load_images(self, slots: Sequence[int], initial_states: Sequence[Sequence[np.ndarray]]) -> None:
        """Load new images. Each initial state is the clean image, then its `create_initial_state` rows."""
        for array, values in zip(self._initialised_arrays, zip(*initial_states, strict=True), strict=True):
            self.device.write_rows(array, slots, values)

    def save_slot(self, slot: int) -> bytes:
        """Serialise the search state of `slot`, so that it can be restored into any slot on any device."""
        stream = io.BytesIO()
        rows = (self.device.read(array, [slot]) for array in (self.buffers.slot_states, *self._arrays))
        host_state = self._host_states[0].save_slot(slot) if self._host_states else np.empty(0)
        np.savez(stream, *rows, host_state)
        return stream.getvalue()

    def save_final_states(self, slots: Sequence[int], slot_states: np.ndarray) -> list[bytes]:
        """Serialise the final state of each failed search in `slots` compactly.

        A slot's image must be loaded before `restore_slot` restores that state.
        """
        layout, (clean_images, *arrays) = (
            self._hash_layout(),
            (self.device.read(a, slots) for a in self._arrays),
        )
        return [
            final_state.encode_state(
                [slot_states[slot : slot + 1], *(array[row_index : row_index + 1] for array in arrays)],
                self._host_states[0].save_slot(slot) if self._host_states else np.empty(0),
                clean_images[row_index],
                layout,
            )
            for row_index, slot in enumerate(slots)
        ]

    def _hash_layout(self) -> bytes:
        layouts = list(map(_get_row_layout, (self.buffers.slot_states, *self._arrays)))
        return zlib.crc32(repr(layouts).encode()).to_bytes(4)

    def _decode_checkpoint(self, slot: int, checkpoint: bytes) -> list[np.ndarray] | None:
        """Return the slot state, a row of each array, and the host state."""
        if not checkpoint.startswith(final_state.MAGIC):
            try:
                with NpzFile(io.BytesIO(checkpoint)) as archive:
                    return list(archive.values())
            except CORRUPT_ARCHIVE_ERRORS:
                return None
        arrays, clean = (
            (self.buffers.slot_states, *self._arrays[1:]),
            self.device.read(self._arrays[0], [slot]),
        )
        templates = [np.empty((1, *array.shape[1:]), array.dtype) for array in arrays]
        decoded_state = final_state.decode_state(checkpoint, templates, clean[0], self._hash_layout())
        return decoded_state and [decoded_state[0][0], clean, *decoded_state[0][1:], decoded_state[1]]

    def restore_slot(self, slot: int, checkpoint: bytes, key: int) -> np.void | None:
        """Restore `slot` and return its state, or None on a corrupt `checkpoint` or key/layout mismatch."""
        if len(decoded_arrays := self._decode_checkpoint(slot, checkpoint) or []) < 2:
            return None
        slot_states, *rows, host_state = decoded_arrays
        arrays = self.buffers.slot_states, *self._arrays
        if list(map(_get_row_layout, (slot_states, *rows))) != list(map(_get_row_layout, arrays)):
            return None
        slot_states, *rows = (
            row.view(array.dtype) for row, array in zip((slot_states, *rows), arrays, strict=True)
        )
        if slot_states[0]["key"] != key:
            return None
        for array, row in zip(self._arrays, rows, strict=True):
            self.device.write_rows(array, [slot], row)
        for state in self._host_states:
            state.restore_slot(slot, host_state)
        slot_state: np.void = slot_states[0]
        return slot_state

    def bind(self, kernel: Kernel, *arguments: Any) -> Step:
        return self.device.bind(kernel, *arguments)

    def swap_slots(self, slots: Sequence[int], other_slots: Sequence[int]) -> None:
        """Swap the rows of every array except `slot_states`, which the scheduler rewrites."""
        self.device.swap_rows(self._arrays, slots, other_slots)


def _get_row_layout(array: Array) -> tuple[object, ...]:
    """Return a row's shape and field types. Field names are omitted, so renaming keeps checkpoints valid."""
    return array.shape[1:], [field[1:] for field in array.dtype.descr]
