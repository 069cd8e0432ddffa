"""Matrix products and determinants."""

import treadle as td
from treadle import Tensor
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
        if factor == 1:
            return x
        return (x if wide.is_float else x.double()) * factor

    total = scaled(transposed(a, trans_a).matmul(b.T if trans_b else b, wide), alpha)
    if c is not None and beta != 0:
        total = total + scaled(c.cast(wide), beta)
    return total.cast(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *operands).cast(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return td.linalg.det(x).cast(x.dtype)
