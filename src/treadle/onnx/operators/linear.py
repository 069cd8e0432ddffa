"""Matrix products and determinants."""

import treadle as td
from treadle import ShapeError, Tensor
from treadle.onnx.registry import operator


def transposed(x: Tensor, is_transposed: int) -> Tensor:
    return x.transpose(-1, -2) if is_transposed and x.ndim > 1 else x


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:  # fmt: skip
    wide = a.dtype.arithmetic

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else (x if wide.is_float else x.double()) * factor

    total = scaled(transposed(a, trans_a).matmul(b.T if trans_b else b, wide), alpha)
    return (total if c is None or beta == 0 else total + scaled(c.cast(wide), beta)).cast(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *operands).cast(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination. Each step brings the best pivot to the corner, then drops its row and its column."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"a determinant needs square matrices, got shape {x.shape}.")
    rows, wide = Tensor.arange(x.shape[-1]).unsqueeze(1), x.cast(x.dtype.arithmetic)

    def eliminate(matrix: Tensor, _: None) -> tuple[Tensor, Tensor]:
        best = matrix[..., :1].abs().argmax(-2, keepdim=True)
        leading = (rows == best).where(matrix, 0).sum(-2, keepdim=True)
        others, pivot = (rows == best).where(matrix[..., :1, :], matrix), leading[..., :1]
        rest = others - others[..., :1] / (pivot == 0).where(1, pivot) * leading
        # Zeros keep the carry's shape, and are never a better pivot.
        return rest[..., 1:, 1:].pad((0, 1, 0, 1)), (best == 0).where(pivot, -pivot)[..., 0, 0]

    pivots: Tensor = td.scan(eliminate, wide, length=x.shape[-1])[1]
    return pivots.prod(0).cast(x.dtype)
