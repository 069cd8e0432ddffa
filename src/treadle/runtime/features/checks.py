"""The program that checks each feature.

Each goes through the whole compiler with the other features off, and its result is compared with NumPy's on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.analysis.policy import Policy
from treadle.backends.interface import Accelerator, Dispatch, DispatchLoop, Geometry
from treadle.backends.reference.evaluator import evaluate_graph
from treadle.ir.dtype import DType, dtypes, to_dtype
from treadle.ir.node import Node, parameter
from treadle.ir.ops import Op
from treadle.ir.opt import Opt, OptOps
from treadle.kernel.ir.reindex import with_grid
from treadle.kernel.lower.lowering import lower
from treadle.kernel.opts.apply import apply_opts
from treadle.kernel.tuning import tuned
from treadle.planner.planning import make_plan
from treadle.runtime.features import names
from treadle.support.buffers import Buffer
from treadle.support.errors import verify
from treadle.support.memory import Array, Memory
from treadle.targets.target import with_tf32

ULPS = 4
DOUBLED_ELEMENTS = 300
SPECIALS = (math.nan, math.inf, -math.inf, 0, 1.5, -2, 3e38, -1e-3)
AT_16_BITS = (math.nan, math.inf, 0, 1 / 3, -2.5, 3e-6, 65519, 65520, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, -1e30)
"""Values at the edges of float16: a subnormal, both sides of overflow, and ties of float16 and of bfloat16."""
UNWRITTEN = 99
"""Fills a result beforehand, so that a kernel that does not write it is found out."""


def _uploaded(device: Accelerator, array: Array) -> Memory:
    return device.adopt(Buffer.of(array, array.dtype).memory)


def _difference(found: Array, expected: Array, ulps: int = 0) -> str | None:
    found, expected = (np.ravel(each).astype(np.float64) for each in (found, expected))
    is_wrong = ~np.isclose(found, expected, rtol=ulps * 2.0**-23, atol=0, equal_nan=True)
    if not is_wrong.any():
        return None
    first = is_wrong.argmax()
    example = f"element {first} is {found[first]:.9g} for {expected[first]:.9g}"
    return f"{is_wrong.sum()} of {len(found)} values differ, as {example}"


class _Program:
    """`function` of `arrays`, which must come to one kernel that uses `feature`."""

    def __init__(self, device: Accelerator, feature: str, function: Callable[..., Node], *arrays: Array) -> None:
        self._device, self.arrays = device, arrays
        inputs = [parameter(each.shape, to_dtype(each.dtype), device.name, at) for at, each in enumerate(arrays)]
        self._output = function(*inputs)
        target = names.without(with_tf32(device.target), {*names.features_of(device)} - {feature})
        (call,) = make_plan([self._output], (), Policy(target, 1, "auto"), is_named=False).calls
        kernel = tuned(with_grid(call.kernel), target)
        if feature == names.ASYNCHRONOUS_COPIES:
            kernel = apply_opts(kernel, [Opt(OptOps.PIPELINE, "r0", 3)], target)
        nest = lower(kernel)
        verify(feature in names.used_by(nest, target), f"the check of {feature} does not use it")
        self._code = device.load(device.compile(nest, target), Geometry.of(nest))
        self._buffers = [(1 + each.number if each.block == "input" else 0, each.offset) for each in call.regions]

    def dispatch(self, *blocks: int) -> Dispatch:
        """The kernel on these blocks: that of the result, and then those of the inputs."""
        return Dispatch(self._code, tuple((blocks[operand], offset) for operand, offset in self._buffers), ())

    def difference(self, ulps: int = 0) -> str | None:
        (expected,) = evaluate_graph([self._output], lambda node: self.arrays[node.arg], {})
        blocks = [_uploaded(self._device, each) for each in (np.full_like(expected, UNWRITTEN), *self.arrays)]
        self._device.one_by_one([self.dispatch(*range(len(blocks)))])(blocks, ())
        return _difference(blocks[0].array(expected.dtype, expected.shape), expected, ulps)


def _whole_numbers(shape: Sequence[int], dtype: Any = np.float32, least: int = -4, most: int = 4) -> Array:
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(least, most + 1, shape).astype(dtype)


def _in_turn(*choices: Node) -> Node:
    """A matrix whose row n is that of the nth choice, so that one kernel checks them all."""
    result = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        result = choice.positions(0).equals(number).where(choice, result)
    return result


def _rows(count: int, values: Any) -> Array:
    return np.tile(np.asarray(values, np.float32), (count, 1))


def _copies(device: Accelerator) -> str | None:
    data = _whole_numbers([4099], np.uint8, 0, 255)
    source, to, expected = _uploaded(device, data), _uploaded(device, np.zeros_like(data)), np.zeros_like(data)
    for start, origin, count in ((0, 1024, 2048), (3001, 7, 513)):
        device.copy((to, start), (source, origin), count)
        expected[start : start + count] = data[origin : origin + count]
    device.upload((to, 2049), data[:301])
    expected[2049:2350] = data[:301]
    return _difference(device.download((to, 1), len(data) - 1), expected[1:])


def _arithmetic(device: Accelerator) -> str | None:
    def function(x: Node, y: Node) -> Node:
        whole = x.cast(dtypes.int32).cast(dtypes.int64)
        integers = (whole < 0).where(whole * (1 << 33) / (7 << 30), whole / 3).cast(dtypes.float32)
        return _in_turn(x.apply(Op.EXP), y.apply(Op.LOG), x / y, y.apply(Op.SQRT), x.apply(Op.REM, y), integers)

    x, y = _rows(6, np.linspace(-60, 60, 64)), _rows(6, np.geomspace(1e-3, 1e3, 64))
    return _Program(device, names.ARITHMETIC, function, x, y).difference(ULPS)


def _special_values(device: Accelerator) -> str | None:
    def function(x: Node, y: Node) -> Node:
        tests = (x.apply(op, y).cast(dtypes.float32) for op in (Op.LT, Op.NE))
        return _in_turn(x + y, x * y, x * 0, x.apply(Op.MAX, y), x.apply(Op.EXP), *tests)

    x, y = (_rows(7, each.ravel()) for each in np.meshgrid(SPECIALS, SPECIALS))
    return _Program(device, names.SPECIAL_VALUES, function, x, y).difference(ULPS)


def _half_floats(device: Accelerator) -> str | None:
    def function(x: Node, half: Node) -> Node:
        rounded = (x.cast(dtype).cast(x.dtype) for dtype in (dtypes.float16, dtypes.bfloat16))
        return _in_turn(*rounded, half.cast(x.dtype))

    x = _rows(3, AT_16_BITS)
    return _Program(device, names.HALF_FLOATS, function, x, x.astype(np.float16)).difference()


def _sums(device: Accelerator, feature: str) -> str | None:
    return _Program(device, feature, lambda x: x.reduce(Op.ADD, [1]), _whole_numbers([5, 512])).difference()


def _product(device: Accelerator, feature: str) -> str | None:
    """A product on the matrix unit of this name, or else one of float32. Bytes take their whole range."""
    rows, columns, terms = 64, 32, 128
    unit = next((unit for unit in with_tf32(device.target).matrix_units if unit.name == feature), None)
    left, right = unit.dtypes if unit else (dtypes.float32, dtypes.float32)
    total = unit.sum_dtype if unit else dtypes.float32

    def numbers(dtype: DType, *shape: int) -> Array:
        if dtype.is_integer:
            return _whole_numbers(shape, dtype.numpy, int(dtype.min), int(dtype.max))
        return _whole_numbers(shape, dtype.numpy)

    def function(a: Node, b: Node) -> Node:
        if total.is_float:
            b = b.permute((1, 0))
        first, second = (each.expand((rows, columns, terms)).cast(total) for each in (a, b))
        return (first * second).reduce(Op.ADD, [2])

    # A unit can transpose floats as it reads them, but not bytes.
    b = numbers(right, terms, columns) if total.is_float else numbers(right, 1, columns, terms)
    return _Program(device, feature, function, numbers(left, rows, 1, terms), b).difference()


def _doubling(device: Accelerator) -> _Program:
    return _Program(device, names.ARITHMETIC, lambda x: x * 2 + 1, _whole_numbers([DOUBLED_ELEMENTS]))


def _doubled(memory: Memory) -> Array:
    return memory.array(dtypes.float32.numpy, (DOUBLED_ELEMENTS,))


def _graphs(device: Accelerator) -> str | None:
    """A graph is made at the second run, and has its arguments changed at the third."""
    program = _doubling(device)
    batch = device.batch([program.dispatch(1, 0), program.dispatch(2, 1)])
    arrays = [program.arrays[0] + run for run in range(3)]
    runs = [[_uploaded(device, x) for _ in range(3)] for x in arrays]
    for blocks in runs:
        batch(blocks, ())
    return _difference(np.array([_doubled(blocks[2]) for blocks in runs]), 4 * np.array(arrays) + 3)


def _loops(device: Accelerator) -> str | None:
    """Three iterations double twice each, which takes x to 64 x + 63."""
    program = _doubling(device)
    blocks = [_uploaded(device, program.arrays[0]) for _ in range(2)]
    queue = device.loop(DispatchLoop(0, 1, None, [program.dispatch(1, 0), program.dispatch(0, 1)]), 0)
    stopped = device.download(queue(blocks, [-1, 3], 0, 3), 8).view(np.int64)
    return _difference(np.append(_doubled(blocks[0]), stopped), np.append(64 * program.arrays[0] + 63, 3))


_CHECKS: dict[str, Callable[[Accelerator], str | None]] = {
    names.COPIES: _copies,
    names.ARITHMETIC: _arithmetic,
    names.SPECIAL_VALUES: _special_values,
    names.HALF_FLOATS: _half_floats,
    names.BARRIERS: lambda device: _sums(device, names.BARRIERS),
    names.SHUFFLES: lambda device: _sums(device, names.SHUFFLES),
    names.GRAPHS: _graphs,
    names.LOOPS: _loops,
}


def fault_in(device: Accelerator, feature: str) -> str | None:
    """What is wrong with the results of the feature's check, if anything."""
    with device.lock, np.errstate(all="ignore"):
        return _CHECKS[feature](device) if feature in _CHECKS else _product(device, feature)
