"""The references of an ONNX model to tensors in external files."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message
from onnx.external_data_helper import uses_external_data


def iterate_location_entries(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    """Yield each external tensor's mutable `location` entry, also in attributes, subgraphs and functions."""
    for descriptor, value in message.ListFields():
        if descriptor.message_type is None or descriptor.message_type.name == "ValueInfoProto":
            continue
        for child in [value] if isinstance(value, Message) else value:
            if not isinstance(child, onnx.TensorProto):
                yield from iterate_location_entries(child)
            elif uses_external_data(child):
                yield from (entry for entry in child.external_data if entry.key == "location")
