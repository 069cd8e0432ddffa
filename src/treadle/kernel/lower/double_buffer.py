"""Double buffering: on a GPU, each tile is read into registers an iteration early, while the one before is used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.index import Index
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Rewriter, Space, Storage, load, open_guards
from treadle.kernel.ir.stages import THREADS, TILE, Axis, Kernel, Stage, Store, offset_in, volume
from treadle.kernel.lower.pipelining import is_pipelined


def _fetched_ahead(kernel: Kernel, stage: Stage) -> Axis | None:
    """The reduction loop in each iteration of which a block's threads copy one tile from tensors to shared memory."""
    loops = [axis for axis in stage.axes if axis.type not in TILE]
    is_copy = stage.reduction is None and len(stage.stores) == 1 and stage.stores[0].storage.space is Space.LOCAL
    if not (is_copy and loops and any(axis.type in THREADS for axis in stage.axes)):
        return None
    is_shared = loops[-1].type is AxisType.REDUCE and kernel.is_shared(loops[-1])
    reads_tensors = all(each.storage in kernel.operands for each in stage.loads)
    return loops[-1] if is_shared and loops[-1].size > 1 and reads_tensors and not is_pipelined(kernel, stage) else None


def double_buffered(kernel: Kernel) -> Kernel:
    for number, stage in enumerate(kernel.stages):
        if (axis := _fetched_ahead(kernel, stage)) is None:
            continue
        (storage, address, value), depth = stage.stores[0], stage.axes.index(axis)
        tile = stage.axes[depth + 1 :]
        own = [each for each in tile if each.type not in THREADS]
        held = Storage(f"ahead{number}", value.dtype, volume(own), Space.PRIVATE)
        place = offset_in(own)
        fetching = replace(stage, stores=(Store(held, place, value),))
        first = _moved(fetching, axis, 0, stage.axes[:depth], "first")
        later = _moved(fetching, axis, axis.index + 1, stage.axes[: depth + 1], "next")
        stages, inside = list(kernel.stages), kernel.inside(axis)
        start, position = stages.index(inside[0]), stages.index(stage)
        stages[position : position + 1] = [replace(stage, stores=(Store(storage, address, load(held, place)),)), later]
        kernel = kernel.with_stages([*stages[:start], first, *stages[start:]])
    return kernel


def _moved(stage: Stage, axis: Axis, step: Index, loops: Sequence[Axis], suffix: str) -> Stage:
    """`stage` as it is at `step` of `axis`, if there is such a step, inside `loops` and with a tile of its own."""
    tile = {each: replace(each, name=f"{each.name}_{suffix}") for each in stage.axes if each.type in TILE}
    moved = stage.rewritten(Rewriter({axis.symbol: step} | {old.symbol: new.index for old, new in tile.items()}))
    return replace(moved, axes=(*loops, *tile.values()), guards=open_guards([*moved.guards, axis.extent - 1 - step]))
