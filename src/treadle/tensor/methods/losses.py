"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dimensions import (
    are_same_shape,
    hints_in,
)
from treadle.ir.dtype import dtypes, index_dtype
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import require_rank, to_index
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.operands import along, conformed, require_shape, resized
from treadle.tensor.precision import in_float32
from treadle.tensor.subscripts import checked_unsigned

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

LEAST_LOG = -100.0
LEAST_VARIANCE = 1e-12
"""PyTorch's floors, which keep binary cross entropy and its gradient finite at probabilities of 0 and 1."""


def _require_smoothing(name: str, label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"{name} needs a label_smoothing from 0 to 1, got {label_smoothing}.")


class Losses(TensorBase):
    __slots__ = ()

    def _reduced_loss(self: Tensor, name: str, reduction: str, weights: Tensor | None = None) -> Tensor:
        if reduction not in ("mean", "sum", "none"):
            raise ArgumentError(f"{name} needs a reduction of 'mean', 'sum' or 'none', got {reduction!r}.")
        if reduction == "none":
            return self
        if reduction == "sum":
            return self.sum()
        return self.mean() if weights is None else self.sum() / weights.sum()

    def _targets(self: Tensor, name: str, targets: TensorLike) -> Tensor:
        """Targets must have this tensor's shape: broadcasting (n, 1) with (n,) gives a plausible but wrong loss."""
        value, operand = self._value, self._operand(name, targets)
        shape, problem = getattr(operand, "shape", ()), name + " needs targets of the input's shape {}, got {}."
        require_shape(shape, value.shape, problem, value.shape, shape)
        return self._of(conformed(name, operand, value))

    def _class_axis(self: Tensor, name: str) -> int:
        require_rank(name, self._shape, 1)
        return min(self.ndim - 1, 1)

    def _class_weights(self: Tensor, name: str, weight: TensorLike, axis: int) -> Tensor:
        """One weight for each class, along `axis`."""
        value, classes = self._tensor_operand(name, weight), self._shape[axis]
        if not are_same_shape(value.shape, (classes,)):
            raise ShapeError(
                f"{name} needs a weight for each of {hints_in(classes)} classes, got shape {hints_in(value.shape)}."
            )
        return self._of(along(value.cast(self.dtype), axis, self.ndim))

    def _labels(
        self: Tensor, name: str, labels: TensorLike, axis: int, ignore_index: int | None
    ) -> tuple[Tensor, Tensor]:
        """The labels as positions along `axis`, and which of them count."""
        value, shape = self._require_integers(name, labels), self._shape
        wanted, classes = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
        problem = name + " needs labels of shape {} for an input of shape {}, got {}."
        require_shape(value.shape, wanted, problem, wanted, shape, value.shape)
        chosen = self._of(resized(value, wanted))
        is_counted = chosen.ones_like(dtypes.bool)
        if ignore_index is not None:
            is_counted = ~chosen._equals(to_index(name, ignore_index))
        checked = checked_unsigned(is_counted.where(chosen, 0)._value, classes)
        return self._of(checked).unsqueeze(axis), is_counted

    def _class_loss(
        self: Tensor, name: str, labels: TensorLike, axis: int, weight: TensorLike | None, ignore_index: int | None,
        reduction: str, smoothing: float = 0, from_logits: bool = True,
    ) -> Tensor:  # fmt: skip
        """The cross entropy of these logits, or log-probabilities, with class indices."""
        _require_smoothing(name, smoothing)
        positions, is_counted = self._labels(name, labels, axis, ignore_index)
        dtype = index_dtype(self._shape[axis])
        every_class = along(Value.iota(self._shape[axis], dtype, self._device), axis, self.ndim)
        is_label = positions._as(dtype) == self._of(every_class)
        if from_logits:
            scores = self - self._peak((axis,))
            normaliser = scores.exp().sum(axis, keepdim=True).log()
            # Whole rows are read anyway. A mask, unlike a gather, picks from them in the kernel that computes them.
            losses = normaliser - is_label.where(scores, 0).sum(axis, keepdim=True)
        else:
            scores, normaliser = self, self.zeros(dtype=self.dtype, device=self._device)
            losses = normaliser - scores._at(axis, positions)
        shares, class_weights = is_counted._as(self.dtype), None
        if weight is not None:
            class_weights = self._class_weights(name, weight, axis)
            picked = is_label.where(class_weights, 0).sum(axis, keepdim=True)
            losses, shares = losses * picked, shares * picked.squeeze(axis)
        if smoothing:
            every_loss = normaliser - scores
            if class_weights is not None:
                every_loss = every_loss * class_weights
            losses = losses * (1 - smoothing) + every_loss.mean(axis, keepdim=True) * smoothing
        return is_counted.where(losses.squeeze(axis), 0)._reduced_loss(name, reduction, shares)

    @in_float32
    def mse_loss(self: Tensor, target: TensorLike, reduction: str = "mean") -> Tensor:
        """The squared difference from `target`, which has this tensor's shape."""
        return (self - self._targets("mse_loss", target)).square()._reduced_loss("mse_loss", reduction)

    @in_float32
    def binary_crossentropy(self: Tensor, Y: TensorLike, reduction: str = "mean") -> Tensor:
        """The cross entropy of these probabilities with the targets `Y`. A probability outside 0 to 1 gives NaN."""
        name = "binary_crossentropy"
        targets, fixed = self._targets(name, Y), self.detach()
        is_certain = fixed * (1 - fixed) < LEAST_VARIANCE
        safe = is_certain.where(0.5, self)
        log_yes = is_certain.where(fixed.log().maximum(LEAST_LOG), safe.log())
        log_no = is_certain.where((-fixed).log1p().maximum(LEAST_LOG), (-safe).log1p())
        # At the floors the logarithms are constants, so a term whose value is 0 carries PyTorch's gradient.
        slope = is_certain.where((fixed - targets.detach()) / LEAST_VARIANCE, 0)
        losses = (targets - 1) * log_no - targets * log_yes + slope * (self - fixed)
        return losses._reduced_loss(name, reduction)

    @in_float32
    def binary_crossentropy_logits(
        self: Tensor, Y: TensorLike, reduction: str = "mean", pos_weight: TensorLike | None = None
    ) -> Tensor:
        """`binary_crossentropy` of `sigmoid(self)`, without overflow. `pos_weight` scales the positive term."""
        name = "binary_crossentropy_logits"
        positive = targets = self._targets(name, Y)
        if pos_weight is not None:
            positive = targets * self._of(conformed(name, self._operand(name, pos_weight), self._value))
        # softplus(x) and softplus(-x) share this term.
        is_negative = self < 0
        log_term = is_negative.where(self, -self).exp().log1p()
        losses = is_negative.where(-positive, 1 - targets) * self + (1 - targets + positive) * log_term
        return losses._reduced_loss(name, reduction)

    @in_float32
    def sparse_categorical_crossentropy(
        self: Tensor, Y: TensorLike, ignore_index: int = -1, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        """The cross entropy of logits, whose last axis is the class, with the class indices `Y`.

        Labels equal to `ignore_index` do not count. Any other that is out of range raises `IndexError`.
        """
        name = "sparse_categorical_crossentropy"
        require_rank(name, self._shape, 1)
        return self._class_loss(name, Y, self.ndim - 1, None, ignore_index, reduction, label_smoothing)

    @in_float32
    def cross_entropy(
        self: Tensor, Y: TensorLike, reduction: str = "mean", label_smoothing: float = 0.0, *,
        weight: TensorLike | None = None, ignore_index: int | None = -100,
    ) -> Tensor:  # fmt: skip
        """The cross entropy of logits, whose axis 1 is the class, with class indices or with probabilities.

        `weight` has an entry for each class. Labels equal to `ignore_index` do not count.
        """
        name = "cross_entropy"
        axis, given = self._class_axis(name), self._as_value(Y)
        if given.dtype.is_integer and len(given.shape) != self.ndim:
            return self._class_loss(name, self._of(given), axis, weight, ignore_index, reduction, label_smoothing)
        if len(given.shape) != self.ndim or not given.dtype.is_float:
            raise DTypeError(f"{name} needs integer labels, or floats of shape {self.shape}, got {Y!r:.60}.")
        _require_smoothing(name, label_smoothing)
        shares = self._targets(name, self._of(given))
        if label_smoothing:
            classes = self._shape[axis]
            divisor = max(classes, 1) if isinstance(classes, int) else self.full((), classes, self.dtype, self._device)
            shares = shares * (1 - label_smoothing) + label_smoothing / divisor
        if weight is not None:
            shares = shares * self._class_weights(name, weight, axis)
        return (-(self.log_softmax(axis) * shares).sum(axis))._reduced_loss(name, reduction)

    @in_float32
    def nll_loss(
        self: Tensor,
        Y: TensorLike,
        weight: TensorLike | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Minus the log-probability of each class in `Y`, where axis 1 is the class. `weight` has an entry for each."""
        axis = self._class_axis("nll_loss")
        return self._class_loss("nll_loss", Y, axis, weight, ignore_index, reduction, from_logits=False)
