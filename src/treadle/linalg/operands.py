"""Internal: what the public functions share: the checks and dtypes of their operands, gradients, and failures."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from treadle.ir.dimensions import are_equal, are_same_shape, hints_in
from treadle.ir.dtype import dtypes, promote
from treadle.ir.ops import FAILURE_CODES, Failure, Op
from treadle.lazy.cell import active_trace
from treadle.linalg.steps import Function, Tensors, places, sides
from treadle.support.errors import ArgumentError, DTypeError, GradientError, ShapeError
from treadle.support.tree import flatten_tree, unflatten_tree
from treadle.tensor.arguments import require_rank
from treadle.tensor.autocast import autocast
from treadle.tensor.operands import common_device, float_type, result_type
from treadle.tensor.tensor import Tensor
from treadle.tracing.custom_vjp import CustomVjp

Results = TypeVar("Results", Tensor, Tensors)


def on_floats(*names: str) -> Callable[[Function], Function]:
    """Casts the arguments `names` to one of float32 and float64, and rounds the results once, to the promoted dtype."""

    def decorate(function: Function) -> Function:
        signature, title = inspect.signature(function), function.__name__.removeprefix("_")

        @functools.wraps(function)
        def converting(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = [bound.arguments[name] for name in names]
            for name, each in zip(names, given):
                if not isinstance(each, Tensor):
                    raise DTypeError(f"{title} needs {name} to be a Tensor, got {type(each).__name__}.")
                if each.dtype.is_complex:
                    raise DTypeError(f"{title} takes real numbers only, got {each.dtype} for {name}.")
            values = [each._value for each in given]
            common_device(title, values)
            dtype = float_type(result_type(values))
            working = promote(dtype, dtypes.float32)
            bound.arguments.update((name, each.cast(working)) for name, each in zip(names, given))
            leaves: list[Tensor] = []
            with autocast(None):
                structure = flatten_tree(function(*bound.args, **bound.kwargs), leaves)
            # Each is a value of its own, so that a write to one result changes no other.
            rounded = (each.cast(dtype) if each.dtype.is_float else each for each in leaves)
            return unflatten_tree(structure, (each.clone() for each in rounded))

        return converting  # type: ignore[return-value]

    return decorate


def with_constant_sides(name: str, x: Tensor) -> Tensor:
    """`x`, with its sides read as numbers. A trace then serves matrices of these sides alone, in any batch."""
    require_rank(name, x._shape, 2)
    return x.reshape(*x.shape[:-2], *sides(x))


def square_matrices(name: str, x: Tensor) -> Tensor:
    x = with_constant_sides(name, x)
    if x.shape[-2] != x.shape[-1]:
        raise ShapeError(f"{name} needs square matrices, got shape {hints_in(x._shape)}.")
    return x


def require_choice(name: str, parameter: str, given: object, *choices: object) -> None:
    if given not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ArgumentError(f"{name} needs {parameter} to be {listed}, got {given!r}.")


def is_vector_for(a: Tensor, b: Tensor) -> bool:
    """PyTorch's rule for whether right-hand sides are vectors."""
    return b.ndim == 1 or are_same_shape(a._shape[:-1], b._shape)


def require_system(name: str, a: Tensor, b: Tensor, left: bool = True) -> None:
    """Checks the shapes of `a @ x = b`; or of `x @ a = b`, if `a` is not on the `left`."""
    require_rank(name, b._shape, 2)
    axis, side = (-2, "rows") if left else (-1, "columns")
    shapes = f"got shapes {hints_in(a._shape)} and {hints_in(b._shape)}"
    if not are_equal(a._shape[axis], b._shape[axis]):
        raise ShapeError(f"{name} needs A and B to have as many {side}, {shapes}.")
    for own, other in zip(reversed(a._shape[:-2]), reversed(b._shape[:-2])):
        if not (are_equal(own, other) or are_equal(own, 1) or are_equal(other, 1)):
            raise ShapeError(f"{name} needs batches that broadcast together, {shapes}.")


def in_one_batch(*matrices: Tensor) -> Tensors:
    """The matrices, with all but their last two axes broadcast together."""
    marks = (Tensor.zeros(tuple(each.shape[:-2]), dtype=dtypes.bool, device=each._device) for each in matrices)
    batch = functools.reduce(Tensor.bitwise_or, marks).shape
    return tuple(each.expand(*batch, *each.shape[-2:]) for each in matrices)


def with_gradient(rule: Callable[..., Any], results: Results, *operands: Tensor) -> Results:
    """`results`, which an algorithm made from `operands`, with a gradient in closed form.

    `rule(gradients, results, *operands)` gives those of the first operands. The rest are what it may reuse, such as
    factors. A rule is tensor code that is linear in `gradients`, so that it serves all orders and forward mode.
    """

    @CustomVjp
    def factorisation(results: Any, operands: Any) -> Any:
        return results

    def backward(residuals: Any, gradients: Any) -> tuple[None, list[Tensor | None]]:
        own, given = residuals
        returned: Tensor | Tensors = rule(gradients, own, *given)
        found: list[Tensor | None] = [returned] if isinstance(returned, Tensor) else [*returned]
        return None, found + [None] * (len(given) - len(found))

    def forward(results: Any, operands: Any) -> Any:
        own = factorisation(results, operands)
        return own, (own, operands)

    factorisation.defvjp(forward, backward)
    fixed = results.detach() if isinstance(results, Tensor) else tuple(each.detach() for each in results)
    return factorisation(fixed, list(operands))  # type: ignore[no-any-return]


def without_gradient(name: str, remedy: str, results: Results, *operands: Tensor) -> Results:
    def refuse(*_: Any) -> None:
        raise GradientError(f"{name} has no gradient. Use {remedy}, or detach() its operands.")

    return with_gradient(refuse, results, *operands)


def checked(result: Tensor, info: Tensor, name: str, cause: str) -> Tensor:
    """`result`, which raises if any `info` is not 0: at once in plain code, and otherwise when it is computed.

    `cause` follows the words "the matrix", and may hold `{code}` for the first such `info`.
    """
    subject = "matrix {place} of the batch" if info.ndim else "the matrix"
    codes = info.cast(dtypes.int64).reshape(-1)
    sound = dtypes.int64.max
    first = (codes != 0).where(places(codes, -1).cast(dtypes.int64) * FAILURE_CODES + codes, sound)
    first = first.pad((0, 1), value=sound).min()
    code = (first == sound).where(0, first).cast(dtypes.uint64)
    zero = Tensor._of(code._value.apply(Op.CHECK, arg=Failure("LinAlgError", f"{name}: {subject} {cause}.")).located())
    if active_trace.get() is None:
        zero.realize()
        return result
    return (zero == 0).where(result, 0)
