"""The activations that PyTorch's core table leaves whole, or that Treadle computes in fewer steps."""

from treadle import Tensor
from treadle.torch.operators.adjoints import pulled_back
from treadle.torch.operators.operands import pointwise, widened
from treadle.torch.registry import operator

pointwise("relu")(Tensor.relu)
pointwise("silu")(Tensor.silu)


@pointwise("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.gelu(approximate)


@pointwise("gelu_backward")
def gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return pulled_back(lambda x: x.gelu(approximate), x, gradient)


@operator("hardtanh")
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return x.clamp(x.dtype.convert(low), x.dtype.convert(high))


@operator("leaky_relu")
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return x.leaky_relu(slope)


@operator("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = widened(x)
    return (x > 0).where(x, (x * input_scale).expm1() * alpha) * scale


@operator("hardshrink_backward", "softshrink_backward")
def shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return (x.abs() <= threshold).where(0, gradient)
