"""Reading and writing safetensors files. `nn.state` gives the public names."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from treadle import ArgumentError, FileFormatError, ShapeError, Tensor, distributed, dtypes, from_file
from treadle.nn.replacing import replacing

_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, and the data follows that header."""
_FILE_DTYPES = {
    "BOOL": dtypes.bool, "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32, "I64": dtypes.int64,
    "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32, "U64": dtypes.uint64,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
    "C64": dtypes.complex64,
}  # fmt: skip
_PAIRS = "treadle.complex128"
"""The format has no complex128. Those are stored as pairs of float64, and this entry of the metadata lists them."""


def require_tensors(caller: str, tensors: Mapping[str, Tensor]) -> None:
    """Internal: raises unless `tensors` is a state dict."""
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"{caller} needs a dict of tensors, as get_state_dict gives, got {type(tensors).__name__}.")
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__" or not isinstance(value, Tensor):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, Tensor)
            remedy = " Convert each with treadle.from_dlpack(value)." if is_foreign else ""
            raise ArgumentError(f"{caller} needs Treadle tensors by name, got {kind} under {name!r}.{remedy}")


def _paired_names(path: str | os.PathLike[str], metadata: dict[str, str]) -> set[str]:
    try:
        return set(json.loads(metadata.get(_PAIRS, "[]")))
    except (ValueError, TypeError):
        raise FileFormatError(f"{_PAIRS} in the metadata of {path} is not a list of names.") from None


def safe_load(path: str | os.PathLike[str], non_blocking: bool = False) -> dict[str, Tensor]:
    """The tensors of a safetensors file, in their stored dtypes. Later changes to the file do not reach them.

    With `non_blocking` it returns before they are copied, as `from_file` does. Do not write to the file meanwhile.
    """
    import safetensors

    with open(path, "rb") as file:
        try:
            # The library checks every size and offset. Its arrays would be a second copy, so they are not used.
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise FileFormatError(f"{path} is truncated or is not a safetensors file ({error}).") from None
        entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        paired = _paired_names(path, entries.pop("__metadata__", None) or {})
        layout, data_start = {}, file.tell()
        for name, entry in entries.items():
            if entry["dtype"] not in _FILE_DTYPES:
                raise FileFormatError(f"{name} in {path} has the unsupported dtype {entry['dtype']}.")
            dtype, shape = _FILE_DTYPES[entry["dtype"]], entry["shape"]
            if name in paired and dtype is dtypes.float64 and shape[-1:] == [2]:
                dtype, shape = dtypes.complex128, shape[:-1]
            layout[name] = data_start + entry["data_offsets"][0], dtype, shape
        try:
            return from_file(file, layout, non_blocking)
        except ShapeError as error:
            raise FileFormatError(str(error)) from None


def safe_save(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: dict[str, str] | None = None
) -> None:
    """Writes a safetensors file. An existing file is replaced only once the new one is whole.

    If any tensor is distributed, every rank must call this. Rank 0 writes, and all return once it has.
    """
    require_tensors("safe_save", tensors)
    if paired := {name: each.view_as_real() for name, each in tensors.items() if each.dtype is dtypes.complex128}:
        tensors, metadata = {**tensors, **paired}, {**(metadata or {}), _PAIRS: json.dumps([*paired])}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    if any(map(distributed.is_distributed, tensors.values())):
        distributed.run_once(lambda: _write(arrays, path, metadata), tag=len(arrays))
    else:
        _write(arrays, path, metadata)


def _write(arrays: dict[str, Any], path: str | os.PathLike[str], metadata: dict[str, str] | None) -> None:
    import safetensors.numpy

    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            # The library gives the system's error number only in its text, whose form depends on its version.
            if found := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise
