"""Tracing the body of a loop. Whatever it assigns, gradients and the random counter included, becomes a carry."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from treadle.ir.dimensions import are_same_shape, at_least, hints_in, is_dynamic, is_number, least_of, number_of
from treadle.ir.index import Affine, Index, Quotient, Symbol, low, substitute, symbols, terms
from treadle.ir.loop import closed_loop, loop_index
from treadle.ir.node import type_text
from treadle.ir.ops import Op
from treadle.ir.verdict import verdict_in
from treadle.lazy.autograd import differentiable_order
from treadle.lazy.boundaries import check_boundaries
from treadle.lazy.cell import Cell, GradientSlot, active_trace
from treadle.lazy.evaluation import compute
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.trace import Requirement, Result, Trace, require
from treadle.lazy.value import Value, trace_error
from treadle.runtime.watch import Watcher
from treadle.support.errors import OutOfRangeError, TraceError
from treadle.tensor.arguments import as_size
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import resized
from treadle.tensor.tensor import Tensor


def with_same_type(name: str, first: Value, last: Value) -> Value:
    """`last`, which a carry becomes, with its sizes written as those of `first` are."""
    if first.type[1:] != last.type[1:] or not are_same_shape(first.shape, last.shape):
        enters, leaves = (
            type_text(each.dtype, hints_in(each.shape)) + (f" on {each.device}" if first.device != last.device else "")
            for each in (first, last)
        )
        raise trace_error(
            f"{name} enters as {enters} and leaves as {leaves}. Give its start the shape, dtype and device that the "
            "body gives it.",
            last,
        )
    return resized(last, first.shape)


def _direction(index: Index, symbol: Symbol) -> int | None:
    """1 if `index` never falls as `symbol` grows, -1 if it never rises, and None if it may do both."""
    found = set()
    for atom, factor in terms(index):
        if symbol not in atom.symbols:
            continue
        own: int | None = None
        if atom is symbol:
            own = 1
        elif isinstance(atom, Quotient) and symbol not in symbols(atom.operands[1]):
            own = _direction(atom.operands[0], symbol)
        if own is None:
            return None
        found.add(own if factor > 0 else -own)
    return None if len(found) > 1 else next(iter(found), 1)


def _arithmetic(operation: Callable[[Any, Any], Any], is_reversed: bool = False) -> Callable[[Any, Any], Any]:
    """An operator of `Counter`. With an integer or a size it gives another counter, and otherwise a plain tensor."""

    def method(self: Counter, other: Any) -> Any:
        size, other = as_size(self), as_size(other)
        if operation in (operator.floordiv, operator.mod) and is_dynamic(other) and not at_least(other, 1):
            other = number_of(other)  # The index algebra has only positive divisors.
        is_exact = isinstance(size, Affine) and isinstance(other, int | Affine)
        own = size if is_exact or isinstance(other, TensorBase) else self.clone()
        result = operation(other, own) if is_reversed else operation(own, other)
        return Counter(result) if isinstance(result, Affine) else result

    return method


class Counter(Tensor):
    """A loop's index: an integer tensor that also serves in indices, slices and sizes, as do its affine functions."""

    __slots__ = ("_affine", "_trace")

    def __init__(self, size: Affine) -> None:
        super().__init__(size)
        self._affine, self._trace = size, active_trace.get()

    @property
    def _size(self) -> Affine:
        trace = self._trace
        while trace is not None:
            trace.refuse_spent_index(self._affine)
            trace = trace.parent
        return self._affine

    @classmethod
    def _of(cls, value: Value) -> Any:
        return Tensor._of(value)

    def _viewed(self, op: Op, arg: Any) -> Any:
        return self.clone()._viewed(op, arg)

    def _write(self, value: Value, keeps_placement: bool = True) -> None:
        raise TraceError("a loop's index cannot be assigned. Write to a clone() of it.")

    def __neg__(self) -> Any:
        return self * -1

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, is_reversed=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reversed=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, is_reversed=True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv), _arithmetic(operator.mod)
    __iadd__, __isub__, __imul__, __ifloordiv__, __imod__ = __add__, __sub__, __mul__, __floordiv__, __mod__


def _narrow_tracking(results: Sequence[Value], is_training: bool) -> None:
    """A loop's result needs a gradient only if that can reach a source that does. Training is not differentiated."""
    for number, result in enumerate(results):
        call = result.sources[0]
        if result.is_tracked:
            reached = () if is_training else call.arg.body.reached_from([number])
            result.is_tracked = any(call.sources[source].is_tracked for source in reached)


class LoopBody:
    """First `trace` the body, and then `finish` the loop."""

    def __init__(self, trips: Index) -> None:
        self.trips, self._index, self._outer = trips, loop_index(trips), active_trace.get()
        self._trace = Trace(self._outer, trips)
        self._carries: dict[Value, Value] = {}

    def trace(self, body: Callable[[Counter], Result]) -> Result:
        try:
            return self._trace.call(lambda: body(Counter(self._index.index)))
        finally:
            self._trace.spent_index = self._index

    def carry(self, start: Value) -> Value:
        """Adds a carry that begins as `start`, and gives what stands for it in the body."""
        stand_in = Value.parameter(*start.type)
        self._carries[stand_in] = start
        return stand_in

    def depends_on_index(self, value: Value) -> bool:
        return any(self._index in symbols(size) for size in value.shape)

    def _require_throughout(self, requirement: Requirement) -> None:
        """Turns what the body requires at its index into what the loop requires of all its iterations."""
        margin, error = requirement
        if is_number(least := least_of(margin)) and at_least(least, 0):
            return
        if (verdict := verdict_in(margin)) and self._index in verdict.symbols:
            whole = verdict.throughout(self._index, self.trips)
            return require(whole.margin, whole.error)
        if (step := _direction(margin, self._index)) is None:
            raise OutOfRangeError(f"the loop's index {self._index} may leave its range: {error(hints_in)}")
        worst = {self._index: 0 if step >= 0 else self.trips - 1}
        require(substitute(margin, worst), lambda at: error(lambda size: at(substitute(size, worst))))

    def _check_backward(self, before: Iterable[tuple[Value, Value]]) -> None:
        """`before` pairs parameters with what they hold. `backward` stops at them, which must lose no gradient."""
        for stand_in, value in before:
            if stand_in not in self._trace.differentiated:
                continue
            if value.is_tracked and (value.slot is None or value.slot()):
                raise TraceError(
                    "backward in a loop cannot go on into the history of a tensor that was computed outside or in "
                    "an earlier iteration, nor into xs or a carry. Compute that tensor inside, or detach() it."
                )
            if self._outer is not None:
                self._outer.differentiated.update(
                    each for each in differentiable_order([value]) if each.op is Op.PARAMETER and not each.is_tracked
                )

    def _carry_writes(self, may_not_run: bool) -> dict[Cell | GradientSlot, Value]:
        """Makes a carry of each tensor and gradient that the body sets. Gives their values after an iteration."""
        trace = self._trace
        written: dict[Cell | GradientSlot, Value] = {}
        for cell, shadow in trace.shadows.items():
            if trace.is_written(shadow):
                self._carries[trace.parameters[shadow]] = cell.value
                written[cell] = shadow.value
        for slot, last in trace.gradients.items():
            found = trace.found_gradients.get(slot)
            if slot in trace.found_gradients and found is None and last is not None:
                raise TraceError(
                    "the body reads a .grad that is None only in its first iteration. Call zero_grad first."
                )
            if (like := last or found) is not None:
                zeros = Value.constant(0, *like.value.type)
                outer = slot.get(adding=zeros) if found or may_not_run else None
                first = trace.parameters[found] if found else Value.parameter(*zeros.type)
                self._carries[first] = outer.value if outer else zeros
                written[slot] = last.value if last else zeros
        return written

    def _make_writes(self, ends: Iterable[tuple[Cell | GradientSlot, Value]], cleared: Iterable[GradientSlot]) -> None:
        """Leaves the tensors and gradients outside the loop as its last iteration does."""
        for holder, end in ends:
            if isinstance(holder, Cell):
                holder.write(None, end)
            else:
                holder.set(Cell(end, self._outer))
        for slot in cleared:
            slot.set(None)

    def finish(
        self, carries: Sequence[Value], outputs: Sequence[Value], report: Callable[[int], object] | None = None,
        has_condition: bool = False, is_checkpointed: bool = False,
    ) -> list[Value]:  # fmt: skip
        """The last value of each of `carries`, and the stack of each of `outputs`. The body's writes are made."""
        trace, starts = self._trace, self._carries
        captured = {trace.parameters[shadow]: cell.value for cell, shadow in trace.shadows.items()}
        for requirement in trace.requirements.values():
            self._require_throughout(requirement)
        written = self._carry_writes(may_not_run=has_condition or low(self.trips) == 0)
        nexts = [
            with_same_type("a tensor that the loop's body assigns", start, last)
            for start, last in zip(starts.values(), [*carries, *written.values()])
        ]
        carried_over = dict(zip(starts, nexts)) if self.trips != 1 else {}
        self._check_backward([*captured.items(), *starts.items(), *carried_over.items()])
        check_boundaries(trace, captured | starts, carried_over)
        cleared = [slot for slot, last in trace.gradients.items() if last is None]
        is_training = bool(trace.gradients) or any(cell.wanted for cell in written if isinstance(cell, Cell))
        trace.clear()
        if self.trips == 0:
            stacks = (Value.constant(0, (0, *each.shape), each.dtype, each.device) for each in outputs)
            return [*(start.alias() for start in list(starts.values())[: len(carries)]), *stacks]

        results = [*nexts, *outputs]
        if results:
            snapshot = Snapshot()
            body = snapshot.freeze(results)
            carried, outer = snapshot.pairs(starts), snapshot.pairs(captured)
            closed = closed_loop(self.trips, self._index, carried, outer, body, has_condition, is_checkpointed)
            results = snapshot.thaw(closed)
        _narrow_tracking(results, is_training)
        runs_now = bool(results and self._outer is None and (written or report))
        if runs_now:
            # With these known, the plan's last loop is this one, which is the one that a watcher follows.
            compute(results[0].sources[0].sources)
        with Watcher(report).watching() if runs_now else nullcontext():
            if runs_now:
                compute(results)
            results = [result.detached() if is_training else result for result in results]
            self._make_writes(zip(written, results[len(carries) :]), cleared)
        return results[: len(carries)] + results[len(nexts) :]
