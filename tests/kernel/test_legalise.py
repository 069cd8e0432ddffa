"""Legal code has the promised values at the edges, and gives no instruction an operand that it is undefined for."""

import numpy as np
import pytest

from treadle import Tensor, dtypes
from treadle.backends.reference.elementwise import apply_elementwise
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Const, Space, Storage, load, walk
from treadle.kernel.lower.legalise import legaliser
from treadle.targets.target import GPUS

INTEGERS = [dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.uint64]


def is_defined(expr, operands):
    """Whether C gives the op a meaning at every element."""
    first, last, dtype = operands[0], operands[-1], expr.dtype
    if expr.op in (Op.DIV, Op.REM):
        return not ((last == 0) | ((first == dtype.min) & (last == -1))).any()
    if expr.op in (Op.SHL, Op.SHR):
        return ((last >= 0) & (last < dtype.bits)).all()
    if expr.op is Op.CAST and dtype.is_integer and first.dtype.kind == "f":
        return ((first > dtype.min - 1) & (first < float(dtype.max + 1))).all()
    return True


def run_strictly(root, inputs):
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for expr in walk([legaliser(GPUS["sm_80"])(root)]):
            if isinstance(expr, Const):
                values[expr] = np.array(expr.constant.value, expr.dtype.numpy)
            elif isinstance(expr, Apply):
                operands = [values[each] for each in expr.operands]
                assert is_defined(expr, operands), expr.op
                values[expr] = apply_elementwise(expr.op, expr.operands[0].dtype, expr.dtype, operands)
    return values[expr].tolist()


def variable(name, dtype):
    return load(Storage(name, dtype, 1, Space.GLOBAL), 0)


def exact(op, a, b, bits):
    if op in (Op.SHL, Op.SHR):
        count = b if 0 <= b < bits else bits
        return a << count if op is Op.SHL else a >> count
    if b == 0:
        return 0
    quotient = abs(a) // abs(b) if (a < 0) == (b < 0) else -(abs(a) // abs(b))
    return quotient if op is Op.DIV else a - quotient * b


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("op", [Op.DIV, Op.REM, Op.SHL, Op.SHR])
def test_integer_edge_cases(op, dtype):
    edges = [*map(dtype.convert, [dtype.min, dtype.max, -7, -1, 0, 1, 3, dtype.bits - 1, dtype.bits])]
    pairs = [(a, b) for a in edges for b in edges]
    a, b = variable("a", dtype), variable("b", dtype)
    found = run_strictly(a.apply(op, b), zip((a, b), np.array(pairs, dtype.numpy).T))
    assert found == [dtype.convert(exact(op, *pair, dtype.bits)) for pair in pairs]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_casts_saturate(dtype):
    x, values = variable("x", dtypes.float32), np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 100.9, -0.5], np.float32)
    assert run_strictly(x.cast(dtype), {x: values}) == [0, dtype.max, dtype.min, dtype.max, dtype.min, 100, 0]


def test_positions_that_divide_are_legal_in_addresses():
    table, a, b = np.arange(8.0, dtype=np.float32) ** 2, Tensor([7, 9, 5]), Tensor([2, 0, 1])
    np.testing.assert_array_equal(Tensor(table)[a.div(b, rounding_mode="trunc") >> 1].numpy(), table[[1, 0, 2]])
