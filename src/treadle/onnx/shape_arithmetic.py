"""Internal: the operators that exporters compute shapes with, as rules on small arrays of sizes.

A rule takes NumPy arrays of Python objects, and the node's attributes. It gives the exact result or declines. The node
is then computed on tensors like any other, which is also what reports a fault.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle import DType, dtypes
from treadle.onnx import operators  # noqa: F401 (importing them fills the table)
from treadle.onnx.element_types import ElementType
from treadle.onnx.operators.shapes import slice_of, with_copied_sizes
from treadle.onnx.registry import OPERATORS
from treadle.onnx.sizes import EXACT_IN_FLOATS, Ratio, Size, is_whole, whole
from treadle.onnx.values import SMALL, Array, OnnxValue, values_in

Function = TypeVar("Function", bound=Callable[..., Any])


class _DeclinedError(ValueError):
    """The result is no small array of sizes."""


def _demand(condition: Any) -> None:
    if not condition:
        raise _DeclinedError


def _checked(element: Any, dtype: DType) -> Any:
    """A computed element, if `dtype` holds it exactly. Floats must not be negative, so that no zero has a sign."""
    if dtype is dtypes.bool:
        return bool(element)
    if dtype.is_float:
        _demand(dtype.itemsize >= 4)
        for part in (element.dividend, element.divisor) if isinstance(element, Ratio) else (element,):
            _demand(0 <= part <= EXACT_IN_FLOATS)
    else:
        _demand(dtype.min <= element <= dtype.max)
    return element


def rule(
    name: str, *, computes: bool = False, typed_as: int = 0, dtype: DType | None = None
) -> Callable[[Function], Function]:
    """Registers a rule. Its results have `dtype`, or by default the dtype of the input numbered `typed_as`.

    A rule that `computes` new elements gets that input's dtype as the keyword `dtype`, and declines if they overflow.
    """

    def value_of(result: Any, result_dtype: DType) -> OnnxValue:
        elements = np.asarray(result, object)
        _demand(elements.size <= SMALL)
        if computes:
            elements = _mapped(functools.partial(_checked, dtype=result_dtype), elements)
        return OnnxValue.of_sizes(elements, result_dtype)

    def register(function: Function) -> Function:
        def solve(inputs: Sequence[Any], attributes: dict[str, Any]) -> list[OnnxValue] | None:
            sources = list(values_in(inputs))
            if all(each.known is not None for each in sources) and any(each.dtype.is_float for each in sources):
                return None  # The host device computes these, with their rounding.
            arrays = [each and each.read().objects for each in inputs]
            try:
                input_dtype = inputs[typed_as].dtype
                keywords = attributes | {"dtype": input_dtype} if computes else attributes
                returned = function(*arrays, **keywords)
                result_dtype = attributes.get("to") or dtype or input_dtype
                return [value_of(each, result_dtype) for each in (returned if type(returned) is tuple else [returned])]
            except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError):
                return None

        OPERATORS[name].rule = solve
        return function

    return register


def _mapped(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _numbers(given: Any) -> list[int]:
    """An input or an attribute that says where elements go, which must not vary."""
    numbers = list(np.asarray(given, object).flat)
    _demand(all(type(each) is int for each in numbers))
    return numbers


def _integer(element: Any) -> Size:
    """A whole number as an integer. Negative floats are declined, as in `_checked`."""
    is_negative_float = isinstance(element, float) and math.copysign(1, element) < 0
    _demand(is_whole(element) and not is_negative_float)
    return whole(element)


# Moving elements.


@rule("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    _demand(x.ndim)
    return x.take(np.array(_numbers(indices), int).reshape(indices.shape), axis)


@rule("Concat")
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@rule("Unsqueeze")
def unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, _numbers(axes))


@rule("Squeeze")
def squeeze(x: Array, axes: Any = ()) -> Array:
    return x.squeeze(tuple(_numbers(axes)) or None)


@rule("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = _numbers(shape)
    _demand(min(sizes, default=0) >= -1)
    return x.reshape(sizes if allowzero else with_copied_sizes(sizes, list(x.shape)))


@rule("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm or None)


@rule("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _numbers(shape)))


@rule("Tile")
def tile(x: Array, repeats: Array) -> Array:
    _demand(x.ndim == repeats.size and math.prod(max(each, 1) for each in _numbers(repeats)) <= SMALL)
    return np.tile(x, _numbers(repeats))


@rule("Slice")
def cut(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, ends = _numbers(starts), _numbers(ends)
    axes = range(len(starts)) if axes is None else _numbers(axes)
    steps = [1] * len(starts) if steps is None else _numbers(steps)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = x.take(range(x.shape[axis])[slice_of(start, end, step, x.shape[axis])], axis)
    return x


@rule("Split")
def split_apart(
    x: Array, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Array, ...]:
    if split is None:
        return tuple(np.split(x, num_outputs or outputs, axis))
    sizes = _numbers(split)
    _demand(sum(sizes) == x.shape[axis] and min(sizes) >= 0)
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


@rule("Where", typed_as=1)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition.astype(bool), x, y)


@rule("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: OnnxValue | None = None) -> Array:
    if value is None or value.dtype is not dtypes.int64:
        raise _DeclinedError
    return np.broadcast_to(value.read().objects.reshape(()), _numbers(shape))


# Arithmetic. A float that is computed is a whole number, or a `Ratio` on its way to being rounded.


def _elementwise(name: str, function: Callable[..., Any], dtype: DType | None = None) -> None:
    def apply(*operands: Array, dtype: DType) -> Array:
        def on_integers(*elements: Any) -> Any:
            integers = [_integer(each) for each in elements]
            if dtype.is_float:
                integers = [_checked(each, dtype) for each in integers]
            return function(*integers)

        return _mapped(on_integers, *operands)

    rule(name, computes=True, dtype=dtype)(apply)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Neg": operator.neg, "Abs": abs, "Not": operator.not_,
    "And": operator.and_, "Or": operator.or_, "Min": lambda *sizes: min(sizes), "Max": lambda *sizes: max(sizes),
}  # fmt: skip
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}  # fmt: skip
for _name, _function in _ARITHMETIC.items():
    _elementwise(_name, _function)
for _name, _function in _COMPARISONS.items():
    _elementwise(_name, _function, dtypes.bool)


@rule("Mul", computes=True)
def multiply(a: Array, b: Array, *, dtype: DType) -> Array:
    def product(first: Any, second: Any) -> Any:
        size, factor = (second, first) if isinstance(first, float) else (first, second)
        if isinstance(factor, float) and not is_whole(factor):
            dividend, divisor = factor.as_integer_ratio()
            _demand(0 < dividend < SMALL)  # A factor such as 0.6 is a ratio of millions, and is rounded for every size.
            return Ratio(_integer(size) * dividend, divisor)
        return _integer(size) * _integer(factor)

    return _mapped(product, a, b)


def _truncated(dividend: Size, divisor: Size) -> Size:
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


@rule("Div", computes=True)
def divide(a: Array, b: Array, *, dtype: DType) -> Array:
    def ratio(dividend: Any, divisor: Any) -> Ratio:
        _demand(_integer(divisor) > 0)
        return Ratio(_integer(dividend), _integer(divisor))

    return _mapped(ratio if dtype.is_float else _truncated, a, b)


@rule("Mod", computes=True)
def remainder(a: Array, b: Array, *, fmod: int = 0, dtype: DType) -> Array:
    _demand(dtype.is_integer)
    return _mapped((lambda x, y: x - y * _truncated(x, y)) if fmod else operator.mod, a, b)


def _floor(element: Any) -> Size:
    return element.dividend // element.divisor if isinstance(element, Ratio) else _integer(element)


def _ceiling(element: Any) -> Size:
    if isinstance(element, Ratio):
        return (element.dividend + element.divisor - 1) // element.divisor
    return _integer(element)


@rule("Floor", computes=True)
def floor(x: Array, *, dtype: DType) -> Array:
    return _mapped(_floor, x)


@rule("Ceil", computes=True)
def ceiling(x: Array, *, dtype: DType) -> Array:
    return _mapped(_ceiling, x)


@rule("Cast", computes=True)
def cast(x: Array, *, to: ElementType, dtype: DType, **_: Any) -> Array:
    if not isinstance(to, DType):
        raise _DeclinedError
    if to is dtype:
        return x
    if to.is_integer:
        return _mapped(lambda each: _floor(each) + 0, x)  # The sum makes an integer of a bool.
    return _mapped(lambda each: _integer(each) + 0, x)


def _reduction(name: str, function: Callable[[Any], Any]) -> None:
    def reduce(x: Array, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0, dtype: DType) -> Array:
        _demand(dtype.is_integer and x.ndim == 1 and _numbers(axes) in ([], [0], [-1]) and not noop_with_empty_axes)
        return np.array([function(x.tolist())], object).reshape([1] if keepdims else [])

    rule(name, computes=True)(reduce)


_reduction("ReduceProd", math.prod)
_reduction("ReduceSum", sum)
_reduction("ReduceMin", min)
_reduction("ReduceMax", max)
