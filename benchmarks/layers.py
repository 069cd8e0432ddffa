"""Layers of networks and their gradients: convolution and a perceptron."""

import itertools
import math
from typing import Any

from benchmarks.kernels import Kernel
from benchmarks.work import flops


def convolution(shape: tuple[int, ...], outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[Kernel]:
    """A case for the forward pass, and one for the gradients of the input and the weight together."""
    batch, inputs, *image = shape
    options = {"stride": stride, "padding": size // 2, "groups": groups}
    weight, result = (outputs, inputs // groups, size, size), (batch, outputs, *(side // stride for side in image))
    work = 2 * math.prod(result) * math.prod(weight[1:])
    kind = " depthwise" * (groups > 1) + f" stride {stride}" * (stride > 1)
    label = f"{size}x{size}{kind}, {'x'.join(map(str, shape))} to {outputs}"
    inner, outer = 4 * math.prod(shape), 4 * math.prod(result)
    forward, backward = flops(work)._replace(nbytes=inner + outer), flops(2 * work)._replace(nbytes=2 * inner + outer)
    return [
        Kernel(label, [shape, weight], lambda ops, x, w: ops.conv(x, w, None, **options), forward),
        Kernel(
            f"{label}, gradients",
            [shape, weight, result],
            lambda ops, x, w, cotangent: ops.conv_gradients(x, w, cotangent, **options),
            backward,
            takes_gradients=True,
        ),
    ]


def mlp_gradient(batch: int, widths: tuple[int, ...]) -> Kernel:
    """The gradients of every weight and bias, for ReLU layers under a mean squared error."""
    layers = list(itertools.pairwise(widths))
    parameters = [shape for inputs, outputs in layers for shape in ((outputs, inputs), (outputs,))]

    def gradients(ops: Any, x: Any, target: Any, cotangent: Any, *operands: Any) -> Any:
        def loss(*operands: Any) -> Any:
            y = ops.linear(x, *operands[:2])
            for weight, bias in zip(operands[2::2], operands[3::2]):
                y = ops.linear(ops.relu(y), weight, bias)
            error = y - target
            return (error * error).mean()

        return ops.gradients(loss, operands, cotangent)

    products = [batch * inputs * outputs for inputs, outputs in layers]
    return Kernel(
        f"batch {batch}, widths {', '.join(map(str, widths))}",
        [(batch, widths[0]), (batch, widths[-1]), (), *parameters],
        gradients,
        flops(2 * (3 * sum(products) - products[0])),  # The input needs no gradient.
        scales={place: shape[-1] ** -0.5 for place, shape in enumerate(parameters, 3)},
        takes_gradients=True,
    )
