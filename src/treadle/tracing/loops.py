"""Loops in the graph. The body is traced, planned and compiled once, however often it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from treadle.ir.dimensions import are_equal, has_one_element, hints_in, is_number
from treadle.ir.dtype import dtypes, promote
from treadle.ir.index import Index, evaluate
from treadle.ir.ops import Op, identity_of
from treadle.ir.shape import capacity
from treadle.lazy.cell import active_trace
from treadle.lazy.value import Value, trace_error
from treadle.passes.batching import with_axis_moved
from treadle.support.errors import ArgumentError, DTypeError, ShapeError, TraceError
from treadle.support.tree import Structure, flatten_tree, leaf_paths, unflatten_tree
from treadle.tensor.arguments import to_axis, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.operands import accumulator_type, common_size, resized
from treadle.tensor.size import Size
from treadle.tensor.tensor import Tensor
from treadle.tracing.loop_body import Counter, LoopBody, with_same_type

Progress: TypeAlias = bool | Callable[[int], object]
REDUCTIONS = {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAX, "min": Op.MIN}


class TensorTree:
    """Tensors nested in tuples, lists and dicts. Numbers and arrays become tensors, and None stays."""

    def __init__(self, name: str, tree: Any) -> None:
        leaves: list[Any] = []
        self.name, self.structure = name, flatten_tree(tree, leaves)
        self.holes = [leaf is None for leaf in leaves]
        self.paths = [path for path, leaf in zip(leaf_paths(self.structure, name), leaves) if leaf is not None]
        self.values: list[Value] = []
        for path, leaf in zip(self.paths, (leaf for leaf in leaves if leaf is not None)):
            if not isinstance(leaf, TensorBase | int | float | complex | Size | np.ndarray | np.generic):
                raise DTypeError(f"{path} must be a tensor, an array, a number or None, got {type(leaf).__name__}.")
            self.values.append((leaf if isinstance(leaf, TensorBase) else Tensor(leaf))._value)

    def of(self, values: list[Value]) -> Any:
        """The same nest, with tensors of these values."""
        tensors = map(Tensor._of, values)
        return unflatten_tree(self.structure, (None if is_hole else next(tensors) for is_hole in self.holes))

    def following(self, caller: str, tree: Any, role: str = "carry") -> list[Value]:
        """The values of `tree`, which is what this carry becomes."""
        after = TensorTree(self.name, _ordered_as(self.structure, tree))
        if (_plain(after.structure), after.holes) != (_plain(self.structure), self.holes):
            raise TraceError(
                f"{caller} {role} enters as {self.paths} and leaves as {after.paths}. Return it nested as it starts."
            )
        carries = zip(self.paths, self.values, after.values)
        return [with_same_type(f"{caller} {role} '{path}'", first, last) for path, first, last in carries]


def _plain(structure: Any) -> Structure:
    """`structure` without its containers' types, so that lists and tuples count alike."""
    if structure is None:
        return None
    _, keys, parts = structure
    return keys, tuple(map(_plain, parts))


def _ordered_as(structure: Any, value: Any) -> Any:
    """`value` with each dict's keys in the order that `structure` has them, as far as the two nest alike."""
    if structure is None:
        return value
    _, keys, parts = structure
    if isinstance(value, dict) and keys is not None and value.keys() == set(keys):
        return {key: _ordered_as(part, value[key]) for key, part in zip(keys, parts)}
    if isinstance(value, tuple | list) and len(value) == len(parts):
        return [*map(_ordered_as, parts, value)]
    return value


def _outputs(body: LoopBody, name: str, returned: Any) -> TensorTree:
    tree = TensorTree(name, returned)
    for path, value in zip(tree.paths, tree.values):
        if body.depends_on_index(value):
            shape = hints_in(value.shape)
            raise trace_error(
                f"the shape {shape} of '{path}' changes with the index, so it cannot be stacked. Reduce it, or pad it "
                "to one shape.",
                value,
            )
    return tree


def _trips(name: str, count: Any, checkpoint: bool = False) -> Index:
    (trips,) = to_shape(name, ([count],))
    if checkpoint and not is_number(trips):
        raise ArgumentError(f"{name} with checkpoint=True needs a constant length, got {trips}.")
    # A body that never runs is not checked, and one that runs once has no earlier iteration.
    if are_equal(trips, 0):
        return 0
    return 1 if hints_in(trips) == 1 and are_equal(trips, 1) else trips


@contextmanager
def _reporting(progress: Progress, trips: Index) -> Iterator[Callable[[int], object] | None]:
    if not progress or active_trace.get() is not None:
        yield None
    elif callable(progress):
        yield progress
        progress(evaluate(trips))
    else:
        import rich.console
        import rich.progress

        with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task("loop", total=evaluate(trips))
            yield lambda finished: bar.update(task, completed=finished)


def _reducing(body: LoopBody, combine: Op, value: Value) -> list[Value]:
    """The next values of the carries that reduce `value` over the iterations. The first is the total."""
    is_extreme = combine in (Op.MAX, Op.MIN)
    # A sum is one long chain, which stays accurate only in float64.
    wide = promote(value.dtype, dtypes.float64) if value.dtype.is_inexact else accumulator_type(value.dtype)
    dtype = value.dtype if is_extreme else wide
    total = body.carry(Value.constant(identity_of(combine, dtype).value, value.shape, dtype, value.device))
    combined = total.apply(combine, value.cast(dtype))
    if not (is_extreme and dtype.is_float):
        return [combined]
    # The running mean of equal extremes is that extreme, and shares its gradient evenly among them.
    earlier, is_tied = body.carry(value.filled(0, dtypes.int32)), (total - value).equals(0)
    ties = is_tied.where(earlier + 1, combined.equals(total).where(earlier, 1))
    step = (total - value).cast(dtype.arithmetic) / is_tied.where(ties, 1).cast(dtype.arithmetic)
    return [is_tied.where(total - step.cast(dtype), combined), ties]


def loop(
    n: Index, body: Callable[[Any], Any], axis: int = 0, reduce: str | None = None, progress: Progress = False,
    checkpoint: bool = False,
) -> Any:  # fmt: skip
    """The results of `body(i)` for `i` in `range(n)`, stacked along `axis`, or combined by `reduce`.

    `reduce` is "sum", "prod", "max" or "min". The body may assign tensors, call `backward` and step an optimiser; such
    a loop runs when it is called. `progress` is True for a bar, or a function of the number of finished iterations.
    With `checkpoint`, the memory of a gradient grows with the square root of `n`.
    """
    if reduce is not None and reduce not in REDUCTIONS:
        raise ArgumentError(f"loop needs reduce to be one of {', '.join(REDUCTIONS)}, got {reduce!r}.")
    traced = LoopBody(_trips("loop", n, checkpoint))
    outputs = traced.trace(lambda index: _outputs(traced, "result", body(index)))
    places = [to_axis("loop", axis, len(value.shape) + 1) for value in outputs.values]
    with _reporting(progress, traced.trips) as report:
        if reduce is None:
            stacks = traced.finish([], outputs.values, report, is_checkpointed=checkpoint)
            return outputs.of([with_axis_moved(stack, 0, place) for stack, place in zip(stacks, places)])
        carries = [_reducing(traced, REDUCTIONS[reduce], value) for value in outputs.values]
        ends = traced.finish([each for own in carries for each in own], [], report, is_checkpointed=checkpoint)
    totals, first = [], 0
    for value, own in zip(outputs.values, carries):
        totals.append(ends[first].cast(value.dtype) if value.dtype.is_inexact else ends[first])
        first += len(own)
    return outputs.of(totals)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, length: Index | None = None,
    reverse: bool = False, checkpoint: bool = False, progress: Progress = False,
) -> tuple[Any, Any]:  # fmt: skip
    """Passes a carry through `step(carry, x)`, which returns `(carry, y)`, for each `x` along the first axis of `xs`.

    Gives the last carry and the stacked `y`. All may nest in tuples, lists and dicts. The rest is as in `loop`.
    """
    start, inputs = TensorTree("carry", init), TensorTree("xs", xs)
    for path, value in zip(inputs.paths, inputs.values):
        if not value.shape:
            problem = f"scan needs '{path}' to have an axis to scan along, got shape ()."
            if isinstance(xs, list):
                problem += " A list holds several sequences: make one of it with Tensor or stack."
            raise ShapeError(problem)
        length = value.shape[0] if length is None else _trips("scan", length)
        length = common_size(
            length, value.shape[0], f"scan needs one length, got {hints_in(length)} and shape {{}}.", value.shape
        )
    if length is None:
        raise ArgumentError("scan needs xs or a length.")
    traced, sequences = LoopBody(_trips("scan", length, checkpoint)), [*map(Tensor._of, inputs.values)]

    def iteration(index: Counter) -> tuple[list[Value], TensorTree]:
        position = traced.trips - 1 - index._size if reverse else index._size
        rows = inputs.of([sequence[position]._value for sequence in sequences])
        result = step(start.of([*map(traced.carry, start.values)]), rows)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TraceError(f"scan needs a step that returns (carry, y), got {result!r:.60}.")
        return start.following("scan", result[0]), _outputs(traced, "y", result[1])

    carries, outputs = traced.trace(iteration)
    with _reporting(progress, traced.trips) as report:
        results = traced.finish(carries, outputs.values, report, is_checkpointed=checkpoint)
    stacks = [stack.flip(0) if reverse and capacity(stack.shape) else stack for stack in results[len(carries) :]]
    return start.of(results[: len(carries)]), outputs.of(stacks)


def while_loop(condition: Callable[[Any], Tensor], body: Callable[[Any], Any], init: Any, max_iterations: Index) -> Any:
    """Replaces the carry by `body(carry)` for as long as `condition(carry)` is true, `max_iterations` times at most.

    Gives the last carry. The body may assign tensors, as in `loop`. It has no gradient.
    """

    def goes_on(carry: Any) -> Value:
        value = condition(carry)
        if not isinstance(value, TensorBase) or not has_one_element(value._shape):
            raise TraceError(f"while_loop needs a condition that gives a tensor of one element, got {value!r:.60}.")
        return resized(value._value, (1,) * value.ndim).reshape(()).cast(dtypes.bool)

    start, traced = TensorTree("carry", init), LoopBody(_trips("while_loop", max_iterations))
    traced.carry(goes_on(start.of([value.alias() for value in start.values])))

    def iteration(_: Counter) -> list[Value]:
        carries = start.following("while_loop", body(start.of([*map(traced.carry, start.values)])))
        return [goes_on(start.of(carries)), *carries]

    _, *ends = traced.finish(traced.trace(iteration), [], has_condition=True)
    return start.of(ends)
