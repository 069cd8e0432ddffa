"""Layer norm, whole, since it is so common that its decomposition shows in the time to compile."""

from treadle import Tensor
from treadle.torch.operators.operands import widened
from treadle.torch.registry import Sizes, operator


@operator("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = widened(x), tuple(range(x.ndim - len(shape), x.ndim))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    scale = (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    result = centred * scale
    result = result if weight is None else result * widened(weight)
    return result if bias is None else result + widened(bias), mean, scale
