"""A float16 copy of the model, which the search uses where it is faster and its scores match the model's."""

import time
from collections.abc import Sequence

import numpy as np
import onnx

from fissure.engine.core.arrays import Array, Floats
from fissure.engine.core.errors import ModelError
from fissure.engine.device.network import BoundNetwork, Network
from fissure.engine.victim.victim import Victim

_MAX_RELATIVE_ERROR = 0.01  # relative to an image's top score minus its median score
_MIN_SPEEDUP = 1.1
_TIMED_CALL_COUNT = 3
_COMPARED_ROW_COUNT = 16
_LINEAR_OPERATORS = ("Conv", "Gemm", "MatMul")


def convert_to_float16(model: bytes) -> bytes:
    """Convert `model`, except its last linear layer: float16 logits near 10 are 0.008 apart."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    proto = onnx.load_model_from_string(model)
    for index, node in enumerate(proto.graph.node):
        node.name = f"node_{index}"
    linear_indices = [
        index for index, node in enumerate(proto.graph.node) if node.op_type in _LINEAR_OPERATORS
    ]
    head_names = [node.name for node in proto.graph.node[max(linear_indices, default=0) :]]
    converted_proto = convert_float_to_float16(proto, keep_io_types=True, node_block_list=head_names)
    _bypass_round_trips(converted_proto.graph)
    return bytes(converted_proto.SerializeToString())


def _bypass_round_trips(graph: onnx.GraphProto) -> None:
    """Remove the redundant float32 -> float16 -> float32 casts that the converter inserts in `graph`."""
    casts = [node for node in graph.node if node.op_type == "Cast"]
    target_types = [onnx.helper.get_node_attr_value(node, "to") for node in casts]
    cast_inputs = {
        node.output[0]: node.input[0]
        for node, target_type in zip(casts, target_types, strict=True)
        if target_type == onnx.TensorProto.FLOAT16
    }
    for node, target_type in zip(casts, target_types, strict=True):
        if target_type == onnx.TensorProto.FLOAT:
            node.input[0] = cast_inputs.get(node.input[0], node.input[0])


def compute_relative_error(actual: Floats, expected: Floats) -> float:
    """The largest score error relative to its image's score spread. NaN or infinite after an overflow."""
    is_masked = np.isneginf(expected) & np.isneginf(actual)
    actual, expected = np.where(is_masked, 0, actual), np.where(is_masked, 0, expected)
    spreads = np.abs(expected[:, 0]) if expected.shape[1] == 1 else expected.max(1) - np.median(expected, 1)
    return float((np.abs(actual - expected).max(1) / np.maximum(spreads, np.finfo(np.float32).tiny)).max())


class Float16Switch:
    """Selects float32 or float16 inference for one worker. The initial selection is float32."""

    def __init__(self, victim: Victim, inference: BoundNetwork, candidates: Array, scores: Array) -> None:
        self.inference = self._model_inference = inference
        self._victim, self._candidates, self._scores = victim, candidates, scores
        self._remaining_seconds = victim.device.float16_delay_seconds

    @property
    def is_active(self) -> bool:
        return self.inference is not self._model_inference

    def update(self, row_count: int, elapsed_seconds: float) -> None:
        """Accumulate `elapsed_seconds`, and benchmark the float16 model after `float16_delay_seconds`."""
        if self._remaining_seconds is None or 4 * row_count < len(self._candidates):
            return
        self._remaining_seconds -= elapsed_seconds
        if self._remaining_seconds <= 0:
            self._remaining_seconds = None
            self._try_copy(row_count)

    def matches_float32_scores(self, slots: Sequence[int], purpose: str = "recheck") -> bool:
        """Return whether the last scores of `slots` match the float32 model's within the tolerance."""
        device = self._victim.device
        expected = self._victim.predict(device.read(self._candidates, slots), purpose).scores
        return compute_relative_error(device.read(self._scores, slots), expected) <= _MAX_RELATIVE_ERROR

    def deactivate(self) -> None:
        self.inference = self._model_inference

    def _try_copy(self, row_count: int) -> None:
        network = self._victim.runner.network
        assert network
        if network.has_external_weights:
            return
        model_seconds = self._time_call(self._model_inference, row_count)
        try:
            float16_network = Network(convert_to_float16(network.model), network.device, channels_last=True)
            inference = self._model_inference.rebind(float16_network)
            is_faster = self._time_call(inference, row_count) * _MIN_SPEEDUP < model_seconds
        except ModelError, MemoryError, ValueError:  # an operator lacks float16, or memory is exhausted
            is_faster = False
        if is_faster and self.matches_float32_scores(range(min(row_count, _COMPARED_ROW_COUNT)), "preflight"):
            self.inference = inference

    def _time_call(self, inference: BoundNetwork, row_count: int) -> float:
        durations = []
        for _ in range(_TIMED_CALL_COUNT):
            start_time = time.perf_counter()
            self._victim.query_counter.add("preflight", inference(row_count))
            self._victim.device.read(self._scores, [0])
            durations.append(time.perf_counter() - start_time)
        return min(durations)
