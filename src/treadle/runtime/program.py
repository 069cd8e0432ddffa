"""A plan as plain data, with kernels by name and no addresses. The same value is run, and saved to disk as JSON.

A program's blocks of memory are numbered: the graph's inputs, then those that each run allocates. So are its integers:
the graph's variables, then each loop's counter and each number that a kernel is given.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle.ir.dtype import DType, to_dtype
from treadle.ir.index import Affine, Index, Product, Quotient, Remainder, Symbol
from treadle.ir.ops import Failure, Op
from treadle.ir.sharding import Collective

Location: TypeAlias = tuple[int, int]
"""The number of a block, and a byte offset in it."""


class Launch(NamedTuple):
    kernel: str
    """The name of its code."""
    device: str
    buffers: tuple[Location, ...]
    integers: tuple[int, ...]
    fault: int | None
    """For a kernel that checks indices, which of its buffers is the fault record."""
    check: Index | Failure
    """For such a kernel, the size that it checks against, or the error that it raises."""
    overwrites: bool = False
    """Whether it writes to an input."""


class Transfer(NamedTuple):
    device: str
    to: Location
    source_device: str
    source: Location
    nbytes: Index


class RankExchange(NamedTuple):
    """A collective across MPI ranks."""

    collective: Collective
    device: str
    to: Location
    source: Location


class Repeat(NamedTuple):
    counter: int
    trips: Index
    device: str
    condition: Location | None
    steps: tuple[Step, ...]


Step: TypeAlias = Launch | Transfer | RankExchange | Repeat


class Program(NamedTuple):
    steps: tuple[Step, ...]
    input_devices: tuple[str, ...]
    blocks: tuple[tuple[str, tuple[Index, ...]], ...]
    """The device of each block that a run allocates, and the sizes that it must have room for."""
    integers: tuple[Symbol, ...]
    outputs: tuple[int, ...]
    overwritten: tuple[int, ...]
    unchanged: tuple[tuple[int, int], ...]
    transfers: Index
    """How many copies between devices a run makes, if no loop ends early."""


def launches(steps: Sequence[Step]) -> list[Launch]:
    found = []
    for step in steps:
        if isinstance(step, Repeat):
            found += launches(step.steps)
        elif isinstance(step, Launch):
            found.append(step)
    return found


def loops(steps: Sequence[Step]) -> list[Repeat]:
    """The loops among `steps` at any depth, each before those inside it."""
    found = []
    for step in steps:
        if isinstance(step, Repeat):
            found += [step, *loops(step.steps)]
    return found


_CLASSES = (
    Program, Launch, Transfer, RankExchange, Repeat, Collective, Failure, Affine, Symbol, Quotient, Remainder, Product,
)  # fmt: skip
_RECORDS: dict[str, Any] = {each.__name__: each for each in _CLASSES} | {"Op": Op.__getitem__, "DType": to_dtype}
"""What makes each kind of record from its fields. In JSON a record is `{name: fields}`."""


def _fields(record: Any) -> Iterable[Any]:
    match record:
        case tuple():
            return record
        case Affine():
            return record.terms, record.constant
        case Symbol():
            return record.name, record.low, record.high, record.serial
        case Op() | DType():
            return (record.name,)
        case Product():
            return record.factors
        case Quotient() | Remainder():
            return record.operands
    raise AssertionError(f"a program cannot hold {record!r}")


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (int, str)):
        return value
    if type(value) is tuple:
        return [each if type(each) is int else _plain(each) for each in value]
    # A loop's index is saved as a plain symbol, since a program needs only its range.
    return {"Symbol" if isinstance(value, Symbol) else type(value).__name__: [*map(_plain, _fields(value))]}


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return _RECORDS[name](*map(_restored, fields))
    return tuple(map(_restored, value)) if isinstance(value, list) else value


def to_json(program: Program) -> str:
    return json.dumps(_plain(program), separators=(",", ":"))


def from_json(text: str | bytes) -> Program:
    program: Program = _restored(json.loads(text))
    return program
