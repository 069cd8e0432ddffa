"""Internal: reading a model's file, and its tensors wherever they are stored."""

import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from treadle import FileFormatError
from treadle.onnx.element_types import FourBitType, element_type_of
from treadle.onnx.values import Array
from treadle.onnx.wire import parse_model

LARGEST_FILE = 2**31
"""A protocol buffer must be smaller than this. Larger models keep their weights as external data."""
SHARED_STORE_MARKER = ".huggingface-shared-blobs"
"""Marks the folder where huggingface_hub keeps the large files of all repositories, each as `<prefix>/<hash>`."""


def _contents(path: Path) -> memoryview:
    with path.open("rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # A pipe or an empty file cannot be mapped.
            return memoryview(file.read())


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """The results of `parse_model`. The file is mapped, so whatever outlives the load must be copied out of it."""
    if path.stat().st_size >= LARGEST_FILE:
        raise FileFormatError(f"{path} is not an ONNX model: it is larger than 2 GiB.")
    try:
        model, raw_data = parse_model(_contents(path))
    except DecodeError:
        raise FileFormatError(f"{path} is not an ONNX model, or it is truncated.") from None
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not (model.HasField("graph") and model.opset_import):
        raise FileFormatError(f"{path} is not an ONNX model, or it is truncated: it lacks a graph or its opsets.")
    return model, raw_data


def _belongs_to(model: Path, file: Path) -> bool:
    """Whether a link in the model's folder may lead to `file`. An archive's links could lead to any private file.

    In a Hugging Face cache, each file is a link into its repository's blobs, and a blob may link to the shared store.
    """
    if file.is_relative_to(model.parent.resolve()) or (file.parent.parent / SHARED_STORE_MARKER).is_file():
        return True
    while model.is_symlink():
        model = model.parent / model.readlink()
        if file.parent == model.parent.resolve():
            return True
    return False


def _external_file(name: str, location: str, model: Path | None) -> Path:
    if model is None:
        raise FileFormatError(f"the tensor {name!r} is stored in {location!r}. Load the model by its path.")
    folder = model.parent.resolve()
    is_below = not os.path.isabs(location) and os.path.normpath(location).split(os.sep)[0] != os.pardir
    file = (folder / location).resolve()
    if not (is_below and _belongs_to(model, file)):
        raise FileFormatError(f"the tensor {name!r} is stored in {location!r}, outside the model's folder.")
    if not file.is_file():
        raise FileFormatError(f"the tensor {name!r} is stored in {location!r}, which the folder {folder} lacks.")
    return file


def _byte_count(tensor: onnx.TensorProto) -> int:
    kind, count = element_type_of(tensor.data_type), math.prod(tensor.dims)
    return (count + 1) // 2 if isinstance(kind, FourBitType) else count * kind.itemsize


def _from_bytes(tensor: onnx.TensorProto, data: Any) -> Array:
    """A 4-bit type has two elements in a byte, the first in the low bits. NumPy gives each a byte of its own."""
    kind = element_type_of(tensor.data_type)
    if not isinstance(kind, FourBitType):
        return np.frombuffer(data, kind.numpy).reshape(tensor.dims)
    pairs = np.frombuffer(data, np.uint8)
    if pairs.size != _byte_count(tensor):
        raise ValueError(f"{pairs.size} bytes do not fit the shape {tuple(tensor.dims)}")
    halves: Array = np.stack([pairs & 15, pairs >> 4], -1).ravel().view(kind.numpy)
    return halves[: math.prod(tensor.dims)].reshape(tensor.dims)


def _external_array(tensor: onnx.TensorProto, model: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _external_file(tensor.name, entries.get("location", ""), model)
    length, offset = _byte_count(tensor), int(entries.get("offset", 0))
    if int(entries.get("length", length)) != length or min(length, offset) < 0:
        raise ValueError(f"its place in {file.name} does not fit the shape {tuple(tensor.dims)}")
    if offset + length > file.stat().st_size:
        raise ValueError(f"{entries['location']} is truncated")
    return _from_bytes(tensor, np.fromfile(file, np.uint8, length, offset=offset))


def read_array(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None, raw_data: memoryview | None = None
) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = read_array(tensor.values, model), read_array(tensor.indices, model)
        dense = np.zeros(tensor.dims, values.dtype)
        dense.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape), values)
        return dense
    element_type_of(tensor.data_type)  # An unsupported type is refused before it is read.
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external_array(tensor, model)
        if raw_data is None and not tensor.HasField("raw_data"):
            return onnx.numpy_helper.to_array(tensor)
        return _from_bytes(tensor, tensor.raw_data if raw_data is None else raw_data)
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(f"the tensor {tensor.name!r} is damaged: {error}.") from None
