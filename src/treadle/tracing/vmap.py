"""`vmap`: a function is traced for one example, and its graph is then batched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.dimensions import hints_in
from treadle.ir.index import Affine, Index
from treadle.ir.node import type_text, with_size
from treadle.lazy.autograd import differentiable_order
from treadle.lazy.boundaries import check_boundaries
from treadle.lazy.cell import Cell, GradientSlot, active_trace
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.trace import Trace, require, shadow_of, visible
from treadle.lazy.value import Value, pending_order, trace_error
from treadle.passes.batching import Batch, Batched, batched, with_axis_moved
from treadle.support.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError, TraceError
from treadle.support.tree import argument_names, flatten_tree, leaf_paths, unflatten_tree
from treadle.tensor.arguments import to_integer, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.random import seed_and_draws
from treadle.tensor.operands import common_size, resized
from treadle.tensor.printing import make_pending_prints, turn
from treadle.tensor.size import Size
from treadle.tensor.tensor import Tensor


class _Leaf(NamedTuple):
    """One of the nested arguments or results, with the axis of its examples, or None if they share it."""

    path: str
    item: Any
    axis: int | None

    def axis_among(self, rank: int) -> int:
        assert self.axis is not None
        if not -rank <= self.axis < rank:
            raise OutOfRangeError(f"vmap got axis {self.axis} for '{self.path}', which has {rank} axes.")
        return self.axis % rank


def _leaves(setting: str, axes: Any, value: Any, path: str) -> Iterator[_Leaf]:
    """Each leaf of `value` with its axis. `axes` is nested as `value` is, and may stop short at any depth."""
    if isinstance(axes, dict) and isinstance(value, dict) and axes.keys() == value.keys():
        for key, item in value.items():
            yield from _leaves(setting, axes[key], item, f"{path}[{key!r}]")
    elif isinstance(axes, tuple | list) and isinstance(value, tuple | list) and len(axes) == len(value):
        for number, item in enumerate(value):
            yield from _leaves(setting, axes[number], item, f"{path}[{number}]")
    else:
        leaves: list[Any] = []
        paths = leaf_paths(flatten_tree(value, leaves), path)
        if isinstance(axes, tuple | list | dict):
            raise ArgumentError(f"vmap needs {setting} nested like '{path}', got {axes!r} for {paths}.")
        axis = None if axes is None else to_integer(f"vmap's {setting}", axes)
        yield from (_Leaf(each, leaf, None if leaf is None else axis) for each, leaf in zip(paths, leaves))


def _arguments(function: Callable[..., Any], in_axes: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[_Leaf]:
    """The leaves of `(args, kwargs)`. Those that are mapped are tensors, and their axes count from the front."""
    axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
    if len(axes) != len(args):
        raise ArgumentError(f"vmap got in_axes={in_axes!r}, but {len(args)} positional arguments.")
    named = zip(axes, args, argument_names(function, len(args)))
    leaves = [leaf for each in named for leaf in _leaves("in_axes", *each)]
    for name, value in kwargs.items():
        own = _leaves("in_axes", 0, value, name)
        leaves += [leaf if isinstance(leaf.item, TensorBase | np.ndarray) else leaf._replace(axis=None) for leaf in own]
    return [leaf if leaf.axis is None else _mapped(leaf) for leaf in leaves]


def _mapped(leaf: _Leaf) -> _Leaf:
    tensor = Tensor(leaf.item) if isinstance(leaf.item, np.ndarray) else leaf.item
    if not isinstance(tensor, TensorBase):
        raise DTypeError(
            f"vmap needs '{leaf.path}' to be a tensor, got {type(tensor).__name__}. Give it None in in_axes."
        )
    return _Leaf(leaf.path, tensor, leaf.axis_among(tensor.ndim))


def _batch_size(leaves: Sequence[_Leaf], axis_size: Index | None) -> Index:
    sizes = [(f"axis {axis} of '{path}'", item._shape[axis]) for path, item, axis in leaves if axis is not None]
    if axis_size is not None:
        sizes.insert(0, ("axis_size", to_shape("vmap", ([axis_size],))[0]))
    if not sizes:
        raise ArgumentError("vmap needs a tensor to map over, or axis_size.")
    (first, size), *others = sizes
    for other, own in others:
        names = (name.replace("{", "{{").replace("}", "}}") for name in (first, other))
        problem = "vmap needs equal sizes, but {} is {{0[0]}} and {} is {{1[0]}}.".format(*names)
        size = common_size(size, own, problem, (size,), (own,))
    found: Index = size
    return found


class _BatchedValue(NamedTuple):
    """What a value of one example becomes for the whole batch: `Batched`, for values and not nodes."""

    value: Value
    varies: bool = False


class _ExampleTrace:
    """The trace of one example, and what its parameters stand for."""

    def __init__(self, size: Index) -> None:
        self.batch, self.trace = Batch(size), Trace(active_trace.get())
        self._given: dict[Value, _BatchedValue] = {}
        self._mapped: dict[Cell, _Leaf] = {}

    def stand_in(self, leaf: _Leaf) -> Any:
        if leaf.axis is None:
            return leaf.item
        value = with_axis_moved(leaf.item._value, leaf.axis, 0)
        tensor = Tensor._of(value.filled(0))
        tensor._cell = cell = self.trace.parameter(value.shape[1:], value.dtype, value.device)
        self._given[cell.value] = _BatchedValue(resized(value, with_size(value.shape, 0, self.batch.size)), True)
        self._mapped[cell] = leaf
        return tensor

    def _bind_captured(self, shadows: dict[Cell, Cell]) -> None:
        """Notes what the parameters for captured tensors and gradients stand for, which all examples share."""
        trace = self.trace
        outer = {trace.parameters[shadow]: cell.value for cell, shadow in shadows.items()}
        for slot, found in trace.found_gradients.items():
            if found and (cell := slot.get()):
                outer[trace.parameters[found]] = cell.value
        self._check_backward(outer)
        check_boundaries(trace, outer | {stand_in: given.value for stand_in, given in self._given.items()}, {})
        for cell, shadow in shadows.items():
            # A gradient may be asked of a view, so the result must come from that view's own value.
            if shadow.views and not trace.is_written(shadow):
                outer |= {value: cell.read(view) for view, value in shadow.views.items()}
        # The alias keeps batching from looking through a value that a gradient may be asked of.
        self._given |= {value: _BatchedValue(source.alias()) for value, source in outer.items()}

    def _check_backward(self, outer: dict[Value, Value]) -> None:
        """`backward` stops at the trace's parameters, which must lose no gradient."""
        trace = self.trace
        for value in trace.differentiated:
            source = self._given[value].value if value in self._given else outer.get(value)
            if source and source.is_tracked:
                raise TraceError(
                    "backward in vmap cannot go on into a mapped argument, or the history of a tensor that was "
                    "computed outside. Use grad, or call backward on vmap's result."
                )
            if source and trace.parent is not None:
                trace.parent.differentiated.update(
                    each for each in differentiable_order([source]) if not each.is_tracked
                )

    def _check_writes(self, shadows: dict[Cell, Cell]) -> None:
        """The trace took each mapped argument to be independent of all else, which holds only until it is written."""
        reached = [(visible(leaf.item._cell), cell) for cell, leaf in self._mapped.items()]
        for outer, cell in reached:
            sharing = [each for other, each in (*reached, *shadows.items()) if other is outer]
            if len(sharing) > 1 and any(map(self.trace.is_written, sharing)):
                raise TraceError(
                    f"vmap cannot write to '{self._mapped[cell].path}', which the function also reaches in another "
                    "way. Pass a clone() of it."
                )

    def _changed_gradients(self) -> dict[GradientSlot, Value | None]:
        """What the function has left in each `.grad` that it has set, cleared or written to."""
        trace, changed = self.trace, {}
        for slot, cell in trace.gradients.items():
            is_as_found = slot in trace.found_gradients and cell is trace.found_gradients[slot]
            if not is_as_found or (cell and trace.is_written(cell)):
                changed[slot] = cell.value if cell else None
        return changed

    def finish(self, results: Sequence[_Leaf]) -> list[Value]:
        """Each of `results` for the whole batch. The function's writes are made, unless one of them cannot be."""
        trace, random = self.trace, shadow_of(seed_and_draws._cell, self.trace)
        for requirement in trace.requirements.values():
            require(*requirement)
        shadows = {cell: shadow for cell, shadow in trace.shadows.items() if shadow is not random}
        self._check_writes(shadows)
        self._bind_captured(shadows)
        if random is not None:
            seeds = Tensor._random_words((self.batch.size, 1), random.value.device)._value
            self._given[trace.parameters[random]] = _BatchedValue(seeds.pad(1, 0, 1), True)

        arguments = {cell: leaf for cell, leaf in self._mapped.items() if trace.is_written(cell)}
        written = {cell: shadow.value for cell, shadow in shadows.items() if trace.is_written(shadow)}
        gradients = self._changed_gradients()
        shared = [*written.values(), *filter(None, gradients.values())]
        outputs = [*(leaf.item for leaf in results), *(cell.value for cell in arguments), *shared]
        examples = self._batched(outputs)
        if value := next((each for each in shared if examples[each].varies), None):
            what, remedy = ("captured tensor", "Return it") if value in written.values() else (".grad", "Use grad")
            raise trace_error(
                f"vmap cannot write a value that differs between examples to a {what} "
                f"({type_text(value.dtype, hints_in(value.shape))}). {remedy} instead.",
                value,
            )
        stacked = [self._stacked(leaf, examples[leaf.item]) for leaf in results]

        for cell, leaf in arguments.items():
            leaf.item._write(resized(self._stacked(leaf, examples[cell.value]), leaf.item._shape))
        for cell, value in written.items():
            cell.write(None, examples[value].value)
        for slot, gradient in gradients.items():
            slot.set(Cell(examples[gradient].value.detached(), trace.parent) if gradient else None)
        return stacked

    def _batched(self, outputs: Sequence[Value]) -> dict[Value, _BatchedValue]:
        snapshot = Snapshot()
        for stand_in in self._given:  # So that freezing stops there.
            snapshot.node(stand_in)
        # A tensor that the function has made, and that wants a gradient, still does if it is made anew.
        leaves = [value for value in pending_order(outputs) if value.slot and value not in self._given]
        nodes = snapshot.freeze([*outputs, *leaves])
        given = {
            snapshot.node(key): Batched(snapshot.node(value), varies) for key, (value, varies) in self._given.items()
        }
        found = batched(self.batch, nodes, given)
        for leaf, (node, varies) in zip(leaves, found[len(outputs) :]):
            if not varies:
                snapshot.thaw([node])[0].track(leaf.slot)
        values = snapshot.thaw(node for node, _ in found)
        return {output: _BatchedValue(value, varies) for output, value, (_, varies) in zip(outputs, values, found)}

    def _stacked(self, leaf: _Leaf, examples: _BatchedValue) -> Value:
        value, varies = examples
        if leaf.axis is not None:
            whole = value if varies else value.expand((self.batch.size, *value.shape))
            return with_axis_moved(whole, 0, leaf.axis_among(len(whole.shape)))
        if varies:
            raise ShapeError(f"vmap got None in out_axes for '{leaf.path}', which differs between examples.")
        return value


def _traced_result(leaf: _Leaf) -> _Leaf:
    """`leaf`, with a value in place of a tensor or of what is to be stacked as one."""
    if isinstance(leaf.item, TensorBase):
        return leaf._replace(item=leaf.item._value)
    if leaf.axis is None:
        return leaf
    if not isinstance(leaf.item, int | float | complex | Affine | Size | np.ndarray | np.generic):
        raise DTypeError(f"vmap needs '{leaf.path}' to be a tensor, a number or None, got {type(leaf.item).__name__}.")
    return leaf._replace(item=Tensor(leaf.item)._value)


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: Index | None = None
) -> Callable[..., Any]:
    """A function that applies `fn` to each example along `in_axes`, and stacks the results along `out_axes`.

    An axis may be negative, or None for what all examples share. Axes may nest as the positional arguments and the
    results do. Tensors passed by keyword are mapped along axis 0. `axis_size` is the number of examples, for when no
    argument is mapped.

    Each example draws different random numbers. `fn` may write to a mapped argument. A write to any other tensor from
    outside is made once, and raises if its value differs between examples.
    """
    if not callable(fn):
        raise DTypeError(f"vmap needs a function, got {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves = _arguments(fn, in_axes, args, kwargs)
        example = _ExampleTrace(_batch_size(leaves, axis_size))
        own_args, own_kwargs = unflatten_tree(flatten_tree((args, kwargs), []), map(example.stand_in, leaves))
        returned = example.trace.call(lambda: fn(*own_args, **own_kwargs))
        results = example.trace.call(lambda: [*map(_traced_result, _leaves("out_axes", out_axes, returned, "result"))])
        stacked = example.finish([leaf for leaf in results if isinstance(leaf.item, Value)])
        if shadow_of(turn._cell, example.trace):
            make_pending_prints()
        example.trace.clear()
        tensors = (Tensor._of(value.alias()) for value in stacked)
        values = (next(tensors) if isinstance(leaf.item, Value) else leaf.item for leaf in results)
        return unflatten_tree(flatten_tree(returned, []), values)

    return mapped
