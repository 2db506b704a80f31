"""What an ONNX file names, read without running it. A damaged graph raises ValueError."""

from collections.abc import Iterator
from pathlib import Path

POOLED_OUTPUT = "sentence_embedding"
"""The output of a graph that holds a whole sentence encoder, with its pooling and any Dense module."""

# An ONNX file is a Protocol Buffers message. The field numbers here are those of onnx.proto.
# For each kind of message, the fields that can lead to a node or a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse tensor", 23: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
}
_GRAPH, _OUTPUT, _NAME = 7, 12, 1
_OP_TYPE = 4
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
_KEY, _VALUE = 1, 2
_EXTERNAL = 1

# The operators that scale their input by its own range: the standard one, and onnxruntime's fusions of it.
_DYNAMIC_QUANTIZERS = {b"DynamicQuantizeLinear", b"DynamicQuantizeMatMul", b"DynamicQuantizeLSTM"}

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def output_names(graph: Path) -> list[str]:
    return [
        bytes(name).decode()
        for body in _children(memoryview(graph.read_bytes()), _GRAPH)
        for output in _children(body, _OUTPUT)
        for name in _children(output, _NAME)
    ]


def external_files(graph: Path) -> list[str]:
    """Return the names of the files that hold weights. They are relative to the graph's folder."""
    return sorted({name for tensor in _messages(graph, "tensor") for name in _locations(tensor)})


def quantizes_dynamically(graph: Path) -> bool:
    """Whether the graph turns activations into integers, with a scale that it finds anew in each run."""
    operators = {bytes(name) for node in _messages(graph, "node") for name in _children(node, _OP_TYPE)}
    return bool(operators & _DYNAMIC_QUANTIZERS)


def _messages(graph: Path, wanted: str) -> Iterator[memoryview]:
    """Yield every message of one kind, at any depth."""
    waiting = [("model", memoryview(graph.read_bytes()))]
    while waiting:
        kind, message = waiting.pop()
        if kind == wanted:
            yield message
        children = _CHILDREN.get(kind, {})
        for number, value in _fields(message):
            if number in children and isinstance(value, memoryview):
                waiting.append((children[number], value))


def _locations(tensor: memoryview) -> Iterator[str]:
    if dict(_fields(tensor)).get(_DATA_LOCATION) != _EXTERNAL:
        return
    for value in _children(tensor, _EXTERNAL_DATA):
        entry = {field: bytes(text) for field, text in _fields(value) if isinstance(text, memoryview)}
        if entry.get(_KEY) == b"location":
            yield entry.get(_VALUE, b"").decode()


def _children(message: memoryview, field: int) -> list[memoryview]:
    return [value for number, value in _fields(message) if number == field and isinstance(value, memoryview)]


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield each field's number, with its integer or its bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == _LENGTH_PREFIXED:
            size, position = _varint(message, position)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise ValueError("the graph is not an ONNX file")
        if position + size > len(message):
            raise ValueError("the graph is cut short, or is not an ONNX file")
        yield number, message[position : position + size]
        position += size


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the integer at `start`, and the position after it."""
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("the graph is cut short, or is not an ONNX file")
