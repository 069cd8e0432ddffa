"""The graph: a DAG of tensor values. It is pure; a write to a tensor makes a new node."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from treadle.ir.dtype import Constant, DType, Number, dtypes, index_dtype
from treadle.ir.index import Index, Shape, combination, high, product
from treadle.ir.ops import COMPARISONS, Kind, Op, Padding, Reduction, Span
from treadle.support.errors import verify
from treadle.support.memory import Buffer
from treadle.support.recorder import recorder
from treadle.support.traversal import postorder

if TYPE_CHECKING:
    from treadle.lazy.history import Trail, Trails


class Node:
    """One value. Nodes have identity: equal ones merge only when a graph is simplified for scheduling.

    The value never changes. Computing it fills `result`, and then `sources` may be dropped.
    """

    __slots__ = (
        "__weakref__", "arg", "device", "dtype", "made_from", "op", "origin", "replaces", "result", "shape", "sources",
        "tracking", "trail", "undo",
    )  # fmt: skip

    def __init__(
        self, op: Op, sources: tuple[Node, ...], arg: Any, shape: Shape, dtype: DType, device: str,
        result: Buffer | None = None,
    ) -> None:  # fmt: skip
        self.op, self.sources, self.arg = op, sources, arg
        self.shape, self.dtype, self.device = shape, dtype, device
        self.result = result
        self.origin = recorder.origin() if recorder.askers else None
        self.replaces: Callable[[], Buffer | None] | None = None
        """Set while this is the pending new value of stored state. It gives the old buffer, whose memory may serve."""
        self.undo: Any = None
        """Set while this is the pending value of a write: what `runtime.undo` needs to take that back."""
        self.tracking: bool | Callable[[], object] = False
        """True if a gradient may flow on to a tensor that wants one. That tensor's node gives its slot instead."""
        self.made_from: Trails = ()
        self.trail: Trail | None = None
        for source in sources:
            if source.tracking:
                self.tracking = bool(self.differentiable_sources)
                break

    def __repr__(self) -> str:
        return f"<{self.op.name} {type_text(self.dtype, self.shape)}>"

    @property
    def type(self) -> tuple[Shape, DType, str]:
        return self.shape, self.dtype, self.device

    @property
    def differentiable_sources(self) -> tuple[Node, ...]:
        return self.sources if self.dtype.is_float and self.op is not Op.DETACH else ()

    @property
    def leads_to_leaf(self) -> bool:
        """Whether `backward` needs this node's sources, which must then outlive its computation."""
        return any(source.tracking for source in self.differentiable_sources)

    def apply(self, op: Op, *others: Node, arg: Any = None) -> Node:
        """The node `op(self, *others)`."""
        if op.kind is Kind.IDENTITY and self.result is not None:
            is_cut = op is Op.DETACH or not self.dtype.is_float
            return stored(self.result, *self.type) if is_cut else Node(op, (self,), arg, *self.type, self.result)
        sources = (self, *others)
        device = arg if op is Op.COPY else self.device
        return Node(op, sources, arg, _shape_of(op, sources, arg), _dtype_of(op, sources, arg), device)

    def with_sources(self, sources: tuple[Node, ...]) -> Node:
        if sources == self.sources:
            return self
        node = Node(self.op, sources, self.arg, self.shape, self.dtype, self.device)
        node.origin = self.origin
        return node

    def filled(self, value: Number, dtype: DType | None = None) -> Node:
        """A constant of this node's shape."""
        return constant(value, self.shape, dtype or self.dtype, self.device)

    def cast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else self.apply(Op.CAST, arg=dtype)

    def combined(self, op: Op, other: Node | Number) -> Node:
        return self.apply(op, other if isinstance(other, Node) else self.filled(other))

    def __add__(self, other: Node | Number) -> Node:
        return self.combined(Op.ADD, other)

    def __sub__(self, other: Node | Number) -> Node:
        return self.combined(Op.SUB, other)

    def __rsub__(self, other: Number) -> Node:
        return self.filled(other) - self

    def __mul__(self, other: Node | Number) -> Node:
        return self.combined(Op.MUL, other)

    def __truediv__(self, other: Node | Number) -> Node:
        return self.combined(Op.DIV, other)

    def __neg__(self) -> Node:
        return self.apply(Op.NEG)

    def __lt__(self, other: Node | Number) -> Node:
        return self.combined(Op.LT, other)

    def __gt__(self, other: Node | Number) -> Node:
        return (other if isinstance(other, Node) else self.filled(other)) < self

    def __and__(self, other: Node) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Node) -> Node:
        return self.apply(Op.OR, other)

    def equals(self, other: Node | Number) -> Node:
        return self.combined(Op.EQ, other)

    def where(self, chosen: Node | Number, otherwise: Node | Number) -> Node:
        """`chosen` where this holds. One of the two may be a number."""
        like = next(each for each in (chosen, otherwise) if isinstance(each, Node))
        return self.apply(
            Op.WHERE, *(each if isinstance(each, Node) else like.filled(each) for each in (chosen, otherwise))
        )

    def flip(self, axis: int) -> Node:
        return self.slice(axis, Span(self.shape[axis] - 1, self.shape[axis], -1))

    def positions(self, axis: int) -> Node:
        """Each element's position along `axis`."""
        size = self.shape[axis]
        along = iota(size, index_dtype(high(size)), self.device)
        return along.reshape(with_size((1,) * len(self.shape), axis, size)).expand(self.shape)

    def reshape(self, shape: Iterable[Index]) -> Node:
        return self if (shape := tuple(shape)) == self.shape else self.apply(Op.RESHAPE, arg=shape)

    def permute(self, order: Iterable[int]) -> Node:
        return self if (order := tuple(order)) == tuple(sorted(order)) else self.apply(Op.PERMUTE, arg=order)

    def expand(self, shape: Iterable[Index]) -> Node:
        """Broadcasts to `shape`, which may have more axes."""
        if (shape := tuple(shape)) == self.shape:
            return self
        padded = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return padded if padded.shape == shape else padded.apply(Op.EXPAND, arg=shape)

    def slice(self, axis: int, span: Span) -> Node:
        return self.apply(Op.SLICE, arg=spans_along(self.shape, axis, span))

    def pad(self, axis: int, before: Index, after: Index, fill: Number = 0) -> Node:
        widths = tuple((before, after) if each == axis else (0, 0) for each in range(len(self.shape)))
        return self if before == after == 0 else self.apply(Op.PAD, arg=Padding(widths, Constant.of(fill, self.dtype)))

    def reduce(self, combine: Op, axes: Iterable[int]) -> Node:
        return self.apply(Op.REDUCE, arg=Reduction(combine, axes)) if (axes := tuple(sorted(axes))) else self


Type: TypeAlias = tuple[Shape, DType, str]


class Callee(Protocol):
    """The `arg` of a call."""

    @property
    def types(self) -> Sequence[Type]: ...


class _Call(Node):
    __slots__ = ("outputs",)
    outputs: list[weakref.ref[Node]]


def call_results(op: Op, sources: Sequence[Node], callee: Callee) -> list[Node]:
    call = _Call(op, tuple(sources), callee, (), dtypes.float32, callee.types[0][2])
    outputs = [Node(Op.OUTPUT, (call,), number, *each) for number, each in enumerate(callee.types)]
    call.outputs = [*map(weakref.ref, outputs)]
    return outputs


def live_results(call: Node) -> dict[int, Node]:
    """Those results of a call that something still holds."""
    references = call.outputs if isinstance(call, _Call) else []
    return {number: node for number, reference in enumerate(references) if (node := reference())}


def result_of(call: Node, number: int) -> Node:
    return live_results(call).get(number) or Node(Op.OUTPUT, (call,), number, *call.arg.types[number])


def constant(value: Number, shape: Shape, dtype: DType, device: str) -> Node:
    return Node(Op.CONSTANT, (), Constant.of(value, dtype), shape, dtype, device)


def parameter(shape: Shape, dtype: DType, device: str, number: int | None = None) -> Node:
    return Node(Op.PARAMETER, (), number, shape, dtype, device)


def iota(size: Index, dtype: DType, device: str) -> Node:
    return Node(Op.IOTA, (), None, (size,), dtype, device)


def stored(buffer: Buffer, shape: Shape, dtype: DType, device: str) -> Node:
    return Node(Op.BUFFER, (), None, shape, dtype, device, buffer)


def with_size(shape: Shape, axis: int, size: Index) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def spans_along(shape: Shape, axis: int, span: Span) -> tuple[Span, ...]:
    """Spans that take `span` of one axis and the whole of the others."""
    return tuple(span if each == axis else Span(0, size) for each, size in enumerate(shape))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _shape_of(op: Op, sources: tuple[Node, ...], arg: Any) -> Shape:
    shape = sources[0].shape
    if op.kind is Kind.REDUCTION:
        return tuple(1 if axis in arg.axes else size for axis, size in enumerate(shape))
    if op.kind is not Kind.VIEW:
        return shape
    match op:
        case Op.PERMUTE:
            return tuple(shape[axis] for axis in arg)
        case Op.SLICE:
            return tuple(span.size for span in arg)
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
    return tuple(arg)


def _dtype_of(op: Op, sources: tuple[Node, ...], arg: Any) -> DType:
    if op is Op.CAST or op is Op.BITCAST:
        return arg  # type: ignore[no-any-return]
    if op in COMPARISONS:
        return dtypes.bool
    return dtypes.int64 if op is Op.CHECK else sources[op is Op.WHERE].dtype


def pending_order(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that they need, sources first. A node that has its result needs nothing."""
    return postorder(outputs, lambda node: node.sources if node.result is None else ())


def mapped(outputs: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """The graph with each node, from the leaves up, replaced by what `change` makes of it."""
    done: dict[Node, Node] = {}
    for node in recorder.attributed(pending_order(outputs)):
        done[node] = change(node.with_sources(tuple(done[source] for source in node.sources)))
    return [done[node] for node in outputs]


def type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def graph_text(outputs: Sequence[Node]) -> str:
    names: dict[Node, str] = {}
    lines = []
    for node in pending_order(outputs):
        names[node] = f"%{len(names)}"
        operands = [names[source] for source in node.sources] if node.result is None else []
        if node.arg is not None and node.result is None and node.arg != node.shape:
            operands.append(str(node.arg))
        name = node.op.name.lower() if node.result is None else "buffer"
        lines.append(f"{names[node]}: {type_text(node.dtype, node.shape)} = {name}({', '.join(operands)})")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in outputs)}"])


def verify_graph(outputs: Sequence[Node]) -> None:
    for node in pending_order(outputs):
        if node.result is not None or node.op.kind in (Kind.LEAF, Kind.CALL, Kind.OUTPUT):
            continue
        op, sources = node.op, node.sources
        where = f"{node} of {sources}"
        verify(op.arity in (None, len(sources)), f"{where} has the wrong number of sources")
        verify(node.shape == _shape_of(op, sources, node.arg), f"{where} has the wrong shape")
        verify(node.dtype is _dtype_of(op, sources, node.arg), f"{where} has the wrong dtype")
        verify(op is Op.COPY or all(source.device == node.device for source in sources), f"{where} mixes devices")
        values = [source for number, source in enumerate(sources) if (op, number) not in _CONTROLLING_SOURCES]
        verify(len({source.dtype for source in values}) == 1, f"{where} mixes dtypes")
        if op.kind is Kind.ELEMENTWISE:
            verify(all(source.shape == node.shape for source in sources), f"{where} mixes shapes")
        elif op is Op.RESHAPE:
            verify(product(node.shape) == product(sources[0].shape), f"{where} changes the number of elements")
        elif op is Op.UPDATE:
            verify(sources[1].shape == tuple(span.size for span in node.arg), f"{where} does not fill its slice")
        elif op in (Op.EXPAND, Op.GATHER, Op.SCATTER):
            narrow, wide = (
                (sources[0], node) if op is Op.EXPAND else (sources[1], node if op is Op.GATHER else sources[2])
            )
            fits = all(small in (1, large) for small, large in zip(narrow.shape, wide.shape))
            verify(fits and len(narrow.shape) == len(wide.shape), f"{where} does not broadcast")


_CONTROLLING_SOURCES = {(Op.WHERE, 0), (Op.GATHER, 1), (Op.SCATTER, 1), (Op.SHARD_LIKE, 1)}
