"""Convolutions, with any number of spatial axes: sums of products over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, TypeAlias

from treadle.ir.dtype import DType, DTypeLike
from treadle.ir.index import Index
from treadle.ir.ops import Op, Window
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.passes.windows import overlap_add
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import is_sequence, to_integer
from treadle.tensor.methods.arithmetic import TensorLike
from treadle.tensor.methods.creation import dtype_or
from treadle.tensor.methods.layers import Layers
from treadle.tensor.operands import accumulator_type, common_device, result_type

PerAxis: TypeAlias = int | Sequence[int]
Margins: TypeAlias = list[tuple[int, int]]


def per_axis(name: str, what: str, value: PerAxis, count: int, least: int = 1) -> list[int]:
    given = [to_integer(name, each) for each in (value if is_sequence(value) else [value])]
    if len(given) not in (1, count) or any(each < least for each in given):
        raise ArgumentError(f"{name} needs a {what} of {least} or more, once or for each of {count} axes, got {value}.")
    return given * (count // len(given))


def margins_of(name: str, padding: PerAxis, count: int) -> Margins:
    """One width for all axes, one for each, or a before and an after for each from the last axis back."""
    if isinstance(padding, str):
        raise ArgumentError(
            f'{name} needs padding as sizes, got {padding!r:.60}. Only nn.Conv2d and its like take "same".'
        )
    if is_sequence(padding) and len(padding) == 2 * count:
        widths = [to_integer(name, each) for each in padding]
        return list(zip(widths[::2], widths[1::2]))[::-1]
    return [(each, each) for each in per_axis(name, "padding", padding, count, least=0)]


def windows_of(name: str, first_axis: int, sizes: Sequence[Index], stride: PerAxis, dilation: PerAxis) -> list[Window]:
    taps = per_axis(name, "kernel size", [int(size) for size in sizes], len(sizes))
    steps, gaps = per_axis(name, "stride", stride, len(taps)), per_axis(name, "dilation", dilation, len(taps))
    return [Window(axis, *each) for axis, each in enumerate(zip(taps, steps, gaps), first_axis)]


def span_of(window: Window) -> int:
    return (window.size - 1) * window.dilation + 1


def windowed(name: str, node: Value, windows: Sequence[Window]) -> Value:
    sizes, spans = tuple(node.shape[window.axis] for window in windows), tuple(map(span_of, windows))
    for size, span in zip(sizes, spans):
        require(
            size - span,
            lambda at: ShapeError(f"{name} needs a padded input of at least {spans}, got {tuple(map(at, sizes))}."),
        )
    return node.apply(Op.WINDOW, arg=tuple(windows))


class Convolution(Layers):
    __slots__ = ()

    def _convolution_operands(
        self, name: str, weight: TensorLike, bias: TensorLike | None, groups: int, dtype: DTypeLike | None
    ) -> tuple[Value, Value, Value | None, DType]:
        """The input with a batch axis, the weight and the bias, all in the type of the sum; and the result's type."""
        nodes = [self._value, *(self._tensor_operand(name, each) for each in (weight, bias) if each is not None)]
        common_device(name, nodes)
        result = dtype_or(result_type(nodes), dtype)
        x, weights, *biases = (node.cast(accumulator_type(result)) for node in nodes)
        if len(weights.shape) < 3 or len(weights.shape) - len(x.shape) not in (0, 1):
            raise ShapeError(
                f"{name} needs an input (batch, channels, ...) and a weight of the same rank, 3 or more, "
                f"got {x.shape} and {weights.shape}."
            )
        if to_integer(name, groups) < 1 or weights.shape[0] % groups != 0:
            raise ShapeError(
                f"{name} needs groups that divide the weight's first axis, got {groups} for {weights.shape}."
            )
        return x.reshape((1, *x.shape)[-len(weights.shape) :]), weights, next(iter(biases), None), result

    def _with_bias(self, name: str, sums: Value, bias: Value | None, dtype: DType) -> Self:
        if bias is not None:
            if bias.shape != sums.shape[1:2]:
                raise ShapeError(f"{name} needs a bias of shape {sums.shape[1:2]}, got {bias.shape}.")
            sums += bias.reshape((*bias.shape, *[1] * (len(sums.shape) - 2))).expand(sums.shape)
        return self._of(sums.reshape(sums.shape[-self.ndim :]).cast(dtype))

    def conv2d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Convolves (batch, channels, ...) with a `weight` of (outputs, channels / groups, ...), in any dimension.

        `padding` is one width, one for each spatial axis, or a before and an after for each from the last axis back.
        """
        name = "conv2d"
        x, weights, biases, result = self._convolution_operands(name, weight, bias, groups, dtype)
        (batch, channels, *_), (outputs, inputs, *taps) = x.shape, weights.shape
        if channels != inputs * groups:
            raise ShapeError(
                f"{name} with a weight of {weights.shape} in {groups} groups needs {inputs * groups} channels, "
                f"got shape {self.shape}."
            )
        x = self._of(x).pad([None, None, *margins_of(name, padding, len(taps))])._value
        x = windowed(
            name, x.reshape((batch, groups, 1, inputs, *x.shape[2:])), windows_of(name, 4, taps, stride, dilation)
        )
        places = x.shape[4 : 4 + len(taps)]
        shape = (batch, groups, outputs // groups, inputs, *places, *taps)
        terms = x.expand(shape) * weights.reshape((1, *shape[1:4], *[1] * len(taps), *taps)).expand(shape)
        sums = terms.reduce(Op.ADD, [3, *range(4 + len(taps), len(shape))])
        return self._with_bias(name, sums.reshape((batch, outputs, *places)), biases, result)

    def conv_transpose2d(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
    ) -> Self:
        """The adjoint of `conv2d`, for a `weight` of (channels, outputs / groups, ...), in any dimension."""
        name = "conv_transpose2d"
        x, weights, biases, result = self._convolution_operands(name, weight, bias, groups, None)
        (batch, channels, *places), (inputs, outputs, *taps) = x.shape, weights.shape
        if channels != inputs:
            raise ShapeError(f"{name} with a weight of {weights.shape} needs {inputs} channels, got {self.shape}.")
        windows, ones = windows_of(name, 4, taps, stride, dilation), [1] * len(taps)
        extras = per_axis(name, "output_padding", output_padding, len(taps), least=0)
        if any(extra >= max(window.step, window.dilation) for extra, window in zip(extras, windows)):
            raise ArgumentError(f"{name} needs an output_padding below the stride or dilation, got {output_padding}.")
        shape = (batch, groups, inputs // groups, outputs, *places, *taps)
        terms = x.reshape((*shape[:3], 1, *places, *ones)).expand(shape)
        terms *= weights.reshape((1, *shape[1:4], *ones, *taps)).expand(shape)
        sizes = [(size - 1) * each.step + span_of(each) + extra for size, each, extra in zip(places, windows, extras)]
        sums = overlap_add(terms.reduce(Op.ADD, [2]), windows, (batch, groups, 1, outputs, *sizes))
        if 0 in shape:  # A sum of nothing, unlike a constant, still gives its operands a gradient.
            sums = terms.reduce(Op.ADD, range(len(shape))).reshape(()).expand(sums.shape)
        margins = margins_of(name, padding, len(taps))
        for size, (before, after) in zip(sizes, margins):
            require(size - before - after - 1, lambda _: ShapeError(f"{name} with padding {padding} has no output."))
        whole = self._of(sums.reshape((batch, groups * outputs, *sizes)))
        cropped = whole.pad([None, None, *((-before, -after) for before, after in margins)])
        return self._with_bias(name, cropped._value, biases, result)
