"""Optimisers that divide the running mean of the gradient by its running root mean square."""

import math
from collections.abc import Iterable

import numpy as np

from treadle import ArgumentError, Tensor
from treadle.nn.optim.base import LearningRate, Optimizer, norm


def _bias_correction(beta: float, updates: Tensor) -> Tensor:
    """`1 / (1 - beta ** updates)`. Written with tanh, because that difference loses most of its digits near 1."""
    if beta == 0:
        return updates.ones_like()
    return 0.5 + 0.5 / (updates * (-0.5 * math.log(beta))).tanh()


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as PyTorch has it. `betas` may also be given as `b1` and `b2`.

    `weight_decay` is added to the gradient, unless `decoupled_weight_decay` makes this `AdamW`.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False,
        decoupled_weight_decay: bool = False, b1: float | None = None, b2: float | None = None,
    ) -> None:  # fmt: skip
        name = type(self).__name__
        if np.shape(betas) != (2,):
            raise ArgumentError(f"{name} needs betas to be a pair, got {betas!r}. To give them apart, name b1 and b2.")
        first = betas[0] if b1 is None else b1
        second = betas[1] if b2 is None else b2
        self.betas = (float(first), float(second))
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ArgumentError(f"{name} needs betas from 0 up to but without 1, got {self.betas}.")
        self._require_not_negative(eps=eps, weight_decay=weight_decay)
        super().__init__(params, lr, maximize)
        self.eps, self.weight_decay, self.decoupled_weight_decay = eps, weight_decay, decoupled_weight_decay
        self.exp_avg, self.exp_avg_sq = self._zeros(), self._zeros()
        self.max_exp_avg_sq = self._zeros() if amsgrad else []

    def _state(self) -> list[list[Tensor]]:
        return [self.exp_avg, self.exp_avg_sq, self.max_exp_avg_sq]

    def _factors(self, updates: Tensor) -> list[Tensor]:
        return [_bias_correction(beta, updates) for beta in self.betas]

    def _direction(self, number: int, gradient: Tensor, corrections: tuple[Tensor, ...]) -> Tensor:
        (first, second), mean, square = self.betas, self.exp_avg[number], self.exp_avg_sq[number]
        mean.assign(first * mean + (1 - first) * gradient)
        square.assign(second * square + (1 - second) * gradient.square())
        if self.max_exp_avg_sq:
            square = self.max_exp_avg_sq[number].assign(self.max_exp_avg_sq[number].maximum(square))
        return mean * corrections[0] / ((square * corrections[1]).sqrt() + self.eps)

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        if self.weight_decay and self.decoupled_weight_decay:
            weight = weight * (1 - lr * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        return weight - lr * self._direction(number, gradient, factors)


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.01, amsgrad: bool = False, *, maximize: bool = False,
        b1: float | None = None, b2: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True, b1=b1, b2=b2
        )


class LAMB(Adam):
    """`AdamW` with each tensor's step scaled to `lr` times that tensor's norm (You and others, 2020).

    A step is left unscaled where it, or the tensor, is all zeros.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6, weight_decay: float = 0.0, *, b1: float | None = None, b2: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True, b1=b1, b2=b2)

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        step = self._direction(number, gradient, factors) + self.weight_decay * weight
        weight_norm, step_norm = norm(weight), norm(step)
        trust = ((weight_norm == 0) | (step_norm == 0)).where(1, weight_norm / step_norm)
        return weight - lr * trust * step
