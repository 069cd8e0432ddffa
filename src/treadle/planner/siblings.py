"""Choosing the kernels that would each compute one rematerialised matrix, and giving their work to one of them.

`kernel/sweeps.py` builds the joint kernel. Its rows must come one after another, so only its batches are left to share
among threads. That rules out a GPU, and a CPU with many cores and few batches.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, Symbol, low, offset, product, terms
from treadle.ir.node import Node
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.expression import Expr, Load, Space, load
from treadle.kernel.ir.stages import Axis, volume
from treadle.kernel.sweeps import Guest, JointSweep, Sweep, as_sweep
from treadle.planner.emit import CPU_ROW_BLOCKS, Emitter, GroupEmitter
from treadle.planner.tasks import StoredValue, Task

MOST_IMBALANCE = 1.25
"""Joining saves about a third of the work, so threads may idle for a fifth of the time."""
MOST_SUMMED_ROWS = 1 << 14
"""A guest's sums take one rounding for each tile of rows, so their error grows with the rows."""


class _Sibling(NamedTuple):
    """A kernel that sweeps over a rematerialised matrix."""

    task: Task
    emitter: GroupEmitter
    sweep: Sweep
    places: dict[tuple[int, int], Axis]
    """The loops over the matrix, by the number of the axis that each walks, and its step along that."""


class _Inseparable(Exception):
    """A guest reads a result of its host that is not ready yet."""


def _as_sibling(task: Task, origin: Node, emitter: Emitter) -> _Sibling | None:
    """`task` as a sweep over the matrix `origin`, if each of its loops walks that in one plain way."""
    assert task.group is not None
    own = emitter.groups[task.group]
    uses = [use for use in emitter.fusion.computed[origin] if use.group is task.group]
    if len(uses) != 1 or own.has_moving_slices or (sweep := as_sweep(own.stages())) is None:
        return None
    loops: dict[Symbol, Axis] = {axis.symbol: axis for axis in sweep.shared}
    for _, along in sweep.rows:
        loops |= {axis.symbol: column for axis, column in zip(along, sweep.columns)}
    places = {}
    for number, index in enumerate(uses[0].position):
        for atom, step in terms(index):
            if offset(index) or not isinstance(atom, Symbol) or atom not in loops:
                return None
            places[number, step] = loops[atom]
    is_one_to_one = Counter(places.values()) == Counter([*sweep.shared, *sweep.columns])
    return _Sibling(task, own, sweep, places) if is_one_to_one else None


def _as_guest(sibling: _Sibling, host: _Sibling) -> Guest | None:
    """`sibling` as a guest of `host`, if it sums along what the host's shared loops walk."""
    sweep, reduction = sibling.sweep, sibling.sweep.contraction.reduction
    if sweep.prologue or not reduction or reduction.dtype not in (dtypes.float32, dtypes.float64):
        return None
    if sibling.places.keys() != host.places.keys():
        return None
    loops = {axis: host.places[place] for place, axis in sibling.places.items()}
    if any(own.extent != other.extent for own, other in loops.items()) or volume(sweep.columns) > MOST_SUMMED_ROWS:
        return None
    return Guest(sweep, loops) if all(loops[axis] in host.sweep.shared for axis in sweep.columns) else None


def _keeps_threads_busy(host: Sweep, guests: Collection[Guest], threads: int) -> bool:
    summed = {guest.loops[axis] for guest in guests for axis in guest.sweep.columns}
    batches = math.prod(max(low(axis.extent), 1) for axis in host.shared if axis not in summed)
    return pieces(batches, threads) * threads <= MOST_IMBALANCE * batches


def _operand(host: _Sibling, reader: _Sibling, read: Load) -> Expr:
    """What the joint kernel reads where the kernel of `reader` would have had `read`."""
    if read.storage.space is not Space.GLOBAL:
        return read
    value = reader.emitter.value_in(read.storage)
    if value not in host.task.writes:
        return load(host.emitter.buffer(value, "in", read.address), read.address, read.guards)
    # The host itself computes the value. That serves only if it is one number for each row, which is staged too.
    for stage in host.sweep.prologue:
        staged, *others = stage.stores
        for storage, address, stored in others:
            is_same = host.emitter.value_in(storage) is value and address == read.address and stored is staged.value
            if is_same and staged.address == 0 and not read.guards:
                return load(staged.storage, 0)
    raise _Inseparable


def _joint_tasks(host: _Sibling, guests: Sequence[tuple[_Sibling, Guest]]) -> list[Task] | None:
    """The tasks that clear the guests' sums, the joint task, and those that finish the guests' results."""
    joint = JointSweep(host.sweep, functools.partial(_operand, host, host))
    clearing, finishing = [], []
    for sibling, guest in guests:
        assert guest.sweep.contraction.reduction is not None
        own, dtype = sibling.emitter, guest.sweep.contraction.reduction.dtype
        size: Index = product(axis.extent for axis in guest.result_axes(host.sweep))
        zeros = StoredValue(dtype, size, device=sibling.task.node.device)
        sums = StoredValue(dtype, size, continues=zeros, device=zeros.device)
        try:
            joint.add(guest, host.emitter.buffer(sums, "out"), functools.partial(_operand, host, sibling))
        except _Inseparable:
            return None
        clearing.append(replace(own.task((guest.clearing(host.sweep, own.buffer(zeros, "out")),), None), group=None))
        finishing.append(own.task((guest.finishing(host.sweep, own.buffer(sums, "in")),), None))
    task = host.emitter.task(joint.stages(), CPU_ROW_BLOCKS)
    is_blocked = any(axis.ordered and not axis.carries_sums for axis in task.kernel.axes)
    return [*clearing, task, *finishing] if is_blocked else None


def _replaced(tasks: list[Task], old: Collection[Task], new: Sequence[Task]) -> list[Task] | None:
    """`tasks` with `new` in place of `old`, in an order that they can run in.

    None if some task must run after one of `old` and before another.
    """
    places = [place for place, task in enumerate(tasks) if task in old]
    before, after = tasks[: places[0]], []
    own_results: set[StoredValue] = set()
    later_results: set[StoredValue] = set()
    for task in tasks[places[0] : places[-1] + 1]:
        needs = {*task.reads, *(value.continues for value in task.writes if value.continues)}
        if task in old:
            if not needs.isdisjoint(later_results):
                return None
            own_results.update(task.writes)
        elif needs.isdisjoint(own_results) and needs.isdisjoint(later_results):
            before.append(task)
        else:
            after.append(task)
            later_results.update(task.writes)
    return [*before, *new, *after, *tasks[places[-1] + 1 :]]


def _joined(tasks: list[Task], siblings: Sequence[_Sibling], threads: int) -> list[Task] | None:
    """`tasks` after the join that takes on most guests, if there is one."""
    joins = []
    for host in siblings:
        guests = [(each, guest) for each in siblings if each is not host and (guest := _as_guest(each, host))]
        if guests and _keeps_threads_busy(host.sweep, [guest for _, guest in guests], threads):
            joins.append((host, guests))
    for host, guests in sorted(joins, key=lambda join: -len(join[1])):
        members = [host.task, *(each.task for each, _ in guests)]
        results = {value for task in members[1:] for value in task.writes}
        if any(not results.isdisjoint(task.reads) for task in members):
            continue
        if (joint := _joint_tasks(host, guests)) and (replaced := _replaced(tasks, members, joint)):
            return replaced
    return None


def with_siblings_joined(tasks: list[Task], emitter: Emitter) -> list[Task]:
    target = emitter.fusion.target
    if target.has_work_groups:
        return tasks
    readers: dict[Node, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.group:
            for origin in task.group.rematerialised:
                readers[origin].append(task)
    # The most widely read first, and otherwise in the graph's order, since a set's order differs from run to run.
    for origin in sorted(readers, key=lambda node: (-len(readers[node]), emitter.fusion.estimates.place[node])):
        if len(unjoined := [task for task in readers[origin] if task in tasks]) < 2:
            continue
        if siblings := [sibling for task in unjoined if (sibling := _as_sibling(task, origin, emitter))]:
            tasks = _joined(tasks, siblings, target.threads) or tasks
    return tasks
