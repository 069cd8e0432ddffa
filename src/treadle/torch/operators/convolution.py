"""Convolutions of any rank, plain and transposed."""

from collections.abc import Sequence

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.registry import Size, Sizes, operator


@operator("convolution")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool,
    output_padding: Sizes, groups: Size,
) -> Tensor:  # fmt: skip
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        tuple(each) * rank if len(each) == 1 else tuple(each) for each in (stride, padding, dilation, output_padding)
    )
    if transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, output_padding)
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@operator("convolution_backward")
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, _: Sizes | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: Size, wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    def convolved(x: Tensor, weight: Tensor) -> Tensor:
        return convolution(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)

    return (
        pulled_back(lambda x: convolved(x, weight), x, gradient) if wanted[0] else None,
        pulled_back(lambda weight: convolved(x, weight), weight, gradient) if wanted[1] else None,
        gradient.sum((0, *range(2, gradient.ndim))) if wanted[2] else None,
    )
