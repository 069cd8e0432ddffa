"""The nodes of a graph, which never change, and the ways to build one operation on others."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from treadle.ir.dtype import Constant, DType, Number, complex_type, dtypes, index_dtype, require_real
from treadle.ir.index import Index, Shape, combination, product
from treadle.ir.ops import COMPARISONS, CONVERTING_COMPLEX, Kind, Op, Padding, Reduction, Span, takes_complex
from treadle.support.errors import VerificationError
from treadle.support.origins import Origin
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder

_WITH_OWN_DTYPE = (
    frozenset([Op.CAST, Op.BITCAST, Op.CHECK, Op.SORT, Op.SEARCH, Op.WHERE]) | COMPARISONS | CONVERTING_COMPLEX
)
"""Ops whose result need not have the dtype of their first source."""
_CONTROLLING_SOURCES = {(Op.WHERE, 0), (Op.GATHER, 1), (Op.SCATTER, 1), (Op.BLOCK_PREFIX, 1), (Op.SHARD_LIKE, 1)}
"""Pairs (op, number of a source) for the sources, such as conditions and positions, that have a dtype of their own."""
_sources_of = operator.attrgetter("sources")


class Operation:
    """An op on some sources: a frozen `Node` or a lazy `Value`. Its methods build operations of the same class."""

    __slots__ = ()
    op: Op
    sources: tuple[Self, ...]
    arg: Any
    shape: Shape
    dtype: DType
    device: str
    origin: Origin | None

    def __init__(self, op: Op, sources: tuple[Self, ...], arg: Any, shape: Shape, dtype: DType, device: str) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.op.name} {type_text(self.dtype, self.shape)}>"

    @classmethod
    def constant(cls, value: Number, shape: Shape, dtype: DType, device: str) -> Self:
        return cls(Op.CONSTANT, (), Constant.of(value, dtype), shape, dtype, device)

    @classmethod
    def parameter(cls, shape: Shape, dtype: DType, device: str, number: int | None = None) -> Self:
        return cls(Op.PARAMETER, (), number, shape, dtype, device)

    @classmethod
    def iota(cls, size: Index, dtype: DType, device: str) -> Self:
        return cls(Op.IOTA, (), None, (size,), dtype, device)

    @classmethod
    def from_index(cls, index: Index, shape: Shape, dtype: DType, device: str) -> Self:
        """As `constant`, for an integer that may be known only at run time."""
        return cls(Op.SIZE, (), index, shape, dtype, device)

    @classmethod
    def call_results(cls, op: Op, sources: Sequence[Self], callee: Callee) -> list[Self]:
        """Makes a call, and gives an OUTPUT for each of its results."""
        _, _, device = callee.types[0]
        call = cls(op, tuple(sources), callee, (), dtypes.float32, device)  # A call has no value, so any type will do.
        return [cls(Op.OUTPUT, (call,), number, *each) for number, each in enumerate(callee.types)]

    @property
    def type(self) -> tuple[Shape, DType, str]:
        return self.shape, self.dtype, self.device

    @property
    def differentiable_sources(self) -> tuple[Self, ...]:
        return self.sources if self.dtype.is_inexact and self.op is not Op.DETACH else ()

    def apply(self, op: Op, *others: Self, arg: Any = None) -> Self:
        """The operation `op(self, *others)`."""
        sources = (self, *others)
        if self.dtype.is_complex and not takes_complex(op, arg):
            require_real(self.dtype, "an ordering" if op in COMPARISONS else op.name.lower())
        if op.kind is Kind.ELEMENTWISE and op not in _WITH_OWN_DTYPE:
            return self.__class__(op, sources, arg, self.shape, self.dtype, self.device)
        if op is Op.RESHAPE or op is Op.EXPAND:
            return self.__class__(op, sources, arg, tuple(arg), self.dtype, self.device)
        device = arg if op is Op.COPY else self.device
        return self.__class__(op, sources, arg, _shape_of(op, sources, arg), _dtype_of(op, sources, arg), device)

    def filled(self, value: Number, dtype: DType | None = None) -> Self:
        """A constant of the same shape, on the same device."""
        return self.constant(value, self.shape, dtype or self.dtype, self.device)

    def cast(self, dtype: DType) -> Self:
        """The same values in `dtype`. A cast from complex to real raises, since it would drop a part unnoticed."""
        if dtype is self.dtype:
            return self
        if dtype.is_complex:
            real, imag = self.parts() if self.dtype.is_complex else (self, self.filled(0, dtype.real))
            return real.cast(dtype.real).with_imag(imag.cast(dtype.real))
        if self.dtype.is_complex and dtype is dtypes.bool:
            return self.combined(Op.NE, 0)
        return self.apply(Op.CAST, arg=dtype)

    def parts(self) -> tuple[Self, Self]:
        """The real and the imaginary part of a complex value."""
        return self.apply(Op.REAL, arg=self.dtype.real), self.apply(Op.IMAG, arg=self.dtype.real)

    def with_imag(self, imag: Self) -> Self:
        """The complex value whose real part this is."""
        return self.apply(Op.COMPLEX, imag, arg=complex_type(self.dtype))

    def conjugate(self) -> Self:
        if not self.dtype.is_complex:
            return self
        real, imag = self.parts()
        return real.with_imag(-imag)

    def combined(self, op: Op, other: Self | Number) -> Self:
        """As `apply`, for a binary op whose second operand may be a number."""
        return self.apply(op, other if isinstance(other, Operation) else self.filled(other))

    def __add__(self, other: Self | Number) -> Self:
        return self.combined(Op.ADD, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.combined(Op.SUB, other)

    def __rsub__(self, other: Number) -> Self:
        return self.filled(other) - self

    def __mul__(self, other: Self | Number) -> Self:
        return self.combined(Op.MUL, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.combined(Op.DIV, other)

    def __neg__(self) -> Self:
        return self.apply(Op.NEG)

    def __lt__(self, other: Self | Number) -> Self:
        return self.combined(Op.LT, other)

    def __gt__(self, other: Self | Number) -> Self:
        return (other if isinstance(other, Operation) else self.filled(other)) < self

    def __and__(self, other: Self) -> Self:
        return self.apply(Op.AND, other)

    def __or__(self, other: Self) -> Self:
        return self.apply(Op.OR, other)

    def equals(self, other: Self | Number) -> Self:
        return self.combined(Op.EQ, other)

    def where(self, chosen: Self | Number, otherwise: Self | Number) -> Self:
        """`chosen` where this holds. One of the two may be a number."""
        like = next(each for each in (chosen, otherwise) if isinstance(each, Operation))
        return self.apply(
            Op.WHERE, *(each if isinstance(each, Operation) else like.filled(each) for each in (chosen, otherwise))
        )

    def flip(self, axis: int) -> Self:
        return self.slice(axis, Span(self.shape[axis] - 1, self.shape[axis], -1))

    def positions(self, axis: int) -> Self:
        """Each element's position along `axis`."""
        size = self.shape[axis]
        along = self.iota(size, index_dtype(size), self.device)
        return along.reshape(with_size((1,) * len(self.shape), axis, size)).expand(self.shape)

    def reshape(self, shape: Iterable[Index]) -> Self:
        shape = tuple(shape)
        return self if shape == self.shape else self.apply(Op.RESHAPE, arg=shape)

    def permute(self, order: Iterable[int]) -> Self:
        order = tuple(order)
        return self if order == tuple(sorted(order)) else self.apply(Op.PERMUTE, arg=order)

    def expand(self, shape: Iterable[Index]) -> Self:
        """Broadcasts to `shape`, which may have more axes."""
        if (shape := tuple(shape)) == self.shape:
            return self
        padded = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return padded if padded.shape == shape else padded.apply(Op.EXPAND, arg=shape)

    def slice(self, axis: int, span: Span) -> Self:
        return self.apply(Op.SLICE, arg=spans_along(self.shape, axis, span))

    def pad(self, axis: int, before: Index, after: Index, fill: Number = 0) -> Self:
        widths = tuple((before, after) if each == axis else (0, 0) for each in range(len(self.shape)))
        return self if before == after == 0 else self.apply(Op.PAD, arg=Padding(widths, Constant.of(fill, self.dtype)))

    def reduce(self, combine: Op, axes: Iterable[int]) -> Self:
        axes = tuple(sorted(axes))
        return self.apply(Op.REDUCE, arg=Reduction(combine, axes)) if axes else self


AnyOperation = TypeVar("AnyOperation", bound=Operation)


_UNGIVEN: Any = object()


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class Node(Operation):
    """One frozen operation of a graph. Nodes have identity: equal ones merge only when a graph is simplified."""

    op: Op
    sources: tuple[Node, ...]
    arg: Any
    shape: Shape
    dtype: DType
    device: str
    origin: Origin | None

    def __init__(
        self, op: Op, sources: tuple[Node, ...], arg: Any, shape: Shape, dtype: DType, device: str,
        origin: Origin | None = _UNGIVEN,
    ) -> None:  # fmt: skip
        # The initialiser that `dataclass` writes looks each slot up by name, and takes twice as long.
        _set_op(self, op)
        _set_sources(self, sources)
        _set_arg(self, arg)
        _set_shape(self, shape)
        _set_dtype(self, dtype)
        _set_device(self, device)
        _set_origin(self, recorder.origin() if origin is _UNGIVEN else origin)

    def applied_to(self, source: Node) -> Node:
        """The same op, which keeps its source's shape, on another source. Unlike `apply`, it keeps the origin."""
        return Node(self.op, (source,), self.arg, source.shape, self.dtype, source.device, self.origin)

    def with_sources(self, sources: tuple[Node, ...]) -> Node:
        if sources == self.sources:
            return self
        return Node(self.op, sources, self.arg, self.shape, self.dtype, self.device, self.origin)


_set_op, _set_sources, _set_arg, _set_shape, _set_dtype, _set_device, _set_origin = (
    vars(Node)[field.name].__set__ for field in fields(Node)
)
constant, parameter, iota, call_results = Node.constant, Node.parameter, Node.iota, Node.call_results
Type: TypeAlias = tuple[Shape, DType, str]


class Callee(Protocol):
    """The `arg` of a call."""

    @property
    def types(self) -> Sequence[Type]: ...


def with_size(shape: Shape, axis: int, size: Index) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def spans_along(shape: Shape, axis: int, span: Span) -> tuple[Span, ...]:
    """Spans that take `span` of one axis and the whole of the others."""
    return tuple(span if each == axis else Span(0, size) for each, size in enumerate(shape))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _shape_of(op: Op, sources: tuple[Operation, ...], arg: Any) -> Shape:
    shape = sources[0].shape
    if op.kind is Kind.ELEMENTWISE:
        return shape
    if op.kind is Kind.REDUCTION:
        return tuple([1 if axis in arg.axes else size for axis, size in enumerate(shape)])
    if op.kind is not Kind.VIEW:
        return sources[1].shape if op is Op.SEARCH else shape
    match op:
        case Op.PERMUTE:
            return tuple(map(shape.__getitem__, arg))
        case Op.SLICE:
            return tuple([span.size for span in arg])
        case Op.PAD:
            return tuple(before + size + after for size, (before, after) in zip(shape, arg.widths))
        case Op.WINDOW:
            for window in arg:
                shape = (*with_size(shape, window.axis, window.positions(shape[window.axis])), window.size)
            return shape
        case Op.CONCATENATE:
            return with_size(shape, arg, combination((source.shape[arg], 1) for source in sources))
        case Op.GATHER:
            return with_size(shape, arg, sources[1].shape[arg])
        case Op.REINTERPRET:
            return shape[:-1] if arg.is_complex else (*shape, 2)
    return tuple(arg)


def _dtype_of(op: Op, sources: tuple[Operation, ...], arg: Any) -> DType:
    if op not in _WITH_OWN_DTYPE:
        return sources[0].dtype
    if op in COMPARISONS:
        return dtypes.bool
    if op is Op.WHERE:
        return sources[1].dtype
    if op is Op.SORT or op is Op.SEARCH:
        return arg.dtype  # type: ignore[no-any-return]
    return dtypes.int64 if op is Op.CHECK else arg


class Outputs(list[Node]):
    """A graph's outputs with their topological order, which is found once for the many passes that change nothing."""

    def __init__(self, outputs: Iterable[Node]) -> None:
        super().__init__(outputs)
        self.order = postorder(self, _sources_of)


def topological_order(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that they need, sources first."""
    return outputs.order.copy() if isinstance(outputs, Outputs) else postorder(outputs, _sources_of)


def mapped(outputs: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """The graph with each node, from the leaves up, replaced by the result of `change`."""
    done: dict[Node, Node] = {}
    for node in recorder.attributed(topological_order(outputs)):
        done[node] = change(node.with_sources(tuple(map(done.__getitem__, node.sources))))
    return [done[node] for node in outputs]


def substituted(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The graph with each key of `replacements` swapped for its value. What lies below a key is not visited."""
    done = dict(replacements)
    for node in postorder(outputs, lambda each: () if each in replacements else each.sources):
        if node not in done:
            done[node] = node.with_sources(tuple(done[source] for source in node.sources))
    return [done[node] for node in outputs]


def type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def graph_text(outputs: Sequence[Node]) -> str:
    names: dict[Node, str] = {}
    lines = []
    for node in topological_order(outputs):
        names[node] = f"%{len(names)}"
        operands = [names[source] for source in node.sources]
        if node.arg is not None and node.arg != node.shape:
            operands.append(str(node.arg))
        operation = f"{node.op.name.lower()}({', '.join(operands)})"
        lines.append(f"{names[node]}: {type_text(node.dtype, node.shape)} = {operation}")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in outputs)}"])


def _flaw(node: Node) -> str | None:
    """What is wrong with a node that has sources, if anything."""
    op, sources = node.op, node.sources
    if op.arity not in (None, len(sources)):
        return "has the wrong number of sources"
    if node.shape != _shape_of(op, sources, node.arg):
        return "has the wrong shape"
    if node.dtype is not _dtype_of(op, sources, node.arg):
        return "has the wrong dtype"
    if op in (Op.AFTER, Op.PRINT):
        return None
    if op is not Op.COPY and any(source.device != node.device for source in sources):
        return "mixes devices"
    if len({source.dtype for number, source in enumerate(sources) if (op, number) not in _CONTROLLING_SOURCES}) != 1:
        return "mixes dtypes"
    if op.kind is Kind.ELEMENTWISE and any(source.shape != node.shape for source in sources):
        return "mixes shapes"
    if op is Op.RESHAPE and product(node.shape) != product(sources[0].shape):
        return "changes the number of elements"
    if op is Op.UPDATE and sources[1].shape != tuple(span.size for span in node.arg):
        return "does not fill its slice"
    if op is Op.EXPAND and not _broadcasts(sources[0].shape, node.shape):
        return "does not broadcast"
    if op in (Op.GATHER, Op.SCATTER):
        wide = node if op is Op.GATHER else sources[2]
        return None if _broadcasts(sources[1].shape, wide.shape) else "does not broadcast"
    return None


def _broadcasts(narrow: Shape, wide: Shape) -> bool:
    return len(narrow) == len(wide) and all(small in (1, large) for small, large in zip(narrow, wide))


def verify_graph(outputs: Sequence[Node]) -> None:
    for node in topological_order(outputs):
        if node.op.kind not in (Kind.LEAF, Kind.CALL, Kind.OUTPUT) and (flaw := _flaw(node)):
            raise VerificationError(f"{node} of {node.sources} {flaw}")
