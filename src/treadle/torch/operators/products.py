"""Matrix products. Those of 16-bit floats are summed, scaled and shifted in float32, and rounded once."""

import string

from treadle import Tensor
from treadle.torch.operators.elementwise import scaled
from treadle.torch.operators.operands import widened
from treadle.torch.registry import Result, Scalar, operator


@operator("mm", "bmm", "mv", "dot", "_int_mm")
def product(a: Tensor, b: Tensor, *, result: Result) -> Tensor:
    return a.matmul(b, result.dtype)


def _shifted(sums: Tensor, bias: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """With a `beta` of 0 the bias is not read, so it may hold NaN."""
    return scaled(sums, alpha) if beta == 0 else scaled(sums, alpha) + scaled(widened(bias), beta)


@operator("addmm", "baddbmm", "addmv")
def product_with_bias(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _shifted(a.matmul(b, a.dtype.arithmetic), bias, beta, alpha)


@operator("addbmm")
def summed_products_with_bias(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return _shifted(Tensor.einsum("bik,bkj->ij", a, b, dtype=a.dtype.arithmetic), bias, beta, alpha)


@operator("_trilinear")
def trilinear(
    a: Tensor, b: Tensor, c: Tensor, new_in_a: list[int], new_in_b: list[int], new_in_c: list[int], summed: list[int],
    unroll_dim: int = 1,
) -> Tensor:  # fmt: skip
    letters = string.ascii_letters[: a.ndim + len(new_in_a)]

    def without(axes: list[int]) -> str:
        dropped = {letters[axis] for axis in axes}
        return "".join(letter for letter in letters if letter not in dropped)

    return Tensor.einsum(f"{without(new_in_a)},{without(new_in_b)},{without(new_in_c)}->{without(summed)}", a, b, c)
