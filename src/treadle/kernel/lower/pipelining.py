"""Pipelined loops: on a GPU, tiles are copied to shared memory some iterations before they are used.

Each tile has a slot for each iteration that is under way. An iteration waits for its own slot, passes one barrier, and
starts the copy into the slot that the iteration before it has just finished with.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from treadle.ir.index import Index
from treadle.ir.ops import Op
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Expr, Guards, Load, Rewriter, Space, Storage
from treadle.kernel.ir.nest import Assign, Barrier, Block, Commit, For, Wait, rewritten, written_in
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store
from treadle.kernel.lower.guards import conditional
from treadle.targets.banks import CHUNK_BYTES


def loop_of_copy(kernel: Kernel, stage: Stage) -> Axis | None:
    """The innermost loop that `stage` shares, if all that it does there is to copy from a tensor to shared memory."""
    (storage, _, value), *others = stage.stores
    if others or storage.space is not Space.LOCAL or not isinstance(value, Load):
        return None
    if any(each.storage not in kernel.operands for each in stage.loads):
        return None
    loop = next(filter(kernel.is_shared, reversed(stage.axes)), None)
    users = [each for each in kernel.stages if each is not stage and storage in {use.storage for use in each.accesses}]
    is_only_read = all(store.storage is not storage for each in users for store in each.stores)
    return loop if is_only_read and all(loop in each.axes for each in users) else None


def is_pipelined(kernel: Kernel, stage: Stage) -> bool:
    return (loop := loop_of_copy(kernel, stage)) is not None and loop.pipeline > 0


def _slotted(storage: Storage, depth: int) -> Storage:
    """A buffer with room for `depth` copies of `storage`, each of which starts at a chunk."""
    chunk = CHUNK_BYTES // storage.dtype.itemsize
    return storage.resized(pieces(storage.size, chunk) * chunk * depth)


def _start(slots: Storage, axis: Axis, step: Index) -> Index:
    """The address of the slot for iteration `step`."""
    return step % axis.pipeline * (slots.size // axis.pipeline)


def _writing(copies: Block, slots: Mapping[Storage, Storage], axis: Axis, step: Index) -> Block:
    """The `copies` of iteration `step`, made asynchronous and sent to its slots."""

    def into_slot(assign: Assign) -> Assign:
        ((storage, address, value),) = assign.stores
        store = Store(slots[storage], _start(slots[storage], axis, step) + address, value)
        # What is left of a load whose guards never hold is a zero.
        return replace(assign, stores=(store,), is_asynchronous=isinstance(value, Load))

    return rewritten(copies, Rewriter({axis.symbol: step}), into_slot)


def _reading(work: Block, slots: Mapping[Storage, Storage], axis: Axis) -> Block:
    """`work`, reading the slots of the current iteration."""

    def from_slot(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage in slots:
            return Load(slots[expr.storage], _start(slots[expr.storage], axis, axis.index) + expr.address, expr.guards)
        return expr

    return rewritten(work, Rewriter(change=from_slot), lambda assign: assign)


def pipelined(loop: For, copies: Block, bounds: Guards) -> Block:
    """`loop`, whose body reads what `copies` write. It runs for the iterations in which `bounds` hold."""
    axis, ahead = loop.axis, loop.axis.pipeline - 1
    slots = {storage: _slotted(storage, axis.pipeline) for storage in written_in(copies)}
    first_stop = (loop.start + ahead).apply(Op.MIN, loop.stop)
    first = For(axis, loop.start, first_stop, _writing(copies, slots, axis, axis.index))
    is_needed = Rewriter({axis.symbol: axis.index + ahead}).guards((axis.extent - 1 - axis.index, *bounds))
    later = conditional(is_needed, lambda: _writing(copies, slots, axis, axis.index + ahead))
    body = (Wait(ahead - 1), Barrier(), *later, Commit(), *_reading(loop.body, slots, axis))
    return first, Commit(), Wait(0), replace(loop, body=body), Barrier()
