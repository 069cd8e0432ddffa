"""Signed integers that stand for values of any dtype in a sort."""

from __future__ import annotations

import numpy as np

from treadle.ir.dtype import dtypes
from treadle.ir.node import Node
from treadle.ir.ops import Op


def ascending_keys(values: Node, is_descending: bool) -> Node:
    """An int32 or int64 for each value, which ascends as the values should. NaN is greatest, and -0.0 equals 0.0."""
    signed = dtypes.int64 if values.dtype.itemsize == 8 else dtypes.int32
    if values.dtype.is_float:
        wide = values.dtype.arithmetic
        bits = values.cast(wide).apply(Op.BITCAST, arg=signed)
        infinity, minus_infinity = np.array([np.inf, -np.inf], wide.numpy).view(signed.numpy).tolist()
        # A float is a sign and a magnitude. Those of NaNs exceed infinity's, and all become the same one.
        is_negative = bits.combined(Op.LE, minus_infinity)
        keys = is_negative.where(signed.min - bits, bits.combined(Op.AND, signed.max).combined(Op.MIN, infinity + 1))
    elif values.dtype in (dtypes.uint32, dtypes.uint64):
        keys = values.apply(Op.BITCAST, arg=signed).combined(Op.XOR, signed.min)
    else:
        keys = values.cast(signed)
    return keys.combined(Op.XOR, -1) if is_descending else keys
