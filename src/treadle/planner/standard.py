"""The standard form of a kernel, which is the same wherever in their buffers its calls work."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.dtype import DType
from treadle.ir.index import REMEMBERED_RESULTS, Index, Symbol, high, low, offset, substitute, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType
from treadle.kernel.blockwise import blockwise
from treadle.kernel.ir.expression import Argument, Expr, Load, Rewriter, Storage, load
from treadle.kernel.ir.reindex import reindexed
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store, pruned


def _touched(buffer: Storage, addresses: Sequence[Index]) -> tuple[int, Storage]:
    """Where the part of `buffer` that holds these addresses starts, and that part."""
    start, stop = max(min(map(low, addresses)), 0), min(max(map(high, addresses)) + 1, buffer.size)
    if not buffer.shortfall:
        return start, buffer.resized(stop - start)
    start = max(min(start, *map(offset, addresses)), 0)  # A bound of a run-time size would spoil its alignment.
    least = max(min(buffer.size - buffer.shortfall, stop) - start, 0)
    return start, Storage.of(buffer.name, buffer.dtype, Symbol("length", least, max(stop - start, least)).index)


@functools.lru_cache(REMEMBERED_RESULTS)
def standard_kernel(
    stages: tuple[Stage, ...], buffers: tuple[Storage, ...], blocks: range | None = None
) -> tuple[Kernel, list[int | None], tuple[Symbol, ...]]:
    """The kernel with each buffer cut down to the part that it touches, where those parts start, and its variables.

    A buffer that is never touched is left out, and its start is None. With `blocks`, long staged rows are taken in
    blocks.
    """
    addresses: dict[Storage, list[Index]] = {}
    for stage in stages:
        for access in stage.accesses:
            addresses.setdefault(access.storage, []).append(access.address)
    used = [buffer for buffer in buffers if buffer in addresses]
    starts, cut = {}, {}
    for buffer in used:
        starts[buffer], cut[buffer] = _touched(buffer, addresses[buffer])

    axes = {axis for stage in stages for axis in stage.axes}
    free = frozenset().union(*(stage.symbols for stage in stages), *(symbols(axis.extent) for axis in axes))
    variables = tuple(sorted(free - {axis.symbol for axis in axes}, key=lambda each: (each.name, each.serial)))
    renamed = {each: Argument(f"v{number}", each.low, each.high) for number, each in enumerate(variables)}
    values = {old: new.index for old, new in renamed.items()}

    def rebased(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage in cut:
            return load(cut[expr.storage], expr.address - starts[expr.storage], expr.guards)
        return expr

    def rebased_store(store: Store) -> Store:
        if store.storage in cut:
            return Store(cut[store.storage], store.address - starts[store.storage], store.value)
        return store

    def standard(stage: Stage) -> Stage:
        stage = stage.rewritten(Rewriter(values, rebased))
        own = (replace(axis, extent=substitute(axis.extent, values)) for axis in stage.axes)
        return replace(stage, axes=tuple(own), stores=tuple(map(rebased_store, stage.stores)))

    kernel = pruned(Kernel(tuple(map(standard, stages)), tuple(cut.values()), tuple(renamed.values())))
    if blocks:
        kernel = blockwise(kernel, blocks)
    return reindexed(kernel), [starts.get(buffer) for buffer in buffers], variables


@functools.lru_cache(REMEMBERED_RESULTS)
def combining_kernel(
    dtype: DType, size: Index, count: int = 1, combine: Op | None = None
) -> tuple[Kernel, tuple[Symbol, ...]]:
    """A kernel that combines `count` dense operands element by element, from the left, and its variables.

    With one operand it is a copy.
    """
    axis = Axis("a00", size, AxisType.LOOP)
    axes, index = ((), 0) if size == 1 else ((axis,), axis.index)
    output = Storage.of("out0", dtype, size)
    operands = [Storage.of(f"in{number}", dtype, size) for number in range(count)]
    value = load(operands[0], index)
    for operand in operands[1:]:
        assert combine is not None
        value = value.apply(combine, load(operand, index))
    kernel, _, variables = standard_kernel((Stage(axes, (Store(output, index, value),)),), (output, *operands))
    return kernel, variables
