"""Activation functions. At a kink, each is written so that its gradient is PyTorch's."""

from __future__ import annotations

import math
from typing import Self

from treadle.ir.ops import Op
from treadle.support.errors import ArgumentError
from treadle.tensor.methods.maths import Maths, in_float32


class Activations(Maths):
    __slots__ = ()

    def relu(self) -> Self:
        """`max(x, 0)`."""
        node = self._value
        zero = node.filled(0)
        return self._of(node.apply(Op.LE, zero).apply(Op.WHERE, zero, node))

    def relu6(self) -> Self:
        """`min(max(x, 0), 6)`."""
        return self.hardtanh(0, 6)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        """`min(max(x, min_val), max_val)`."""
        if min_val > max_val:
            raise ArgumentError(f"hardtanh needs min_val <= max_val, got {min_val} and {max_val}.")
        return (self <= min_val).where(min_val, (self >= max_val).where(max_val, self))

    @in_float32
    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        """`x` where it is positive, and `neg_slope * x` elsewhere."""
        return (self > 0).where(self, self * neg_slope)

    def sigmoid(self) -> Self:
        """`1 / (1 + exp(-x))`."""
        return self._function(Op.SIGMOID)

    @in_float32
    def logsigmoid(self) -> Self:
        """`log(sigmoid(x))`, without overflow."""
        return -(-self).softplus()

    @in_float32
    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * x + beta`, kept between 0 and 1."""
        return (self * alpha + beta).hardtanh(0, 1)

    @in_float32
    def hardswish(self) -> Self:
        """`x * relu6(x + 3) / 6`."""
        return self * (self + 3).relu6() / 6

    @in_float32
    def elu(self, alpha: float = 1.0) -> Self:
        """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
        is_positive = self > 0
        # exp(x) - 1 = 2t / (1 - t) for t = tanh(x / 2), which does not cancel near 0.
        tangent = (is_positive.where(0, self) * 0.5).tanh()
        return is_positive.where(self, tangent * (2 * alpha) / (1 - tangent))

    @in_float32
    def celu(self, alpha: float = 1.0) -> Self:
        """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
        if alpha <= 0:
            raise ArgumentError(f"celu needs a positive alpha, got {alpha}.")
        return (self > 0).where(self, (self / alpha).elu(alpha))

    @in_float32
    def selu(self, alpha: float = 1.67326, gamma: float = 1.0507) -> Self:
        """`gamma * elu(x, alpha)`."""
        return self.elu(alpha) * gamma

    @in_float32
    def silu(self) -> Self:
        """`x * sigmoid(x)`."""
        return self * self.sigmoid()

    def swish(self) -> Self:
        """The same as `silu`."""
        return self.silu()

    @in_float32
    def gelu(self, approximate: str = "tanh") -> Self:
        """`x` times the normal distribution function of `x`: by its "tanh" approximation, or exactly with "none"."""
        if approximate == "none":
            return self * 0.5 * (1 + (self * math.sqrt(0.5)).erf())
        if approximate != "tanh":
            raise ArgumentError(f"gelu needs approximate to be 'tanh' or 'none', got {approximate!r}.")
        # (1 + tanh(u)) / 2 = sigmoid(2u), which does not cancel for negative u.
        return self * ((self + self * self * self * 0.044715) * math.sqrt(8 / math.pi)).sigmoid()

    @in_float32
    def quick_gelu(self) -> Self:
        """`x * sigmoid(1.702 * x)`."""
        return self * (self * 1.702).sigmoid()

    @in_float32
    def softplus(self, beta: float = 1.0) -> Self:
        """`log(1 + exp(beta * x)) / beta`, without overflow."""
        scaled = self if beta == 1 else self * beta
        is_negative = scaled < 0
        bend = is_negative.where(scaled, -scaled).exp()._log1p()
        return is_negative.where(0, self) + (bend if beta == 1 else bend / beta)

    @in_float32
    def mish(self) -> Self:
        """`x * tanh(softplus(x))`."""
        return self * self.softplus().tanh()

    @in_float32
    def softsign(self) -> Self:
        """`x / (1 + abs(x))`."""
        return self / (1 + self.abs())
