"""Arrays as NumPy prints them, for every dtype that a tensor may have."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.support.memory import Array


def printable(array: Array) -> Array:
    """NumPy does not align or round the floats that it lacks, such as bfloat16."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array


class Formatted(np.ndarray):
    """An array whose elements each take a format's specification, such as `.3f`."""

    def __format__(self, specification: str) -> str:
        array = np.asarray(self)
        if not specification:
            return str(array)
        each: Any = {"all": lambda element: format(element.item(), specification)}
        return np.array2string(array, formatter=each)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
