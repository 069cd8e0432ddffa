"""Activation functions. At a kink, each is written so that its gradient is PyTorch's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle.ir.ops import Op
from treadle.support.errors import ArgumentError
from treadle.tensor import complex_maths
from treadle.tensor.base import TensorBase
from treadle.tensor.complex_maths import if_complex
from treadle.tensor.precision import in_float32

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor


class Activations(TensorBase):
    __slots__ = ()

    def relu(self: Tensor) -> Tensor:
        """`max(x, 0)`."""
        value = self._value
        zero = value.filled(0)
        return self._of(value.apply(Op.LE, zero).apply(Op.WHERE, zero, value))

    def relu6(self: Tensor) -> Tensor:
        """`min(max(x, 0), 6)`."""
        return self.hardtanh(0, 6)

    def hardtanh(self: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
        """`min(max(x, min_val), max_val)`."""
        if min_val > max_val:
            raise ArgumentError(f"hardtanh needs min_val <= max_val, got {min_val} and {max_val}.")
        return (self <= min_val).where(min_val, (self >= max_val).where(max_val, self))

    @in_float32
    def leaky_relu(self: Tensor, neg_slope: float = 0.01) -> Tensor:
        """`x` where it is positive, and `neg_slope * x` elsewhere."""
        return (self > 0).where(self, self * neg_slope)

    @if_complex(complex_maths.sigmoid)
    def sigmoid(self: Tensor) -> Tensor:
        """`1 / (1 + exp(-x))`."""
        return self._function(Op.SIGMOID)

    @in_float32
    def logsigmoid(self: Tensor) -> Tensor:
        """`log(sigmoid(x))`, without overflow."""
        return -(-self).softplus()

    @in_float32
    def hardsigmoid(self: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
        """`alpha * x + beta`, kept between 0 and 1."""
        return (self * alpha + beta).hardtanh(0, 1)

    @in_float32
    def hardswish(self: Tensor) -> Tensor:
        """`x * relu6(x + 3) / 6`."""
        return self * (self + 3).relu6() / 6

    @in_float32
    def elu(self: Tensor, alpha: float = 1.0) -> Tensor:
        """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
        is_positive = self > 0
        return is_positive.where(self, is_positive.where(0, self).expm1() * alpha)

    @in_float32
    def celu(self: Tensor, alpha: float = 1.0) -> Tensor:
        """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
        if alpha <= 0:
            raise ArgumentError(f"celu needs a positive alpha, got {alpha}.")
        return (self > 0).where(self, (self / alpha).elu(alpha))

    @in_float32
    def selu(self: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
        """`gamma * elu(x, alpha)`."""
        return self.elu(alpha) * gamma

    @in_float32
    def silu(self: Tensor) -> Tensor:
        """`x * sigmoid(x)`."""
        return self * self.sigmoid()

    def swish(self: Tensor) -> Tensor:
        """The same as `silu`."""
        return self.silu()

    @in_float32
    def gelu(self: Tensor, approximate: str = "tanh") -> Tensor:
        """`x` times the normal distribution function of `x`: by its "tanh" approximation, or exactly with "none"."""
        if approximate == "none":
            return self * 0.5 * (1 + (self * math.sqrt(0.5)).erf())
        if approximate != "tanh":
            raise ArgumentError(f"gelu needs approximate to be 'tanh' or 'none', got {approximate!r}.")
        # (1 + tanh(u)) / 2 = sigmoid(2u), which does not cancel for negative u.
        return self * ((self + self * self * self * 0.044715) * math.sqrt(8 / math.pi)).sigmoid()

    @in_float32
    def quick_gelu(self: Tensor) -> Tensor:
        """`x * sigmoid(1.702 * x)`."""
        return self * (self * 1.702).sigmoid()

    @in_float32
    def softplus(self: Tensor, beta: float = 1.0) -> Tensor:
        """`log(1 + exp(beta * x)) / beta`, without overflow."""
        scaled = self if beta == 1 else self * beta
        is_negative = scaled < 0
        log_term = is_negative.where(scaled, -scaled).exp().log1p()
        return is_negative.where(0, self) + (log_term if beta == 1 else log_term / beta)

    @in_float32
    def mish(self: Tensor) -> Tensor:
        """`x * tanh(softplus(x))`."""
        return self * self.softplus().tanh()

    @in_float32
    def softsign(self: Tensor) -> Tensor:
        """`x / (1 + abs(x))`."""
        return self / (1 + self.abs())
