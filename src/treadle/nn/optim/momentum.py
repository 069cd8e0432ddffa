"""Optimisers that keep one running sum of gradients for each parameter."""

import math
from collections.abc import Iterable

from treadle import ArgumentError, DTypeError, Tensor, autocast
from treadle.nn.initial import also_spelled
from treadle.nn.optim.base import LearningRate, Optimizer, norm


class _Momentum(Optimizer):
    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate, momentum: float, weight_decay: float, nesterov: bool,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        self._require_not_negative(momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, lr, maximize)
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        self.momentum_buffer = self._zeros() if momentum else []

    def _state(self) -> list[list[Tensor]]:
        return [self.momentum_buffer]

    def _with_momentum(self, number: int, push: Tensor) -> Tensor:
        if not self.momentum:
            return push
        velocity = self.momentum_buffer[number]
        velocity.assign(self.momentum * velocity + push)
        return push + self.momentum * velocity if self.nesterov else velocity


class SGD(_Momentum):
    """Stochastic gradient descent, with PyTorch's momentum, dampening and weight decay."""

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, momentum: float = 0.0, dampening: float = 0.0,
        weight_decay: float = 0.0, nesterov: bool = False, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        if nesterov and (not momentum or dampening):
            raise ArgumentError(f"SGD with nesterov needs momentum and no dampening, got {momentum} and {dampening}.")
        super().__init__(params, lr, momentum, weight_decay, nesterov, maximize)
        self.dampening = dampening

    def _factors(self, updates: Tensor) -> list[Tensor]:
        # A parameter's first gradient is not dampened.
        return [1 - (updates > 1).cast(updates.dtype) * self.dampening] if self.momentum and self.dampening else []

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        if factors:
            gradient = gradient * factors[0]
        return weight - lr * self._with_momentum(number, gradient)


class LARS(_Momentum):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017).

    Each tensor's rate is `lr * trust_coefficient * |w| / (|g| + weight_decay * |w|)`, or `lr` where either norm is 0.
    The rate is applied before the momentum. `trust_coefficient` may be given as `tcoef`.
    """

    @also_spelled(tcoef="trust_coefficient")
    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, momentum: float = 0.9, weight_decay: float = 1e-4, *,
        nesterov: bool = False, trust_coefficient: float = 1e-3,
    ) -> None:  # fmt: skip
        self._require_not_negative(trust_coefficient=trust_coefficient)
        super().__init__(params, lr, momentum, weight_decay, nesterov)
        self.trust_coefficient = trust_coefficient

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        weight_norm, gradient_norm = norm(weight), norm(gradient)
        ratio = self.trust_coefficient * weight_norm / (gradient_norm + self.weight_decay * weight_norm)
        trust = ((weight_norm == 0) | (gradient_norm == 0)).where(1, ratio)
        return weight - self._with_momentum(number, lr * trust * (gradient + self.weight_decay * weight))


class Muon(_Momentum):
    """Momentum, made nearly orthogonal by a Newton-Schulz iteration (Jordan and others, 2024), as PyTorch has it.

    It is for weights of two or more axes, each taken as a matrix with a row for each output; give the others to
    `AdamW`, in an `OptimizerGroup`. The iteration runs in float32, where PyTorch's runs in bfloat16. `adjust_lr_fn`
    scales each matrix's rate: "original" by `sqrt(max(1, rows / columns))`, and "match_rms_adamw" by
    `0.2 * sqrt(max(rows, columns))`.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(f"Muon needs adjust_lr_fn to be 'original' or 'match_rms_adamw', got {adjust_lr_fn!r}.")
        self._require_not_negative(eps=eps, ns_steps=ns_steps)
        super().__init__(params, lr, momentum, weight_decay, nesterov)
        self._require_matrices(param for param in self.params if param.requires_grad)
        self.ns_coefficients, self.eps, self.ns_steps, self.adjust_lr_fn = ns_coefficients, eps, ns_steps, adjust_lr_fn

    def _require_matrices(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.ndim < 2:
                raise ArgumentError(
                    f"Muon needs weights of 2 or more axes, got shape {param.shape}. Give that to AdamW."
                )
            if param.is_complex():
                raise DTypeError(f"Muon needs real weights, got {param.dtype}. Give those to AdamW.")

    def schedule_step(self) -> list[Tensor]:
        """Writes one step and returns the tensors to compute. A parameter whose `grad` is None stays as it is."""
        self._require_matrices(param for param in self.params if param.grad is not None)
        return super().schedule_step()

    @autocast(None)  # A step may be taken inside the block that holds the forward pass.
    def _orthogonalised(self, wide: Tensor) -> Tensor:
        linear, cubic, quintic = self.ns_coefficients
        wide = wide / norm(wide).maximum(self.eps)
        for _ in range(self.ns_steps):
            gram = wide @ wide.T
            wide = linear * wide + (cubic * gram + quintic * (gram @ gram)) @ wide
        return wide

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        matrix = self._with_momentum(number, (1 - self.momentum) * gradient).flatten(1)
        rows, columns = map(int, matrix.shape)
        direction = self._orthogonalised(matrix.T).T if rows > columns else self._orthogonalised(matrix)
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        return weight * (1 - lr * self.weight_decay) - lr * scale * direction.reshape(weight.shape)
