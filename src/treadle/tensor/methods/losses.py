"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.ir.dtype import dtypes, index_dtype
from treadle.ir.index import high
from treadle.ir.node import with_size
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import require_rank, to_integer
from treadle.tensor.base import TensorBase, TensorLike
from treadle.tensor.data import value_from_data
from treadle.tensor.operands import common_size, conformed, resized
from treadle.tensor.precision import in_float32
from treadle.tensor.subscripts import checked_positions

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

LEAST_LOG = -100.0
LEAST_VARIANCE = 1e-12
"""PyTorch's floors, which keep binary cross entropy and its gradient finite at probabilities of 0 and 1."""


def _require_share(name: str, label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"{name} needs a label_smoothing from 0 to 1, got {label_smoothing}.")


class Losses(TensorBase):
    __slots__ = ()

    def _reduced_loss(self: Tensor, name: str, reduction: str, weights: Tensor | None = None) -> Tensor:
        if reduction not in ("mean", "sum", "none"):
            raise ArgumentError(f"{name} needs a reduction of 'mean', 'sum' or 'none', got {reduction!r}.")
        if reduction != "mean":
            return self.sum() if reduction == "sum" else self
        if weights is None:
            return self.mean()
        return self.sum() / weights.sum()

    def _targets(self: Tensor, name: str, targets: TensorLike) -> Tensor:
        """They must have this tensor's very shape: broadcasting (n, 1) with (n,) gives a plausible but wrong loss."""
        node, operand = self._value, self._operand(name, targets)
        shape, problem = getattr(operand, "shape", ()), name + " needs targets of the input's shape {}, got {}."
        if len(shape) != len(node.shape):
            raise ShapeError(problem.format(node.shape, shape))
        for size, given in zip(node.shape, shape):
            common_size(size, given, problem, node.shape, shape)
        return self._of(conformed(name, operand, node))

    def _class_axis(self: Tensor, name: str) -> int:
        require_rank(name, self.shape, 1)
        return min(self.ndim - 1, 1)

    def _class_weights(self: Tensor, name: str, weight: TensorLike, axis: int) -> Tensor:
        """One weight for each class, along `axis`."""
        node, classes = self._tensor_operand(name, weight), self.shape[axis]
        if node.shape != (classes,):
            raise ShapeError(f"{name} needs a weight for each of {classes} classes, got shape {node.shape}.")
        return self._of(node.cast(self.dtype).reshape(with_size((1,) * self.ndim, axis, classes)))

    def _labels(
        self: Tensor, name: str, labels: TensorLike, axis: int, ignore_index: int | None
    ) -> tuple[Tensor, Tensor]:
        """Where the class along `axis` is the labelled one, and which labels count."""
        node, shape = self._require_integers(name, labels), self.shape
        wanted, classes = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
        problem = name + " needs labels of shape {} for an input of shape {}, got {}."
        if len(node.shape) != len(wanted):
            raise ShapeError(problem.format(wanted, shape, node.shape))
        for size, given in zip(wanted, node.shape):
            common_size(size, given, problem, wanted, shape, node.shape)
        chosen = self._of(resized(node, wanted))
        counts = chosen.ones_like(dtypes.bool)
        if ignore_index is not None:
            counts = ~chosen._equals(to_integer(name, ignore_index))
        # As unsigned integers, negative labels are out of range, and do not count from the end.
        checked = checked_positions(counts.where(chosen, 0)._value.cast(dtypes.uint64), classes, node.device)
        dtype = index_dtype(high(classes))
        every_class = Value.iota(classes, dtype, self._device).reshape(with_size((1,) * len(shape), axis, classes))
        return self._of(checked.cast(dtype)).unsqueeze(axis) == self._of(every_class), counts

    def _class_loss(
        self: Tensor,
        name: str,
        labels: TensorLike,
        axis: int,
        weight: TensorLike | None,
        ignore_index: int | None,
        smoothing: float,
        reduction: str,
        from_logits: bool,
    ) -> Tensor:
        """A mask picks the class. Unlike a gather, it fuses with the softmax in the gradient too."""
        _require_share(name, smoothing)
        is_label, counts = self._labels(name, labels, axis, ignore_index)
        scores = self - self._peak((axis,)) if from_logits else self
        normaliser = (
            scores.exp().sum(axis, keepdim=True).log()
            if from_logits
            else self.zeros(dtype=self.dtype, device=self._device)
        )
        losses = normaliser - is_label.where(scores, 0).sum(axis, keepdim=True)
        shares, class_weights = counts._as(self.dtype), None
        if weight is not None:
            class_weights = self._class_weights(name, weight, axis)
            picked = is_label.where(class_weights, 0).sum(axis, keepdim=True)
            losses, shares = losses * picked, shares * picked.squeeze(axis)
        if smoothing:
            surprises = normaliser - scores if class_weights is None else (normaliser - scores) * class_weights
            losses = losses * (1 - smoothing) + surprises.mean(axis, keepdim=True) * smoothing
        return counts.where(losses.squeeze(axis), 0)._reduced_loss(name, reduction, shares)

    @in_float32
    def binary_crossentropy(self: Tensor, Y: TensorLike, reduction: str = "mean") -> Tensor:
        """The cross entropy of these probabilities with the targets `Y`. A probability outside 0 to 1 gives NaN."""
        name = "binary_crossentropy"
        targets, fixed = self._targets(name, Y), self.detach()
        is_certain = fixed * (1 - fixed) < LEAST_VARIANCE
        safe = is_certain.where(0.5, self)
        log_yes = is_certain.where(fixed.log().maximum(LEAST_LOG), safe.log())
        log_no = is_certain.where((-fixed)._log1p().maximum(LEAST_LOG), (-safe)._log1p())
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
        bend = is_negative.where(self, -self).exp()._log1p()
        losses = is_negative.where(-positive, 1 - targets) * self + (1 - targets + positive) * bend
        return losses._reduced_loss(name, reduction)

    @in_float32
    def sparse_categorical_crossentropy(
        self: Tensor, Y: TensorLike, ignore_index: int = -1, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        """The cross entropy of logits, whose last axis is the class, with the class indices `Y`.

        Labels equal to `ignore_index` do not count. Any other that is out of range raises `IndexError`.
        """
        name = "sparse_categorical_crossentropy"
        require_rank(name, self.shape, 1)
        return self._class_loss(name, Y, self.ndim - 1, None, ignore_index, label_smoothing, reduction, True)

    @in_float32
    def cross_entropy(
        self: Tensor, Y: TensorLike, reduction: str = "mean", label_smoothing: float = 0.0, *,
        weight: TensorLike | None = None, ignore_index: int | None = -100,
    ) -> Tensor:  # fmt: skip
        """The cross entropy of logits, whose axis 1 is the class, with class indices or with probabilities.

        `weight` has an entry for each class. Labels equal to `ignore_index` do not count.
        """
        name = "cross_entropy"
        axis, given = (
            self._class_axis(name),
            Y._value if isinstance(Y, TensorBase) else value_from_data(Y, None, self._device),
        )
        if given.dtype.is_integer and len(given.shape) != self.ndim:
            return self._class_loss(name, self._of(given), axis, weight, ignore_index, label_smoothing, reduction, True)
        if len(given.shape) != self.ndim or not given.dtype.is_float:
            raise DTypeError(f"{name} needs integer labels, or floats of shape {self.shape}, got {Y!r:.60}.")
        _require_share(name, label_smoothing)
        shares = self._targets(name, self._of(given))
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / max(int(self.shape[axis]), 1)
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
        return self._class_loss("nll_loss", Y, self._class_axis("nll_loss"), weight, ignore_index, 0, reduction, False)
