"""The nest form: plain statements, with every accumulator, bound and guard spelled out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from treadle.ir.index import Index, Symbol, symbols
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr, Guards, Load, Rewriter, Space, Storage, loads
from treadle.kernel.ir.stages import THREADS, TILE, Axis, Store, expressions_of, of_type, volume
from treadle.kernel.ir.text import INDENT, axis_text, guards_text, store_lines, value_text
from treadle.support.caching import cached_property
from treadle.support.errors import verify
from treadle.support.memory import aligned


class Prefetch(NamedTuple):
    """A hint. It has no effect on values, and its address may be anywhere."""

    storage: Storage
    address: Index
    is_soon: bool = True
    """Whether the data is wanted in the first cache, and not just in the second."""


@dataclass(frozen=True)
class Assign:
    """Makes the stores once for each register copy in `tile`, on all its lanes, except where a guard fails."""

    tile: tuple[Axis, ...]
    stores: tuple[Store, ...]
    guards: Guards = ()
    prefetches: tuple[Prefetch, ...] = ()
    is_asynchronous: bool = False
    """Whether this copies a tensor's elements to shared memory, where they may be touched only after a `Wait`."""

    @property
    def lane(self) -> Axis | None:
        return next((axis for axis in self.tile if axis.type is AxisType.VECTOR), None)

    @property
    def threads(self) -> list[Axis]:
        """The points of these axes go to the block's first threads, in row-major order. The other threads idle."""
        return of_type(self.tile, *THREADS)


@dataclass(frozen=True)
class For:
    """Runs `body` with the counter of `axis` going from `start` up to `stop`."""

    axis: Axis
    start: Expr
    stop: Expr
    body: Block


@dataclass(frozen=True)
class If:
    """Runs `then` if all the guards hold, which is the likelier case."""

    guards: Guards
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Barrier:
    """No thread of the block goes on until all have come here, and then each sees what the others wrote."""


@dataclass(frozen=True)
class Commit:
    """Makes one group of the asynchronous copies that the thread has started since its last `Commit`."""


@dataclass(frozen=True)
class Wait:
    """Waits for the thread's groups of copies, all but the last `pending`. Others see them after a `Barrier`."""

    pending: int


Statement: TypeAlias = Assign | For | If | Barrier | Commit | Wait
Block: TypeAlias = tuple[Statement, ...]


def assignments(block: Block) -> Iterator[Assign]:
    for statement in block:
        if isinstance(statement, Assign):
            yield statement
        elif isinstance(statement, For):
            yield from assignments(statement.body)
        elif isinstance(statement, If):
            yield from assignments(statement.then + statement.otherwise)


def rewritten(block: Block, rewriter: Rewriter, change: Callable[[Assign], Assign]) -> Block:
    """`block` with every index and value rewritten, and each assignment then passed to `change`."""

    def rebuilt(statement: Statement) -> Statement:
        match statement:
            case For(axis, start, stop, body):
                return For(axis, rewriter(start), rewriter(stop), rewritten(body, rewriter, change))
            case If(guards, then, otherwise):
                return If(rewriter.guards(guards), *(rewritten(each, rewriter, change) for each in (then, otherwise)))
            case Assign(stores=stores, guards=guards):
                stores = tuple(store.rewritten(rewriter) for store in stores)
                return change(replace(statement, stores=stores, guards=rewriter.guards(guards)))
        return statement

    return tuple(map(rebuilt, block))


def written_in(block: Block) -> list[Storage]:
    return list(dict.fromkeys(store.storage for each in assignments(block) for store in each.stores))


def read_in(block: Block) -> set[Storage]:
    return {each.storage for assign in assignments(block) for each in loads(expressions_of(assign.stores))}


@dataclass(frozen=True)
class Nest:
    """Each point of `threads` is a task that runs `body`. The arguments are those of the kernel."""

    buffers: tuple[Storage, ...]
    variables: tuple[Symbol, ...]
    threads: tuple[Axis, ...]
    body: Block

    @cached_property
    def block_size(self) -> int:
        """How many threads run each task."""
        return max((volume(each.threads) for each in assignments(self.body)), default=1)

    @cached_property
    def scratch_offsets(self) -> dict[Storage, int]:
        offsets, end = {}, 0
        for storage in written_in(self.body):
            if storage.space is Space.LOCAL:
                offsets[storage], end = end, end + aligned(storage.nbytes)
        return offsets

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory that each task needs."""
        return sum(aligned(storage.nbytes) for storage in self.scratch_offsets)


def _block_lines(block: Block) -> list[str]:
    lines = []
    for statement in block:
        match statement:
            case For(axis, start, stop, body):
                lines.append(f"for {axis.name} in {value_text(start)} .. {value_text(stop)}")
                lines += _indented(_block_lines(body))
            case If(guards, then, otherwise):
                lines += [f"if {guards_text(guards)}", *_indented(_block_lines(then))]
                if otherwise:
                    lines += ["else", *_indented(_block_lines(otherwise))]
            case Barrier():
                lines.append("barrier")
            case Commit():
                lines.append("commit")
            case Wait(pending):
                lines.append(f"wait for all but {pending}")
            case Assign(tile, stores, guards):
                own = store_lines(stores, guards)
                if statement.is_asynchronous:
                    own[-1] = f"async {own[-1]}"
                own += [f"prefetch {each.storage.name}[{each.address}]" for each in statement.prefetches]
                lines += _in_loops(tile, own)
    return lines


def _indented(lines: list[str]) -> list[str]:
    return [INDENT + line for line in lines]


def _in_loops(axes: tuple[Axis, ...], lines: list[str]) -> list[str]:
    return [", ".join(map(axis_text, axes)), *_indented(lines)] if axes else lines


def nest_text(nest: Nest) -> str:
    lines = [f"{each.space.name.lower()} {each}" for each in written_in(nest.body) if each.space is not Space.GLOBAL]
    return "\n".join(lines + _in_loops(nest.threads, _block_lines(nest.body)))


def verify_nest(nest: Nest) -> None:
    known = {*nest.buffers, *(each for each in written_in(nest.body) if each.space is not Space.GLOBAL)}
    pending = [(nest.body, frozenset([*nest.variables, *(axis.symbol for axis in nest.threads)]))]
    while pending:
        block, bound = pending.pop()
        for statement in block:
            used: frozenset[Symbol] = frozenset()
            match statement:
                case For(axis, start, stop, body):
                    used = start.symbols | stop.symbols
                    verify(axis.symbol not in bound, f"the loop {axis.name} is inside itself")
                    pending.append((body, bound | {axis.symbol}))
                case If(guards, then, otherwise):
                    used = frozenset().union(*map(symbols, guards))
                    pending.append((then + otherwise, bound))
                case Assign(tile, stores, guards):
                    values, indices = expressions_of(stores), [*guards, *(store.address for store in stores)]
                    used = frozenset().union(*(each.symbols for each in values), *map(symbols, indices))
                    used -= {axis.symbol for axis in tile}
                    verify(all(axis.type in TILE for axis in tile), "a serial axis is in a tile")
                    verify(all(each.storage in known for each in loads(values)), "an unknown buffer is read")
                    verify(all(each.value.dtype is each.storage.dtype for each in stores), "a store changes dtype")
                    is_copy = len(stores) == 1 and isinstance(stores[0].value, Load)
                    verify(is_copy or not statement.is_asynchronous, "only a copy can be asynchronous")
            verify(used <= bound, f"{set(used - bound)} are not bound")
