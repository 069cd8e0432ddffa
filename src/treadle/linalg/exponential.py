"""The exponential of a matrix, by scaling and squaring."""

from __future__ import annotations

from treadle.ir.index import Index
from treadle.linalg.operands import on_floats, square_matrices, with_gradient
from treadle.linalg.steps import Tensors, algorithm, binary_scale, identity, iterate, sides
from treadle.tensor.tensor import Tensor
from treadle.tracing.loops import while_loop

DEGREE = 18
"""For a norm of at most 1, the rest of Taylor's series is below a rounding of float64."""
MOST_SQUARINGS = 1025
"""Each halves the scale, which is a float64."""


@algorithm
def _exponential(given: Tensor) -> Tensor:
    """Computed in float64, since each squaring doubles the error."""
    matrix, ones = given.double(), identity(given, *sides(given)).double()
    scale = (2 * binary_scale(matrix.abs().sum(-2, keepdim=True), -1)).maximum(1)
    small = (matrix / scale).contiguous()

    def horner(number: Index, total: Tensor) -> Tensors:
        return (ones + small @ total / (DEGREE - number),)

    def squared(carry: Tensors) -> Tensors:
        power, scale = carry
        return (scale > 1).where(power @ power, power), scale / 2

    start = iterate(DEGREE, horner, ones)[0], scale.isinf().where(1, scale)
    result: Tensor = while_loop(lambda carry: (carry[1] > 1).any(), squared, start, MOST_SQUARINGS)[0]
    return (result + scale * 0).cast(given.dtype)  # NaN, if the matrix is not finite.


def _gradient(gradient: Tensor, _: Tensor, matrix: Tensor) -> Tensor:
    """The upper right block of the exponential of [[Aᵀ, G], [0, Aᵀ]]."""
    size, mirrored = sides(matrix)[0], matrix.mT
    blocks = mirrored.cat(gradient, dim=-1).cat(mirrored.pad((size, 0)), dim=-2)
    return matrix_exp(blocks)[..., :size, size:]


@on_floats("A")
def matrix_exp(A: Tensor) -> Tensor:
    """The sum of the powers `A`ᵏ / k!."""
    A = square_matrices("matrix_exp", A)
    return with_gradient(_gradient, _exponential(A), A)
