"""Treadle: a tensor compiler and deep-learning framework.

The names here, and those of `treadle.nn` and `treadle.models`, are public. Every other module is internal.
"""

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Variable
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.support.counters import counters
from treadle.support.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    FileFormatError,
    KernelOptError,
    OutOfRangeError,
    SettingError,
    ShapeError,
    TraceError,
    TreadleError,
    WriteError,
)
from treadle.support.settings import Context
from treadle.tensor.device import Device
from treadle.tensor.inspection import plan
from treadle.tensor.jit import Jit
from treadle.tensor.tensor import Tensor

from treadle import nn  # isort: skip (it is written on the names above)

__version__ = "0.1.0"

jit = TinyJit = Jit

__all__ = [
    "ArgumentError", "AxisType", "Context", "DType", "DTypeError", "Device", "DeviceError", "FileFormatError",
    "KernelOptError", "Opt", "OptOps", "OutOfRangeError", "SettingError", "ShapeError", "Tensor", "TinyJit",
    "TraceError", "TreadleError", "Variable", "WriteError", "counters", "dtypes", "jit", "nn", "plan",
]  # fmt: skip
