"""The kernel form: stages in order, each inside a path of named, typed loops.

Stages that stand together and whose paths start alike share those loops, so the paths spell out one tree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.ir.index import Index, Symbol, high, likely, stride, substitute, symbols
from treadle.ir.ops import Op
from treadle.ir.opt import AxisType, Opt
from treadle.ir.shape import flatten
from treadle.kernel.ir.expression import (
    Expr,
    Guards,
    Load,
    Reduce,
    Rewriter,
    Space,
    Storage,
    loads,
    lookups,
    operands_of,
    walk,
)
from treadle.support.caching import cached_property
from treadle.support.errors import verify
from treadle.support.interning import InternedDataclass
from treadle.targets.dot_units import TileUse
from treadle.targets.matrix_units import UnitUse

SERIAL = (AxisType.LOOP, AxisType.REDUCE)
COPIES = (AxisType.UPCAST, AxisType.UNROLL)
"""The body is written out once for each point of these."""
GRID = (AxisType.THREAD, AxisType.GLOBAL)
"""Each point of these is a task: the work of one CPU thread, or of one block of GPU threads."""
THREADS = (AxisType.LOCAL, AxisType.GROUP_REDUCE, AxisType.WARP)
"""A stage's points along these, in row-major order, go to the threads of a block."""
TILE = (*THREADS, *COPIES, AxisType.VECTOR)
"""These belong to one stage and stand inside all its loops, so every thread of a block takes the same path."""
_NESTING = (GRID, SERIAL, (AxisType.LOCAL, AxisType.GROUP_REDUCE), (AxisType.WARP,), COPIES, (AxisType.VECTOR,))
_DEPTHS = {role: depth for depth, roles in enumerate(_NESTING) for role in roles}


@dataclass(frozen=True, eq=False)
class Axis(metaclass=InternedDataclass):
    """A loop. An `ordered` one carries a dependence from each iteration to the next, as in a running sum."""

    name: str
    extent: Index
    type: AxisType = AxisType.LOOP
    ordered: bool = False
    is_fenced: bool = False
    """Whether each iteration ends at a barrier."""
    pipeline: int = 0
    """For how many iterations at once shared memory holds the tiles that are copied inside the loop."""
    carries_sums: bool = False
    """Whether the loop is ordered only because stages in it add to the same elements of a tensor in each iteration."""

    @cached_property
    def symbol(self) -> Symbol:
        return Symbol(self.name, 0, max(high(self.extent) - 1, 0))

    @cached_property
    def index(self) -> Index:
        return self.symbol.index

    @cached_property
    def size(self) -> int:
        """The greatest extent."""
        return high(self.extent)

    @cached_property
    def likely(self) -> int:
        """The extent to tune for."""
        return likely(self.extent)

    @cached_property
    def depth(self) -> int:
        """A path has the grid outermost, then serial loops, a block's threads, register copies, and lanes."""
        return _DEPTHS[self.type]


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def likely_volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.likely for axis in axes)


def offset_in(axes: Sequence[Axis]) -> Index:
    """The number of the current point of `axes`, in row-major order."""
    return flatten([axis.index for axis in axes], [axis.size for axis in axes])


def points(axes: Sequence[Axis]) -> Iterator[dict[Symbol, int]]:
    """The counters at each point of `axes`, in row-major order."""
    for numbers in itertools.product(*(range(axis.size) for axis in axes)):
        yield {axis.symbol: number for axis, number in zip(axes, numbers)}


def of_type(axes: Iterable[Axis], *types: AxisType) -> list[Axis]:
    return [axis for axis in axes if axis.type in types]


def by_depth(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis.depth))


def at_corner(guard: Index, axes: Sequence[Axis], is_best: bool) -> Index:
    """The greatest value of `guard` over `axes` if `is_best`, and else the least. Guards are affine in counters."""
    corner: dict[Symbol, Index] = {}
    for axis in axes:
        rises = (stride(guard, axis.symbol) or 0) > 0
        corner[axis.symbol] = axis.extent - 1 if rises == is_best else 0
    return substitute(guard, corner)


class Store(NamedTuple):
    storage: Storage
    address: Index
    value: Expr

    def rewritten(self, rewriter: Rewriter) -> Store:
        return Store(self.storage, rewriter.index(self.address), rewriter(self.value))

    @property
    def added(self) -> Expr | None:
        """What the store adds to the element of a tensor that it writes, if that is all that it does."""
        match operands_of(self.value, Op.ADD):
            case (Load() as old, term) if (old.storage, old.address) == (self.storage, self.address):
                return term if self.storage.space is Space.GLOBAL else None
        return None


def expressions_of(stores: Iterable[Store]) -> list[Expr]:
    """The values of `stores`, and the expressions that their addresses look up."""
    return [expr for store in stores for expr in (store.value, *(each.value for each in lookups([store.address])))]


@dataclass(frozen=True)
class Stage:
    """At each point of `axes` where `guards` hold, computes all the values and then stores them.

    The values may share one `Reduce`. It runs over the `reduced` axes, and leaves out terms where `term_guards` fail.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    reduced: frozenset[str] = frozenset()
    guards: Guards = ()
    term_guards: Guards = ()
    support: Guards = ()
    """Where one of these fails, the terms are the identity and the values are unread, so they may be skipped."""
    unit: UnitUse | None = None
    """The GPU's tensor core that does the reduction, if any."""
    is_only_padded: bool = True
    """Whether the guards rule out only padding, which may then be stored to a scratch buffer that has room."""
    tile_unit: TileUse | None = None
    """The CPU's tile unit that does the reduction, if any."""

    @property
    def covered(self) -> Collection[str]:
        """The axes that one instruction of a matrix unit goes through."""
        use = self.unit or self.tile_unit
        return use.names if use else ()

    @cached_property
    def reduction(self) -> Reduce | None:
        return next((expr for expr in walk(expressions_of(self.stores)) if isinstance(expr, Reduce)), None)

    @cached_property
    def loads(self) -> list[Load]:
        return loads(expressions_of(self.stores))

    @cached_property
    def term_loads(self) -> list[Load]:
        return loads([self.reduction]) if self.reduction else []

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.stores, *self.loads]

    @cached_property
    def indices(self) -> list[Index]:
        """Every address, guard and index value."""
        inner = [index for expr in walk(expressions_of(self.stores)) for index in expr.indices]
        return [*(store.address for store in self.stores), *inner, *self.guards, *self.term_guards, *self.support]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*map(symbols, self.indices))

    def reduces(self, axis: Axis) -> bool:
        return axis.name in self.reduced

    @property
    def reduced_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if self.reduces(axis)]

    @property
    def output_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if not self.reduces(axis)]

    def rewritten(self, rewriter: Rewriter) -> Stage:
        return replace(
            self,
            stores=tuple(store.rewritten(rewriter) for store in self.stores),
            guards=rewriter.guards(self.guards),
            term_guards=rewriter.guards(self.term_guards),
            support=rewriter.guards(self.support),
        )

    def guarded(self, guard: Index, is_on_terms: bool) -> Stage:
        if is_on_terms:
            return replace(self, term_guards=(*self.term_guards, guard))
        return replace(self, guards=(*self.guards, guard))

    def renamed(self, names: Mapping[str, str]) -> Stage:
        """The stage with each of its axes named as `names` says."""
        axes = tuple(replace(axis, name=names[axis.name]) for axis in self.axes)
        stage = self.rewritten(Rewriter({old.symbol: new.index for old, new in zip(self.axes, axes)}))
        return replace(stage, axes=axes, reduced=frozenset(names[axis.name] for axis in self.reduced_axes))

    def reindexed(self, old: Sequence[Axis], new: Sequence[Axis], values: dict[Symbol, Index]) -> Stage:
        """The stage with the loops `new` in place of `old`, whose counters become `values`."""
        place = self.axes.index(old[0])
        axes = [*self.axes[:place], *new, *(axis for axis in self.axes[place:] if axis not in old)]
        reduced = self.reduced - {axis.name for axis in old}
        return replace(
            self.rewritten(Rewriter(values)),
            axes=by_depth(axes),
            reduced=reduced.union(axis.name for axis in new) if self.reduces(old[0]) else reduced,
        )


def with_support_as_guards(stage: Stage) -> Stage:
    for guard in stage.support:
        stage = stage.guarded(guard, any(each.name in stage.reduced for each in symbols(guard)))
    return replace(stage, support=())


@dataclass(frozen=True)
class Kernel:
    """Stages in running order. A call passes the addresses of `buffers`, and then the values of `variables`."""

    stages: tuple[Stage, ...]
    buffers: tuple[Storage, ...]
    variables: tuple[Symbol, ...] = ()
    opts: tuple[Opt, ...] = ()
    """The opts that have been applied."""
    title: str = ""
    """The name of a custom kernel or a collective."""
    warp: int = 0
    """How many threads can exchange values without memory, on the target that the opts were applied for."""

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Every loop, in nest order."""
        return tuple(dict.fromkeys(axis for stage in self.stages for axis in stage.axes))

    @cached_property
    def written(self) -> list[Storage]:
        return list(dict.fromkeys(store.storage for stage in self.stages for store in stage.stores))

    @property
    def staged_bytes(self) -> int:
        return sum(each.nbytes for each in self.written if each.space is Space.LOCAL)

    @cached_property
    def operands(self) -> list[Storage]:
        """The buffers that are only read."""
        written = self.written
        return [buffer for buffer in self.buffers if buffer not in written]

    @property
    def name(self) -> str:
        kind = "reduce" if any(stage.reduced for stage in self.stages) else "map"
        extents = (str(axis.size) if isinstance(axis.extent, int) else f"{axis.size}v" for axis in self.axes)
        return "_".join([self.title or kind, *extents])

    def inside(self, axis: Axis) -> list[Stage]:
        return [stage for stage in self.stages if axis in stage.axes]

    @property
    def is_threaded(self) -> bool:
        return any(axis.type is AxisType.THREAD for axis in self.axes)

    def is_shared(self, axis: Axis) -> bool:
        return len(self.inside(axis)) > 1

    def own_axes(self, stage: Stage) -> list[Axis]:
        """The loops of `stage` that no other stage is in."""
        return [axis for axis in stage.axes if not self.is_shared(axis)]

    @property
    def outer_axes(self) -> list[Axis]:
        """The loops around every stage."""
        return [axis for axis in self.axes if len(self.inside(axis)) == len(self.stages)]

    def with_stage(self, place: int, stage: Stage) -> Kernel:
        return self.with_stages([*self.stages[:place], stage, *self.stages[place + 1 :]])

    def with_stages(self, stages: Iterable[Stage]) -> Kernel:
        return replace(self, stages=tuple(stages))

    def reindexed(self, old: Sequence[Axis], new: Sequence[Axis], values: dict[Symbol, Index]) -> Kernel:
        """As `Stage.reindexed`, for every stage inside the loops `old`."""
        stages = (stage.reindexed(old, new, values) if old[0] in stage.axes else stage for stage in self.stages)
        return self.with_stages(stages)

    def fresh_names(self, stem: str) -> Iterator[str]:
        """Names that start with `stem`, and that no axis has."""
        taken = {axis.name for axis in self.axes}
        candidates = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        return (name for name in candidates if name not in taken)


def pruned(kernel: Kernel) -> Kernel:
    """`kernel` without staged values that no stage reads, and loops of reductions that a mask has folded away."""
    stages: list[Stage] = []
    read: set[Storage] = set()
    for stage in reversed(kernel.stages):
        stores = tuple(each for each in stage.stores if each.storage in read or each.storage in kernel.buffers)
        if not stores:
            continue
        stage = replace(stage, stores=stores)
        if stage.reduction is None:
            stage = replace(stage, axes=tuple(stage.output_axes), reduced=frozenset(), term_guards=())
        read.update(each.storage for each in stage.loads)
        stages.append(stage)
    return kernel.with_stages(reversed(stages))


def branches(stages: Sequence[Stage], depth: int) -> list[tuple[Axis | None, list[Stage]]]:
    """The children of a loop that `stages` share down to `depth`: a shared loop with its stages, or a lone stage."""
    found: list[tuple[Axis | None, list[Stage]]] = []
    for head, group in itertools.groupby(stages, lambda stage: stage.axes[depth : depth + 1]):
        members = list(group)
        is_shared = head and (len(members) > 1 or head[0].is_fenced)
        if is_shared:
            found.append((head[0], members))
        else:
            found += [(None, [stage]) for stage in members]
    return found


def verify_kernel(kernel: Kernel) -> None:
    verify(len({axis.name for axis in kernel.axes}) == len(kernel.axes), "two axes have one name")
    for axis in kernel.axes:
        places = [place for place, stage in enumerate(kernel.stages) if axis in stage.axes]
        paths = {stage.axes[: stage.axes.index(axis)] for stage in kernel.inside(axis)}
        verify(len(paths) == 1 and places[-1] - places[0] + 1 == len(places), f"{axis.name} is not one loop")
        verify(axis.type not in TILE or (len(places) == 1 and isinstance(axis.extent, int)), f"{axis.name} is no tile")
        verify(axis.type not in GRID or len(places) == len(kernel.stages), f"{axis.name} leaves a stage out")
    ready = set(kernel.buffers)
    for stage in kernel.stages:
        depths = [axis.depth for axis in stage.axes]
        verify(depths == sorted(depths), "a stage's axes are out of order")
        verify(sum(axis.type is AxisType.VECTOR for axis in stage.axes) <= 1, "a stage has two lane axes")
        known = {*kernel.variables, *(axis.symbol for axis in stage.axes)}
        verify(stage.symbols <= known, f"{set(stage.symbols - known)} are not bound")
        reductions = [expr for expr in walk(expressions_of(stage.stores)) if isinstance(expr, Reduce)]
        verify(len(reductions) == (1 if stage.reduced else 0), "a stage needs one Reduce exactly if it reduces")
        verify(all(each.storage in ready for each in stage.loads), "a buffer is read before it is written")
        for store in stage.stores:
            verify(store.value.dtype is store.storage.dtype, f"a store to {store.storage} has the wrong dtype")
            verify(store.storage in ready or store.storage.space is not Space.GLOBAL, f"{store.storage} is no argument")
            verify(not any(each.name in stage.reduced for each in symbols(store.address)), "a store is inside its sum")
            ready.add(store.storage)
