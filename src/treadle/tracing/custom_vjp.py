"""`custom_vjp`: a function whose gradient is the user's own.

A call runs only the function, and annotates its results. The two rules run if a gradient ever meets that annotation.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.ir.annotations import CustomGradient
from treadle.ir.dimensions import hints_in
from treadle.ir.index import Affine, Shape
from treadle.ir.node import substituted, type_text
from treadle.ir.ops import Op
from treadle.lazy.cell import active_trace
from treadle.lazy.snapshot import Snapshot
from treadle.lazy.trace import Overlay, require, shadow_of
from treadle.lazy.value import Value, all_results, pending_order
from treadle.support.errors import ArgumentError, DTypeError, GradientError, TraceError
from treadle.support.settings import Context, settings
from treadle.support.tree import Structure, argument_names, flatten_tree, matched_leaves, unflatten_tree
from treadle.tensor.arguments import to_integer
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.random import seed_and_draws
from treadle.tensor.operands import has_type_of, resized
from treadle.tensor.printing import make_pending_prints, turn
from treadle.tensor.size import Size, shown
from treadle.tensor.tensor import Tensor
from treadle.tracing.vmap import vmap


class _Form(NamedTuple):
    """A nest of arguments or results, with its tensors and run-time integers taken out."""

    structure: Structure
    leaves: tuple[Any, ...]
    """The class `Tensor` stands in the place of each tensor, and `Size` in that of each run-time integer."""

    @staticmethod
    def of(tree: Any) -> tuple[_Form, list[Value], Shape]:
        leaves: list[Any] = []
        structure, values, sizes = flatten_tree(tree, leaves), [], []
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, TensorBase):
                leaves[place] = Tensor
                values.append(leaf._value)
            elif isinstance(leaf, Affine | Size):
                leaves[place] = Size
                sizes.append(leaf._size if isinstance(leaf, Size) else leaf)
        return _Form(structure, tuple(leaves)), values, tuple(sizes)

    def filled(self, values: Iterable[Value], sizes: Shape) -> Any:
        tensors, integers = map(Tensor._of, values), map(shown, sizes)

        def put_back(leaf: Any) -> Any:
            if leaf is Tensor:
                return next(tensors)
            return next(integers) if leaf is Size else leaf

        return unflatten_tree(self.structure, map(put_back, self.leaves))


def _summed_over_examples(pull_back: Callable[..., Any], varies: Sequence[bool]) -> Callable[..., Any]:
    """`pull_back` for a batch. An operand that the examples share gets the sum of their gradients."""

    def for_batch(*tensors: list[Tensor]) -> list[Tensor | None]:
        found = vmap(pull_back, ([0 if flag else None for flag in varies], 0, 0))(*tensors)
        return [each if each is None or flag else each.sum(0) for each, flag in zip(found, varies)]

    return for_batch


@dataclass(frozen=True, eq=False)
class _Rule:
    """The gradient of one call. Its operands are the tensor arguments, and then the random state if the call drew."""

    function: CustomVjp
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    arguments: _Form
    results: _Form
    context: Context

    def __repr__(self) -> str:
        return self.function._name

    def adjoint(self, call: Value, gradients: Sequence[Value | None], needed: Sequence[bool]) -> list[Value | None]:
        count = len(gradients)
        if any(needed[:count]):
            raise GradientError(
                f"the custom_vjp function {self} captures a tensor whose gradient is wanted, and its rule gives only "
                "those of its arguments. Pass that tensor as an argument, or detach() it."
            )
        pull_back: Callable[..., Any] = functools.partial(self._isolated, call.arg.sizes)
        for varies in call.arg.batchings:
            pull_back = _summed_over_examples(pull_back, varies)
        results = all_results(call)
        seeds = [gradient or result.filled(0) for gradient, result in zip(gradients, results)]
        with self.context:
            found = pull_back(*([*map(Tensor._of, each)] for each in (call.sources[count:], results, seeds)))
        return [*[None] * count, *(None if each is None else each._value for each in found)]

    def _isolated(self, sizes: Shape, *tensors: list[Tensor]) -> list[Tensor | None]:
        """`_pull_back` in a trace of its own. The rules may run any number of times, so they may only print."""
        operands, results, seeds = ([each._value for each in own] for own in tensors)
        count = sum(leaf is Tensor for leaf in self.arguments.leaves)
        operands, random_state = operands[:count], operands[count:]
        overlay = Overlay(active_trace.get())

        def run() -> list[Value | None]:
            for state in random_state:
                seed_and_draws._write(state)
            return self._pull_back(sizes, operands, results, seeds)

        found = overlay.call(run)
        replayed = shadow_of(seed_and_draws._cell, overlay) if random_state else None
        printed = shadow_of(turn._cell, overlay)
        others = [each for each in overlay.parameters if each is not replayed and each is not printed]
        if overlay.gradients or any(map(overlay.is_written, others)):
            raise TraceError(
                f"the rules of the custom_vjp function {self} cannot write to a tensor from outside, nor draw random "
                "numbers unless the function does. Pass what they need as an argument."
            )
        # In the gradient of a loop's body, the values are numbered stand-ins that no trace could give.
        if printed and all(each.op is not Op.PARAMETER or each.arg is None for each in pending_order([printed.value])):
            turn._write(printed.value)
            make_pending_prints()
        for requirement in overlay.requirements.values():
            require(*requirement)
        return [*(each and Tensor._of(each) for each in found), *[None] * len(random_state)]

    def _pull_back(
        self, sizes: Shape, operands: list[Value], results: list[Value], seeds: list[Value]
    ) -> list[Value | None]:
        arguments, fixed = self.arguments.filled(operands, sizes), self.function._nondiff_argnums
        residuals = self._residuals(sizes, operands, results)
        given = iter(seeds)
        nested = (Tensor._of(next(given)) if leaf is Tensor else None for leaf in self.results.leaves)
        found = self.backward(
            *(arguments[number] for number in fixed), residuals, unflatten_tree(self.results.structure, nested)
        )
        free = [number for number in range(len(arguments)) if number not in fixed]
        if not isinstance(found, tuple | list) or len(found) != len(free):
            raise GradientError(
                f"the backward rule of {self} must return a tuple with a gradient or None for each of its {len(free)} "
                f"differentiable arguments, got {found!r:.80}."
            )
        by_number, names = dict(zip(free, found)), argument_names(self.function, len(arguments))

        def error(problem: str) -> GradientError:
            return GradientError(f"the result of the backward rule of {self} {problem}")

        nests = ((own, by_number.get(number), names[number]) for number, own in enumerate(arguments))
        leaves = (leaf for nest in nests for leaf in matched_leaves(*nest, error))
        tensors = [(path, gradient) for path, argument, gradient in leaves if isinstance(argument, TensorBase)]
        return [self._checked(path, operand, gradient) for (path, gradient), operand in zip(tensors, operands)]

    def _residuals(self, sizes: Shape, operands: list[Value], results: list[Value]) -> Any:
        """The forward rule's residuals. Any that are made from its results are made from the call's own instead.

        So the results are not computed again, and a second derivative goes through the backward rule.
        """
        operands = [each.alias() for each in operands]
        returned = self.forward(*self.arguments.filled(operands, sizes))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise GradientError(f"the forward rule of {self} must return (results, residuals), got {returned!r:.80}.")
        _, repeated, _ = _Form.of(returned[0])
        if len(repeated) != len(results) or not all(map(has_type_of, repeated, results)):
            wanted, got = (", ".join(map(_type_of, each)) for each in (results, repeated))
            raise GradientError(f"the forward rule of {self} must give the function's results, {wanted}, got {got}.")
        form, values, own_sizes = _Form.of(returned[1])
        snapshot = Snapshot()
        arguments = {snapshot.node(each) for each in operands}
        replaced = {
            node: snapshot.node(resized(result, node.shape))
            for node, result in zip(map(snapshot.node, repeated), results)
            if node not in arguments
        }
        return form.filled(snapshot.thaw(substituted(snapshot.freeze(values), replaced)), own_sizes)

    def _checked(self, path: str, operand: Value, gradient: Any) -> Value | None:
        if gradient is None or not operand.dtype.is_inexact:
            return None
        if not isinstance(gradient, TensorBase) or not has_type_of(gradient._value, operand):
            raise GradientError(
                f"the backward rule of {self} must give None or {_type_of(operand)} on {operand.device} for '{path}', "
                f"got {gradient!r:.80}."
            )
        return resized(gradient._value, operand.shape)


def _type_of(value: Value) -> str:
    return type_text(value.dtype, hints_in(value.shape))


def _noting_draws(function: Callable[[], Any]) -> tuple[Any, list[Value]]:
    """What `function` returns; and if it draws random numbers, the state that it began with."""
    trace = active_trace.get()
    cell = shadow_of(seed_and_draws._cell, trace)
    before = cell.value if cell else None
    returned = function()
    cell = shadow_of(seed_and_draws._cell, trace)
    if cell is None or cell.value is before:
        return returned, []
    return returned, [before or trace.parameters[cell]]  # type: ignore[union-attr]


class CustomVjp:
    """Gives a function a gradient of your own, which `defvjp` defines. Use it as the decorator `@td.custom_vjp`.

    Arguments and results may nest in tuples, lists and dicts. Those at `nondiff_argnums` have no gradient. The function
    itself is never differentiated, so it may hold a `while_loop`.
    """

    def __init__(self, fn: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(fn):
            raise DTypeError(f"custom_vjp needs a function, got {type(fn).__name__}.")
        functools.update_wrapper(self, fn, updated=())
        self._function, self._name = fn, getattr(fn, "__name__", type(fn).__name__)
        numbers = nondiff_argnums if isinstance(nondiff_argnums, Iterable) else [nondiff_argnums]
        self._nondiff_argnums = sorted({to_integer("custom_vjp's nondiff_argnums", each) for each in numbers})
        self._signature = inspect.signature(fn)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Sets the two rules, which run when a gradient is taken.

        `fwd(*args)` returns `(results, residuals)`. `bwd(*nondiff_args, residuals, gradients)` gets the gradients of
        the results, and returns a tuple with a gradient or None for each of the other arguments.
        """
        if not callable(fwd) or not callable(bwd):
            raise DTypeError(f"defvjp needs two functions, got {type(fwd).__name__} and {type(bwd).__name__}.")
        self._rules = fwd, bwd

    def __get__(self, instance: Any, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The rules get every argument by position, defaults included."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise ArgumentError(f"the custom_vjp function {self._name} cannot take {[*bound.kwargs]} by keyword only.")
        if not all(0 <= number < len(bound.args) for number in self._nondiff_argnums):
            raise ArgumentError(
                f"{self._name} has nondiff_argnums={self._nondiff_argnums}, but {len(bound.args)} arguments."
            )
        return tuple(
            Tensor(each) if isinstance(each, np.ndarray) and number not in self._nondiff_argnums else each
            for number, each in enumerate(bound.args)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise GradientError(f"the custom_vjp function {self._name} has no rules. Call defvjp(fwd, bwd) first.")
        arguments, operands, sizes = _Form.of(self._positional(args, kwargs))
        detached = arguments.filled((each.detached() for each in operands), sizes)
        returned, state = _noting_draws(lambda: self._function(*detached))
        form, results, result_sizes = _Form.of(returned)
        if not results or settings().NO_GRAD:
            return returned
        context = Context(TRAINING=settings().TRAINING, AUTOCAST=settings().AUTOCAST, NO_GRAD=0)
        rule = _Rule(self, *self._rules, arguments, form, context)
        annotation = CustomGradient(rule, tuple(each.type for each in results), sizes)
        annotated = Value.call_results(Op.CUSTOM_GRADIENT, [*results, *operands, *state], annotation)
        return form.filled(annotated, result_sizes)
