"""Writing one LLVM function as text. Each value is computed once, outside every loop that it does not vary with."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

LIKELY = 16
"""The odds that a branch goes its usual way."""
HIGHEST_ODDS = 1024


class IrValue(NamedTuple):
    """An operand. With no `lanes` it is a scalar, which stands for the same value in every lane."""

    name: str
    element: str
    lanes: int = 0
    level: int = 0
    """The depth of the scope that defines it."""

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}> {self.name}" if self.lanes else f"{self.element} {self.name}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@functools.lru_cache(4096, typed=True)
def integer(number: int, element: str = "i64") -> IrValue:
    return IrValue(str(number), element)


FALSE, TRUE = integer(0, "i1"), integer(1, "i1")


def integers(numbers: Sequence[int], element: str) -> IrValue:
    return IrValue(f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))


def _odds(weight: int) -> str:
    """Without the odds of a branch, the register allocator may spill in a hot loop to spare an edge tile."""
    return f', !prof !{{!"branch_weights", i32 {min(max(weight, 1), HIGHEST_ODDS)}, i32 1}}'


@dataclass
class Scope:
    """The function's body, a loop's, or one side of a branch."""

    is_loop: bool
    may_be_skipped: bool
    written: Collection[Hashable]
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    """Those of the values that it defines, which are forgotten when it ends."""


class IrBuilder:
    def __init__(self) -> None:
        self.scopes = [Scope(False, False, ())]
        self.declarations: dict[str, None] = {}
        self._known: dict[Hashable, IrValue] = {}
        self._numbers = itertools.count()

    @property
    def level(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, stem: str = "t") -> str:
        return f"{stem}.{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def emit(
        self, text: str, element: str, lanes: int, operands: Iterable[IrValue], floor: int = 0, version: Hashable = None
    ) -> IrValue:
        """The result of an instruction without side effects, placed no further out than the scope `floor`."""
        key = text, version
        if (known := self._known.get(key)) is not None:
            return known
        level, scopes = floor, self.scopes
        for operand in operands:
            if operand.level > level:
                level = operand.level
        while level + 1 < len(scopes) and not scopes[level + 1].is_loop:
            level += 1  # Leaving a branch gains nothing unless it also leaves a loop.
        value = IrValue(f"%t.{next(self._numbers)}", element, lanes, level)
        scopes[level].lines.append(f"{value.name} = {text}")
        self.remember(key, value)
        return value

    def remember(self, key: Hashable, value: IrValue) -> None:
        """Until the scope that defines `value` ends."""
        self._known[key] = value
        self.scopes[value.level].keys.append(key)

    def recalled(self, key: Hashable) -> IrValue | None:
        return self._known.get(key)

    def splat(self, value: IrValue, lanes: int) -> IrValue:
        if value.lanes or not lanes:
            return value
        if value.name[0] not in "%@":
            return IrValue(f"splat ({value})", value.element, lanes)
        first = self.with_lane(IrValue("poison", value.element, 1), 0, value)
        return self.shuffle(first, None, [0] * lanes)

    def alike(self, *values: IrValue) -> list[IrValue]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def binary(self, instruction: str, left: IrValue, right: IrValue) -> IrValue:
        if left.lanes != right.lanes:
            left, right = self.alike(left, right)
        element = "i1" if instruction.startswith(("icmp", "fcmp")) else left.element
        return self.emit(f"{instruction} {left}, {right.name}", element, left.lanes, (left, right))

    def select(self, condition: IrValue, chosen: IrValue, otherwise: IrValue) -> IrValue:
        operands = self.alike(condition, chosen, otherwise)
        text = "select {}, {}, {}".format(*operands)
        return self.emit(text, chosen.element, operands[0].lanes, operands)

    def convert(self, instruction: str, value: IrValue, element: str) -> IrValue:
        if element == value.element:
            return value
        return self.emit(f"{instruction} {value} to {vector_type(element, value.lanes)}", element, value.lanes, [value])

    def call(self, function: str, *operands: IrValue) -> IrValue:
        """A function whose result has the type of its first operand."""
        arguments = self.alike(*operands)
        first = arguments[0]
        text = f"call {first.type} @{function}({', '.join(map(str, arguments))})"
        return self.emit(text, first.element, first.lanes, arguments)

    def shuffle(self, first: IrValue, second: IrValue | None, picks: Sequence[int]) -> IrValue:
        """Lanes picked from `first` followed by `second`."""
        second = second or IrValue("poison", first.element, first.lanes)
        text = f"shufflevector {first}, {second}, {integers(picks, 'i32')}"
        return self.emit(text, first.element, len(picks), (first, second))

    def lane(self, value: IrValue, number: int) -> IrValue:
        return self.emit(f"extractelement {value}, i32 {number}", value.element, 0, [value]) if value.lanes else value

    def with_lane(self, vector: IrValue, number: int, scalar: IrValue) -> IrValue:
        text = f"insertelement {vector}, {scalar}, i32 {number}"
        return self.emit(text, vector.element, vector.lanes, (vector, scalar))

    def joined_in_pairs(self, vectors: Sequence[IrValue]) -> list[IrValue]:
        """Half as many vectors, each twice as long."""
        pairs = zip(vectors[::2], vectors[1::2])
        return [self.shuffle(first, second, range(2 * first.lanes)) for first, second in pairs]

    def or_else(self, is_valid: IrValue, usual: IrValue, text: str, operands: Iterable[IrValue]) -> IrValue:
        """`usual` if `is_valid` holds in every lane. Otherwise the instruction `text` runs, and gives the value."""
        if is_valid.lanes:
            is_valid = self.emit(f"call i1 @llvm.vector.reduce.and({is_valid})", "i1", 0, [is_valid])
        label, level = self.fresh("rare"), max(each.level for each in (is_valid, usual, *operands))
        self.scopes[level].lines += [
            f"br label %{label}.before", f"{label}.before:",
            f"br {is_valid}, label %{label}.after, label %{label}.body{_odds(LIKELY)}",
            f"{label}.body:", f"%{label}.found = {text}", f"br label %{label}.after", f"{label}.after:",
            f"%{label} = phi {usual.type} [{usual.name}, %{label}.before], [%{label}.found, %{label}.body]",
        ]  # fmt: skip
        return usual._replace(name=f"%{label}", level=level)

    @contextmanager
    def _scope(self, scope: Scope) -> Iterator[None]:
        """The scope's lines join the parent's at the end, so that what is hoisted meanwhile comes before them."""
        self.scopes.append(scope)
        yield
        self.scopes.pop()
        for key in scope.keys:
            del self._known[key]

    @contextmanager
    def loop(
        self, name: str, start: IrValue, stop: IrValue, trips: int, may_be_empty: bool, written: Collection[Hashable]
    ) -> Iterator[IrValue]:
        label, scope = self.fresh(name), Scope(True, may_be_empty, written)
        enters = self.binary("icmp slt", start, stop)
        with self._scope(scope):
            yield IrValue(f"%{label}", "i64", 0, self.level)
        self.scopes[-1].lines += [
            f"br label %{label}.before", f"{label}.before:",
            f"br {enters}, label %{label}.body, label %{label}.after", f"{label}.body:",
            f"%{label} = phi i64 [{start.name}, %{label}.before], [%{label}.next, %{label}.latch]",
            *scope.lines,
            f"br label %{label}.latch", f"{label}.latch:",
            f"%{label}.next = add nsw i64 %{label}, 1",
            f"%{label}.more = icmp slt i64 %{label}.next, {stop.name}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.after{_odds(trips)}", f"{label}.after:",
        ]  # fmt: skip

    @contextmanager
    def arm(self, written: Collection[Hashable]) -> Iterator[list[str]]:
        """Collects the lines of one side of a `branch`."""
        with self._scope(scope := Scope(False, True, written)):
            yield scope.lines

    def branch(self, condition: IrValue, then: list[str], otherwise: list[str]) -> None:
        label = self.fresh("if")
        self.scopes[-1].lines += [
            f"br {condition}, label %{label}.then, label %{label}.else{_odds(LIKELY)}",
            f"{label}.then:", *then, f"br label %{label}.after",
            f"{label}.else:", *otherwise, f"br label %{label}.after",
            f"{label}.after:",
        ]  # fmt: skip
