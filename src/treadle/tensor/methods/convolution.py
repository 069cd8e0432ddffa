"""Convolutions, with any number of spatial axes: sums of products over windows."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from treadle.ir.dimensions import (
    are_equal,
    are_same_shape,
    hints_in,
    is_empty,
    resolved,
)
from treadle.ir.dtype import DType, DTypeLike
from treadle.ir.node import with_size
from treadle.ir.ops import Op
from treadle.lazy.trace import require
from treadle.lazy.value import Value
from treadle.passes.windows import overlap_add
from treadle.support.errors import ArgumentError, ShapeError
from treadle.tensor.arguments import dtype_or, to_integer
from treadle.tensor.autocast import Rounding
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import accumulator_type, along, common_device, resized, result_type, with_rank
from treadle.tensor.windows import PerAxis, margins_of, per_axis, span_of, windowed, windows_of

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


FIRST_SPATIAL_AXIS = 4
"""The terms of a convolution have a batch axis, one for groups and two for channels; then places, and then taps."""


class _Operands(NamedTuple):
    """The three values are in the dtype of the sum."""

    x: Value
    """It always has a batch axis."""
    weights: Value
    bias: Value | None
    result: DType
    rounding: Rounding
    """What autocast has done to `x` and `weights`."""


class Convolution(TensorBase):
    __slots__ = ()

    def _convolution_operands(
        self: Tensor, name: str, weight: TensorLike, bias: TensorLike | None, groups: int, dtype: DTypeLike | None
    ) -> _Operands:
        values = [self._value, *(self._tensor_operand(name, each) for each in (weight, bias) if each is not None)]
        common_device(name, values)
        result = dtype_or(result_type(values), dtype)
        x, weights, *biases = (value.cast(accumulator_type(result)) for value in values)
        if len(weights.shape) < 3 or len(weights.shape) - len(x.shape) not in (0, 1):
            raise ShapeError(
                f"{name} needs an input (batch, channels, ...) and a weight of the same rank, 3 or more, "
                f"got {self.shape} and {hints_in(weights.shape)}."
            )
        if groups < 1 or not are_equal(weights.shape[0] % groups, 0):
            raise ShapeError(
                f"{name} needs groups that divide the weight's first axis, got {groups} for {hints_in(weights.shape)}."
            )
        # A window has a constant number of taps.
        first, second, *taps = map(resolved, weights.shape)
        weights = resized(weights, (first // groups * groups, second, *map(int, taps)))
        x = x.reshape(with_rank(x.shape, len(weights.shape)))
        rounding = Rounding.of(values[:2], x.dtype)
        return _Operands(rounding.factor(x), rounding.factor(weights), biases[0] if biases else None, result, rounding)

    def _with_bias(self: Tensor, name: str, sums: Value, bias: Value | None, dtype: DType) -> Tensor:
        if bias is not None:
            wanted = (sums.shape[1],)
            if not are_same_shape(bias.shape, wanted):
                raise ShapeError(f"{name} needs a bias of shape {hints_in(wanted)}, got {hints_in(bias.shape)}.")
            sums += along(resized(bias, wanted), 1, len(sums.shape)).expand(sums.shape)
        return self._of(sums.reshape(sums.shape[-self.ndim :]).cast(dtype))  # An input with no batch axis gets none.

    def conv2d(
        self: Tensor,
        weight: TensorLike,
        bias: TensorLike | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Convolves (batch, channels, ...) with a `weight` of (outputs, channels / groups, ...), in any dimension.

        `padding` is one width, one for each spatial axis, or a before and an after for each from the last axis back.
        """
        name, groups = "conv2d", to_integer("conv2d", groups)
        x, weights, biases, result, rounding = self._convolution_operands(name, weight, bias, groups, dtype)
        (batch, channels, *_), (outputs, inputs, *taps) = x.shape, weights.shape
        if not are_equal(channels, inputs * groups):
            raise ShapeError(
                f"{name} with a weight of {hints_in(weights.shape)} in {groups} groups needs "
                f"{hints_in(inputs * groups)} channels, got shape {self.shape}."
            )
        x = resized(x, with_size(x.shape, 1, inputs * groups))
        x = self._of(x).pad([None, None, *margins_of(name, padding, len(taps))])._value
        windows = windows_of(name, FIRST_SPATIAL_AXIS, taps, stride, dilation)
        x = windowed(name, x.reshape((batch, groups, 1, inputs, *x.shape[2:])), windows)
        first_tap_axis, ones = FIRST_SPATIAL_AXIS + len(taps), [1] * len(taps)
        places = x.shape[FIRST_SPATIAL_AXIS:first_tap_axis]
        shape = (batch, groups, outputs // groups, inputs, *places, *taps)
        terms = x.expand(shape) * weights.reshape((1, groups, outputs // groups, inputs, *ones, *taps)).expand(shape)
        sums = terms.reduce(Op.ADD, [3, *range(first_tap_axis, len(shape))])  # Over the inputs and the taps.
        return self._with_bias(name, rounding.sums(sums.reshape((batch, outputs, *places))), biases, result)

    def conv_transpose2d(
        self: Tensor,
        weight: TensorLike,
        bias: TensorLike | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
    ) -> Tensor:
        """The adjoint of `conv2d`, for a `weight` of (channels, outputs / groups, ...), in any dimension."""
        name, groups = "conv_transpose2d", to_integer("conv_transpose2d", groups)
        x, weights, biases, result, rounding = self._convolution_operands(name, weight, bias, groups, None)
        (batch, channels, *places), (inputs, outputs, *taps) = x.shape, weights.shape
        if not are_equal(channels, inputs):
            given = hints_in(weights.shape)
            raise ShapeError(f"{name} with a weight of {given} needs {given[0]} channels, got {self.shape}.")
        if is_empty(tuple(places)):
            places = [0 if are_equal(size, 0) else size for size in places]
        x = resized(x, (batch, inputs, *places))
        windows, ones = windows_of(name, FIRST_SPATIAL_AXIS, taps, stride, dilation), [1] * len(taps)
        extras = per_axis(name, "output_padding", output_padding, len(taps), least=0)
        if any(extra >= max(window.step, window.dilation) for extra, window in zip(extras, windows)):
            raise ArgumentError(f"{name} needs an output_padding below the stride or dilation, got {output_padding}.")
        shape = (batch, groups, inputs // groups, outputs, *places, *taps)
        terms = x.reshape((batch, groups, inputs // groups, 1, *places, *ones)).expand(shape)
        terms *= weights.reshape((1, groups, inputs // groups, outputs, *ones, *taps)).expand(shape)
        sizes = [(size - 1) * each.step + span_of(each) + extra for size, each, extra in zip(places, windows, extras)]
        sums = overlap_add(terms.reduce(Op.ADD, [2]), windows, (batch, groups, 1, outputs, *sizes))
        if 0 in shape:  # A sum of nothing, unlike a constant, still gives its operands a gradient.
            sums = terms.reduce(Op.ADD, range(len(shape))).reshape(()).expand(sums.shape)
        margins = margins_of(name, padding, len(taps))
        for size, (before, after) in zip(sizes, margins):
            require(size - before - after - 1, lambda _: ShapeError(f"{name} with padding {padding} has no output."))
        whole = self._of(sums.reshape((batch, groups * outputs, *sizes)))
        cropped = whole.pad([None, None, *((-before, -after) for before, after in margins)])
        return self._with_bias(name, rounding.sums(cropped._value), biases, result)
