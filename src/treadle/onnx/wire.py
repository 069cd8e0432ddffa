"""Internal: parsing a model, but leaving its large tensors where they lie in the file.

The protobuf library would copy each into the message, and again whenever it is asked for one. That is most of a load.
"""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
"""The wire types of protocol buffers."""
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
LONGEST_VARINT = 10
LARGE_TENSOR_BYTES = 4096
"""Copying fewer bytes takes less time than taking a tensor's fields apart."""


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    number = 0
    for place, byte in enumerate(data[at : at + LONGEST_VARINT]):
        number |= (byte & 127) << (7 * place)
        if byte < 128:  # The high bit says that another byte follows.
            return number, at + place + 1
    raise DecodeError


def _parts(message: memoryview, wanted: int) -> tuple[bytes, list[memoryview]]:
    """A message without its fields numbered `wanted`, and their contents."""
    rest: list[memoryview] = []
    contents, kept_from = [], 0
    for key, start, content, end in _fields(message):
        if key == (wanted << 3) | BYTES:
            rest.append(message[kept_from:start])
            contents.append(message[content:end])
            kept_from = end
    return b"".join([*rest, message[kept_from:]]), contents


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """For each field: its key, where it starts, where its content starts and where it ends.

    A key holds the wire type in its low three bits, and the field's number above those.
    """
    start = 0
    while start < len(message):
        key, content = _varint(message, start)
        kind = key & 7
        if kind == VARINT:
            _, end = _varint(message, content)
        elif kind == BYTES:
            length, content = _varint(message, content)
            end = content + length
        elif kind in (FIXED32, FIXED64):
            end = content + (4 if kind == FIXED32 else 8)
        else:
            raise DecodeError
        if end > len(message):
            raise DecodeError
        yield key, start, content, end
        start = end


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """The model, and the `raw_data` that it leaves out, by the number of the main graph's initializer."""
    rest, graphs = _parts(data, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    model, raw_data = onnx.ModelProto.FromString(rest), {}
    for graph in graphs:
        rest, tensors = _parts(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.SetInParent()
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            rest, contents = _parts(tensor, RAW_DATA) if len(tensor) >= LARGE_TENSOR_BYTES else (bytes(tensor), [])
            if contents:
                raw_data[len(model.graph.initializer)] = contents[-1]
            model.graph.initializer.add().MergeFromString(rest)
    return model, raw_data
