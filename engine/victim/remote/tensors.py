"""Request and response bodies: tensors as JSON, or as raw bytes in the binary extension."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}


def encode_request(
    name: str, datatype: str, values: NDArray[Any], output_names: Sequence[str], binary: bool
) -> tuple[bytes, dict[str, str]]:
    """Return the request body and headers. An empty `output_names` requests all outputs."""
    tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
    request: dict[str, Any] = {"inputs": [tensor]}
    if output_names:
        output_options = {"parameters": {"binary_data": True}} if binary else {}
        request["outputs"] = [{"name": output, **output_options} for output in output_names]
    elif binary:  # JSON cannot represent an FP16 output
        request["parameters"] = {"binary_data_output": True}
    if not binary:
        tensor["data"] = values.ravel()
        return orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY), {"Content-Type": "application/json"}
    tensor["parameters"] = {"binary_data_size": values.nbytes}
    json_header = orjson.dumps(request)
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(json_header))}
    return json_header + np.ascontiguousarray(values, DTYPES[datatype]).data, headers


def decode_response(body: bytes, headers: Mapping[str, str]) -> tuple[dict[str, NDArray[Any]], str | None]:
    """Return the response's outputs by name, and the model version."""
    offset = int(headers.get(JSON_LENGTH_HEADER, len(body)))
    response, outputs = json.loads(body[:offset]), {}  # orjson rejects the NaN that some servers emit
    for tensor in response["outputs"]:
        byte_count = (tensor.get("parameters") or {}).get("binary_data_size")
        if tensor["datatype"] in DTYPES:
            dtype = DTYPES[tensor["datatype"]]
            values = (
                _decode_json_tensor(tensor["data"], dtype)
                if byte_count is None
                else _decode_binary_tensor(body[offset : offset + byte_count], dtype)
            )
            if values.size != math.prod(tensor["shape"]):
                raise ValueError(f"{tensor['name']} has {values.size} values for the shape {tensor['shape']}")
            outputs[str(tensor["name"])] = values.reshape(tensor["shape"])
        offset += byte_count or 0
    return outputs, response.get("model_version") or None


def _decode_json_tensor(data: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    # Use 64-bit dtypes, so that no value overflows during conversion.
    return np.array(data, {"f": np.float64, "u": np.uint64, "O": object}.get(dtype.kind, np.int64))


def _decode_binary_tensor(content: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind != "O":
        return np.frombuffer(content, dtype)
    strings, end = [], 0
    while end < len(content):  # each string has a 4-byte length prefix
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        strings.append(content[start:end])
    if end != len(content):
        raise ValueError("a BYTES element is truncated")
    return np.array(strings, object)
