"""The features: which a device has, which a kernel uses, and what a target is without some."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from treadle.backends.interface import Accelerator
from treadle.kernel.ir.expression import Fragment, Shuffle, walk
from treadle.kernel.ir.nest import Nest, assignments
from treadle.kernel.ir.stages import expressions_of
from treadle.targets.target import Target, with_tf32

COPIES, ARITHMETIC, SPECIAL_VALUES, BARRIERS = "copies", "arithmetic", "NaN and infinity", "barriers"
HALF_FLOATS, SHUFFLES, ASYNCHRONOUS_COPIES = "16-bit floats", "shuffles", "asynchronous copies"
GRAPHS, LOOPS = "graphs", "loops"
"""Each matrix unit is a feature too, by its own name."""


def features_of(device: Accelerator) -> list[str]:
    target = with_tf32(device.target)
    optional = {
        SHUFFLES: target.warp,
        **{unit.name: True for unit in target.matrix_units},
        ASYNCHRONOUS_COPIES: target.has_asynchronous_copies,
        GRAPHS: device.has_graphs,
        LOOPS: device.runs_loops,
    }
    return [COPIES, ARITHMETIC, SPECIAL_VALUES, BARRIERS, HALF_FLOATS, *(name for name, has in optional.items() if has)]


def used_by(nest: Nest, target: Target) -> Iterator[str]:
    """The features that `nest` uses. Each comes after those that its check relies on."""
    yield from (COPIES, ARITHMETIC, SPECIAL_VALUES)
    if nest.scratch_bytes and nest.block_size > 1:
        yield BARRIERS
    statements = [*assignments(nest.body)]
    exprs = walk(expr for each in statements for expr in expressions_of(each.stores))
    if any(expr.dtype.is_float and expr.dtype.itemsize == 2 for expr in exprs):
        yield HALF_FLOATS
    if any(isinstance(expr, Shuffle) for expr in exprs):
        yield SHUFFLES
    yield from dict.fromkeys(expr.unit.name for expr in exprs if isinstance(expr, Fragment))
    if target.has_asynchronous_copies and any(each.is_asynchronous for each in statements):
        yield ASYNCHRONOUS_COPIES


def without(target: Target, features: Collection[str]) -> Target:
    """`target` with `features` turned off. Some, such as barriers, have nothing in a target to turn off."""
    converts = HALF_FLOATS not in features
    return replace(
        target,
        has_f16c=target.has_f16c and converts,
        rounds_to_bfloat16=target.rounds_to_bfloat16 and converts,
        warp=0 if SHUFFLES in features else target.warp,
        matrix_units=tuple(unit for unit in target.matrix_units if unit.name not in features),
        has_asynchronous_copies=target.has_asynchronous_copies and ASYNCHRONOUS_COPIES not in features,
    )
