"""Complex numbers: the operators that make them and take them apart, and which of the others may be given them."""

from treadle import Tensor
from treadle.torch.operators.operands import operand
from treadle.torch.registry import Result, Scalar, operator, overloads

# An operator is listed once its function is known to be right for complex values, which may need a conjugate where
# real ones need nothing. With any other, they are left to PyTorch.
_MOVING = """
alias detach lift_fresh lift_fresh_copy clone prims::view_of view _unsafe_view permute transpose.int t unsqueeze
squeeze.* diagonal unfold split_with_sizes expand slice.Tensor select.int prims::broadcast_in_dim repeat tril triu
_to_copy prims::convert_element_type prims::device_put copy cat flip constant_pad_nd slice_scatter select_scatter
slice_backward select_backward where.self masked_fill.* index.Tensor index_select gather index_put index_add scatter_add
scatter.src full full_like fill.* scalar_tensor empty.memory_format empty_strided empty_permuted empty_like
reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward replication_pad2d
replication_pad2d_backward _unsafe_index.Tensor _unsafe_index_put new_empty_strided _efficientzerotensor
"""
_ARITHMETIC = """
add.* sub.* mul.* div.Tensor div.Scalar neg reciprocal pow.* exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan
sinh cosh tanh asin acos atan asinh acosh atanh sigmoid eq.* ne.* isnan isinf sum sum.dim_IntList mean mean.dim prod
prod.dim_int cumsum cumprod var.correction var_mean.correction mm bmm mv dot addmm baddbmm addmv
"""
_OWN = """
abs angle sgn complex polar view_as_real view_as_complex _conj _conj_physical _neg_view _fft_c2c _fft_r2c _fft_c2r
"""
TAKING_COMPLEX = frozenset(each for name in (_MOVING + _ARITHMETIC + _OWN).split() for each in overloads(name))

operator("abs")(Tensor.abs)
operator("angle")(Tensor.angle)
operator("complex")(Tensor.complex)
operator("polar")(Tensor.polar)
operator("view_as_real")(Tensor.view_as_real)
operator("view_as_complex")(Tensor.view_as_complex)
operator("_neg_view")(Tensor.neg)


@operator("_conj", "_conj_physical")
def conjugate(x: Scalar, *, result: Result) -> Tensor:
    """The gradient of a product with a number takes the conjugate of that number."""
    return operand(x, result).conj()


@operator("sgn")
def direction(x: Tensor) -> Tensor:
    return (x == 0).where(0, x / x.abs()) if x.is_complex() else x.sign()
