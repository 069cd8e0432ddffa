"""Treadle: a tensor compiler and deep-learning framework.

The names here, and those of `treadle.debug`, `treadle.fft`, `treadle.linalg`, `treadle.nn`, `treadle.models`,
`treadle.onnx`, `treadle.torch` and `treadle.viz`, are public. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.custom.kernel import CustomKernel
from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index, Variable
from treadle.ir.opt import AxisType, Opt, OptOps
from treadle.lazy.transaction import atomic
from treadle.migration import register_former_modules
from treadle.support.counters import counters
from treadle.support.errors import (
    ArgumentError,
    DeviceError,
    DistributedError,
    DTypeError,
    FileFormatError,
    GradientError,
    KernelError,
    KernelOptError,
    MissingExtraError,
    NanError,
    OutOfRangeError,
    SettingError,
    ShapeError,
    TraceError,
    TreadleError,
    WriteError,
)
from treadle.support.origins import written_at
from treadle.support.recorder import recorder as _recorder
from treadle.support.settings import Context
from treadle.tensor.autocast import autocast
from treadle.tensor.device import Device
from treadle.tensor.inspection import plan
from treadle.tensor.methods.gradients import no_grad
from treadle.tensor.size import Size
from treadle.tensor.storage import from_file, reserve
from treadle.tensor.tensor import Tensor
from treadle.tensor.untrained import Statistic, random_state
from treadle.tracing.associative import associative_scan
from treadle.tracing.checkpoint import checkpoint
from treadle.tracing.custom_vjp import CustomVjp
from treadle.tracing.grad import grad, jvp, value_and_grad, vjp
from treadle.tracing.jacobians import hessian, jacfwd, jacrev
from treadle.tracing.jit import Jit
from treadle.tracing.loops import loop, scan, while_loop
from treadle.tracing.vmap import vmap

if TYPE_CHECKING:
    from treadle.exporting.exporting import export
    from treadle.exporting.loading import load_exported

__version__ = "0.1.0"

jit = TinyJit = Jit
custom_kernel = CustomKernel
custom_vjp = CustomVjp
from_dlpack = Tensor.from_dlpack
_recorder.load_viewer = lambda: importlib.import_module("treadle.viz.page")  # Only when there is something to draw.
register_former_modules()

from treadle import debug, distributed, fft, linalg, nn  # noqa: E402 (these are written on the names above)

__all__ = [
    "ArgumentError", "AxisType", "Context", "DType", "DTypeError", "Device", "DeviceError", "DistributedError",
    "FileFormatError", "GradientError", "Index", "KernelError", "KernelOptError", "MissingExtraError", "NanError",
    "Opt", "OptOps", "OutOfRangeError", "SettingError", "ShapeError", "Size", "Statistic", "Tensor", "TinyJit",
    "TraceError", "TreadleError", "Variable", "WriteError", "associative_scan", "atomic", "autocast", "checkpoint",
    "counters", "custom_kernel", "custom_vjp", "debug", "distributed", "dtypes", "export", "fft", "from_dlpack",
    "from_file", "grad", "hessian", "jacfwd", "jacrev", "jit", "jvp", "linalg", "load_exported", "loop", "nn",
    "no_grad", "plan", "random_state", "reserve", "scan", "value_and_grad", "vjp", "vmap", "while_loop",
    "written_at",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """These are imported when they are first used, so that other programs start sooner."""
    if name in ("export", "load_exported"):
        module = "exporting" if name == "export" else "loading"
        return getattr(importlib.import_module(f"treadle.exporting.{module}"), name)
    if name == "onnx":
        return importlib.import_module("treadle.onnx")
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")
