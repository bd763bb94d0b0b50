"""The GPU time of a search step, excluding inference. It needs no CUDA provider in onnxruntime."""

import argparse
import statistics
import time

import numpy as np

from bench.common import print_table
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.registry import create_attack
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.device.cuda import CudaDevice
from fissure.engine.kernels.buffers import RUNNING, SLOT_STATE
from fissure.engine.kernels.slot_update import LOGITS, OutputSpec, update_slot_state

WORKLOADS = {"4,096 digits": (4096, (1, 28, 28), 10), "256 photos": (256, (3, 224, 224), 1000)}
STEP_COUNT, ROUND_COUNT, SCORE_SET_COUNT = 50, 5, 16


def measure_step_microseconds(
    device: CudaDevice, attack_name: str, slot_count: int, shape: tuple[int, int, int], class_count: int
) -> str:
    """Time search steps on random scores whose top class is always the label, so no slot terminates."""
    rng, context = (
        np.random.default_rng(0),
        AttackContext(shape, 8 / 255, True, 1000, class_count, device=device),
    )
    attack, slots = create_attack(attack_name, context, {}), SlotPool(device, slot_count, context)
    steps, slot_indices = attack.create_steps(slots), list(range(slot_count))
    images = rng.integers(0, 256, (slot_count, *shape)).astype(np.float32) / 255
    initial_state = attack.create_initial_state(images, np.zeros(slot_count, int))
    slots.load_images(slot_indices, list(zip(images, *initial_state, strict=True)))
    slot_states = np.zeros(slot_count, SLOT_STATE)
    slot_states["key"], slot_states["state"], slot_states["budget"] = slot_indices, RUNNING, context.budget
    device.write(slots.buffers.slot_states, slot_states)
    scores = rng.random((SCORE_SET_COUNT, slot_count, class_count), np.float32) + 2 * (
        np.arange(class_count) == 0
    )
    output_spec = OutputSpec(LOGITS, np.float32(0), False)
    update_steps = [
        slots.bind(update_slot_state, slots.buffers, device.upload(np.float32(score_set)), output_spec)
        for score_set in scores
    ]
    enqueue_seconds, total_seconds = [], []
    for _ in range(ROUND_COUNT + 1):
        start_time = time.perf_counter()
        for step_index in range(STEP_COUNT):
            for step in (*steps, update_steps[step_index % SCORE_SET_COUNT]):
                step(slot_count)
        enqueue_seconds.append(time.perf_counter() - start_time)
        query_counts = device.read(slots.buffers.slot_states)["queries"]
        total_seconds.append(time.perf_counter() - start_time)
    assert (query_counts == STEP_COUNT * (ROUND_COUNT + 1)).all()
    return "{:,.0f} ({:,.0f})".format(
        *(
            1e6 * statistics.median(durations[1:]) / STEP_COUNT
            for durations in (total_seconds, enqueue_seconds)
        )
    )


def main(device: CudaDevice) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attacks", nargs="+", default=["mosaic", "energy", "square", "rays", "nes"])
    table_rows = [
        [name, *(measure_step_microseconds(device, name, *workload) for workload in WORKLOADS.values())]
        for name in parser.parse_args().attacks
    ]
    print_table([f"µs a step (of the host's), {device.describe()}", *WORKLOADS], table_rows)


if __name__ == "__main__":
    main(CudaDevice())
