"""From the nested statements of a custom kernel to the stages that every other kernel is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from treadle.custom.nesting import Nesting
from treadle.custom.statements import LoopScope, Statement, unused_name
from treadle.ir.index import symbols
from treadle.ir.opt import AxisType
from treadle.kernel.ir.expression import Expr, Guards, Load, Rewriter, Space, Storage, load
from treadle.kernel.ir.footprints import is_one_to_one
from treadle.kernel.ir.stages import Axis, Stage

_REDUCING_ROLES = {
    AxisType.LOOP: AxisType.REDUCE,
    AxisType.UPCAST: AxisType.UNROLL,
    AxisType.LOCAL: AxisType.GROUP_REDUCE,
}
"""For each role over outputs, its counterpart over the terms of a reduction."""
_OUTPUT_ROLES = {reducing: role for role, reducing in _REDUCING_ROLES.items()}


def _guarding(storage: Storage, guards: Guards) -> Rewriter:
    """Threads that store nothing may still compute a total. They must not read the buffer that the others write."""

    def guarded(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.storage is storage:
            return load(storage, expr.address, expr.guards + guards)
        return expr

    return Rewriter(change=guarded)


def _changes_hands(statement: Statement, loop: LoopScope) -> bool:
    """Whether a thread may touch what another stored with this statement, on an earlier iteration of `loop`."""
    storage, address, _ = statement.store
    if not statement.threads or storage.space is Space.PRIVATE:
        return False
    is_common = any(axis.symbol not in symbols(address) for axis in statement.threads)
    if any(is_common or read.address != address for read in statement.reads if read.storage is storage):
        return True
    return loop.axis.symbol in statement.write.symbols and (bool(statement.guards) or not is_one_to_one(address))


def stages_of(nesting: Nesting) -> list[Stage]:
    """A stage for each statement. Each loop gets an axis of its own, since stages share a loop by sharing its axis."""
    names = {axis.name for axis in nesting.grid}

    def fresh(axis: Axis, is_reduced: bool, is_fenced: bool = False) -> Axis:
        name = unused_name(axis.name, names)
        names.add(name)
        roles = _REDUCING_ROLES if is_reduced else _OUTPUT_ROLES
        return replace(axis, type=roles.get(axis.type, axis.type), name=name, is_fenced=is_fenced)

    shared = {}
    for loop in nesting.loops:
        is_fenced = loop.is_explicit and any(_changes_hands(statement, loop) for statement in nesting.inside(loop))
        shared[loop] = fresh(loop.axis, nesting.is_reduced(loop), is_fenced)
    stages = []
    for number, statement in enumerate(nesting.statements):
        loops = {axis: axis for axis in nesting.grid}
        loops |= {loop.axis: shared[loop] for loop in nesting.around(number)}
        loops |= {axis: fresh(axis, axis in statement.reduced) for axis in nesting.own(number)}
        stages.append(_stage(statement, nesting.guards(statement), loops))
    return stages


def _stage(statement: Statement, guards: Guards, loops: Mapping[Axis, Axis]) -> Stage:
    """`loops` gives the axis of the loop that runs over each of the user's axes, outermost first."""
    stage = Stage((), (statement.store,), guards=guards, is_only_padded=False)
    if statement.reduced:
        stage = stage.rewritten(_guarding(statement.storage, stage.guards))
    stage = stage.rewritten(Rewriter({old.symbol: new.index for old, new in loops.items()}))
    reduced = frozenset(loops[axis].name for axis in statement.reduced)
    return replace(stage, axes=tuple(loops.values()), reduced=reduced)
