"""The factorisations that are methods too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from treadle.tensor.base import TensorBase

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

FACTORISATIONS: dict[str, Callable[..., tuple[Tensor, ...]]] = {}
"""`treadle.linalg` fills this. It is written in loops, which are built on tensors, so it cannot be imported here."""


class LinearAlgebra(TensorBase):
    __slots__ = ()

    def qr(self: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
        """`Q` with orthonormal columns and upper triangular `R`, as `td.linalg.qr` gives them."""
        basis, upper = FACTORISATIONS["qr"](self, mode)
        return basis, upper

    def svd(self: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """`U`, the descending singular values `S`, and `Vh`, as `td.linalg.svd` gives them."""
        left, values, right = FACTORISATIONS["svd"](self, full_matrices)
        return left, values, right
