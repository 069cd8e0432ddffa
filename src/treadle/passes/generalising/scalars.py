"""A constant of any dtype as a run-time integer, with no bit changed."""

from __future__ import annotations

import numpy as np

from treadle.ir.dtype import Constant, DType, dtypes
from treadle.ir.index import Symbol
from treadle.ir.node import Node
from treadle.ir.ops import Op

_SIGNED = {dtype.itemsize: dtype for dtype in dtypes.all if dtype.kind == "signed"}


def carrier_of(dtype: DType) -> DType:
    """The integer type that a constant travels as. Run-time integers are int64, which holds no larger uint64."""
    return _SIGNED[dtype.itemsize] if dtype.is_float or dtype is dtypes.uint64 else dtype


def scalar_variable(name: str, dtype: DType) -> Symbol:
    return Symbol(name, int(carrier_of(dtype).min), int(carrier_of(dtype).max))


def encoded(constant: Constant) -> int:
    """The value of the variable that stands for `constant`."""
    carrier = carrier_of(constant.dtype)
    if carrier is constant.dtype:
        return int(constant.value)
    return int(np.array(constant.value, constant.dtype.numpy).view(carrier.numpy))


def decoded(variable: Symbol, dtype: DType, device: str) -> Node:
    """The scalar that `variable` stands for."""
    carrier = carrier_of(dtype)
    scalar = Node.from_index(variable.index, (), dtypes.int64, device).cast(carrier)
    return scalar if carrier is dtype else scalar.apply(Op.BITCAST, arg=dtype)
