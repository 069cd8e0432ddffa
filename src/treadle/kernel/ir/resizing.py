"""Putting other values for a kernel's run-time sizes. Counters and buffers then get the bounds that follow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from treadle.ir.graph import Renaming, map_sizes
from treadle.ir.index import Affine, Index, Symbol, substitute
from treadle.kernel.ir.expression import Expr, Load, Rewriter, Storage, load
from treadle.kernel.ir.stages import Axis, Kernel, Stage


class Resizing:
    """Puts `sizes` for symbols in indices and axes. `values` also has the counters whose bounds change with them."""

    def __init__(self, axes: Iterable[Axis], sizes: Mapping[Symbol, Index]) -> None:
        self._axes = {axis: replace(axis, extent=substitute(axis.extent, sizes)) for axis in axes}
        self.values = {**sizes, **{old.symbol: new.index for old, new in self._axes.items() if new != old}}

    def __call__(self, value: Any) -> Any:
        """An index, an axis, or tuples of these, at the new sizes."""
        if isinstance(value, Axis):
            return self._axes[value]
        if type(value) is tuple:
            return tuple(map(self, value))
        return map_sizes(value, self._index)

    def _index(self, index: Affine) -> Index:
        return substitute(index, self.values)


def resized(kernel: Kernel, sizes: tuple[Index, ...], lengths: Iterable[Index]) -> tuple[Kernel, tuple[Symbol, ...]]:
    """`kernel` with `sizes` for its variables and `lengths` for its buffers, and what its new variables stand for."""
    rename = Renaming()
    resizing = Resizing(kernel.axes, dict(zip(kernel.variables, map_sizes(sizes, rename))))
    buffers = {old: Storage.of(old.name, old.dtype, length) for old, length in zip(kernel.buffers, lengths)}

    def rebased(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage in buffers:
            return load(buffers[expr.storage], expr.address, expr.guards)
        return expr

    def resized_stage(stage: Stage) -> Stage:
        stage = stage.rewritten(Rewriter(resizing.values, rebased))
        stores = (store._replace(storage=buffers.get(store.storage, store.storage)) for store in stage.stores)
        return replace(stage, axes=resizing(stage.axes), stores=tuple(stores))

    stages, variables = tuple(map(resized_stage, kernel.stages)), tuple(rename.standard.values())
    return replace(kernel, stages=stages, buffers=tuple(buffers.values()), variables=variables), tuple(rename.standard)
