"""Calling a native export from Python, through its C interface alone."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.exporting.interface import DTYPES, MOST_AXES, STATUSES, prefix_of, weights_path
from treadle.ir.dtype import to_dtype
from treadle.support import errors
from treadle.support.memory import Array

_ERRORS: dict[str, type[Exception]] = {
    "BAD_SIZE": errors.ShapeError, "BAD_INDEX": errors.OutOfRangeError, "OUT_OF_MEMORY": MemoryError,
    "BAD_WEIGHTS": errors.FileFormatError, "BAD_PROCESSOR": errors.DeviceError,
}  # fmt: skip
_MESSAGE_BYTES = 512
"""The size of the header's `treadle_error`."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_int64 * MOST_AXES), ("rank", ctypes.c_int32), ("dtype", ctypes.c_int32),
        ("data", ctypes.c_void_p),
    )  # fmt: skip

    def copy(self) -> Array:
        array = np.empty(self.shape[: self.rank], DTYPES[self.dtype].numpy)
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


def _opened(path: Path) -> ctypes.CDLL:
    """A copy is opened, since the system would answer a path that it has seen before with the old code."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = shutil.copy(path, folder)
        try:
            return ctypes.CDLL(copy)
        except OSError:
            raise errors.FileFormatError(f"{path} is not a shared library for this system and processor.") from None


class Exported:
    """One instance of an export. `inputs` and `outputs` list their names, and a call must meet one of `needs`."""

    def __init__(self, path: str | os.PathLike[str], threads: int = 0) -> None:
        path = Path(path).expanduser().absolute()
        self._library, self._prefix, self._lock = _opened(path), prefix_of(path), threading.Lock()
        if not hasattr(self._library, f"{self._prefix}_describe"):
            raise errors.FileFormatError(f"{path} is not an export, or no longer has the name that it was given.")
        describe = self._library[f"{self._prefix}_describe"]
        describe.restype = ctypes.c_char_p
        self._described = json.loads(describe())
        self.inputs: list[str] = [port["name"] for port in self._described["inputs"]]
        self.outputs: list[str] = [port["name"] for port in self._described["outputs"]]
        self.needs: list[str] = self._described["needs"]
        self._instance = ctypes.c_void_p()
        self._call("create", ctypes.byref(self._instance), os.fsencode(weights_path(path)), threads)
        weakref.finalize(self, self._library[f"{self._prefix}_destroy"], self._instance).atexit = False

    def _call(self, name: str, *arguments: Any) -> None:
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        if status := self._library[f"{self._prefix}_{name}"](*arguments, message):
            raise _ERRORS.get(STATUSES[status], errors.ArgumentError)(message.value.decode(errors="replace"))

    def _arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Array]:
        if len(args) == 1 and isinstance(named := args[0], dict):
            args, kwargs = (), named | kwargs
        by_keyword = self.inputs[len(args) :]
        if len(args) > len(self.inputs) or kwargs.keys() != set(by_keyword):
            raise errors.ArgumentError(f"the inputs are {self.inputs}, got {len(args)} by position and {[*kwargs]}.")
        arrays = []
        for port, given in zip(self._described["inputs"], [*args, *map(kwargs.get, by_keyword)]):
            array, dtype = np.asarray(given), to_dtype(port["dtype"]).numpy
            is_python = not isinstance(given, np.ndarray | np.generic)
            if array.dtype != dtype and not (is_python and np.can_cast(array.dtype, dtype, "same_kind")):
                raise errors.DTypeError(f"input {port['name']!r} must be {port['dtype']}, got {array.dtype}.")
            arrays.append(np.require(given, dtype, ["C_CONTIGUOUS", "ALIGNED"]))
        return arrays

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the inputs by position, by keyword or in one dict. Gives an array, a dict of them, or a flat tuple."""
        arrays = self._arrays(args, kwargs)
        inputs, outputs = (_Tensor * len(arrays))(), (_Tensor * len(self.outputs))()
        for tensor, array in zip(inputs, arrays):
            tensor.shape[: array.ndim] = array.shape[:MOST_AXES]
            tensor.rank, tensor.dtype, tensor.data = array.ndim, DTYPES.index(to_dtype(array.dtype)), array.ctypes.data
        with self._lock:
            self._call("run", self._instance, inputs, outputs)
            results = [each.copy() for each in outputs]
        if self._described["returns"] == "dict":
            return dict(zip(self.outputs, results))
        if self._described["returns"] == "tensor":
            return results[0] if results else None
        return tuple(results)

    def state(self) -> dict[str, Array]:
        """A copy of each tensor that the function writes, by name."""
        found, tensor = {}, _Tensor()
        with self._lock:
            for number, port in enumerate(self._described["state"]):
                self._call("state", self._instance, number, ctypes.byref(tensor))
                found[port["name"]] = tensor.copy()
        return found

    def reset(self) -> None:
        """Gives the state the values that it had when it was exported."""
        with self._lock:
            self._call("reset", self._instance)


def load_exported(path: str | os.PathLike[str], threads: int = 0) -> Exported:
    """A function from NumPy arrays to NumPy arrays, which runs a native export. `threads=0` leaves the choice to it."""
    return Exported(path, threads)
