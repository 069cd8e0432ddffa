"""Loop roles and kernel transformations, as plain values."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np


class _Pasteable(Enum):
    """An enum whose members print as the code that names them, so that a schedule can be pasted back."""

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class AxisType(_Pasteable):
    """The role of a loop."""

    OUTER = auto()
    """A loop over kernels."""
    DEVICE = auto()
    GLOBAL = auto()
    """The grid of a GPU."""
    THREAD = auto()
    """Shared out among CPU threads."""
    WARP = auto()
    LOCAL = auto()
    """The threads of a GPU block."""
    GROUP_REDUCE = auto()
    """GPU threads that share a reduction."""
    LOOP = auto()
    """Serial, over outputs."""
    REDUCE = auto()
    """Serial, over the terms of a reduction."""
    UPCAST = auto()
    """Outputs held side by side in registers."""
    UNROLL = auto()
    """Terms of a reduction, unrolled."""
    VECTOR = auto()
    """The lanes of a SIMD register."""


class OptOps(_Pasteable):
    """The kinds of kernel transformation."""

    SPLIT = auto()
    SWAP = auto()
    PADTO = auto()
    STAGE = auto()
    DEMOTE = auto()
    TC = auto()
    PIPELINE = auto()


def _plain(value: Any) -> Any:
    """`value` with tuples for lists, and Python numbers for NumPy ones."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Opt:
    """One transformation of a kernel. `axis` is a name, or a position in the kernel's axes."""

    op: OptOps
    axis: Any = None
    arg: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", _plain(self.axis))
        object.__setattr__(self, "arg", _plain(self.arg))

    def __repr__(self) -> str:
        return f"Opt({self.op!r}, {self.axis!r}, {self.arg!r})"

    # By text, so that an opt with True or 4.0 never finds the cached kernel of one with 1 or 4.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opt) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))
