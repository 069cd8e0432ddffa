"""Layers of networks and their gradients: convolution, attention and a perceptron."""

import functools
import itertools
import math
from typing import Any

from benchmarks.kernels import Kernel
from benchmarks.work import flops

SOFT_CAP = 30.0
WINDOW = 256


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


def attention(heads: int, length: int, size: int) -> Kernel:
    """The rate counts only the half of the products that the mask leaves."""
    return Kernel(
        f"causal, {heads}x{length}x{size}",
        [(1, heads, length, size)] * 3,
        lambda ops, q, k, v: ops.attention(q, k, v),
        flops(2 * heads * length * length * size),
    )


def attention_gradient(heads: int, length: int, size: int) -> Kernel:
    """The forward pass and the gradients of all three operands."""
    return Kernel(
        f"causal, {heads}x{length}x{size}",
        [(1, heads, length, size)] * 4,
        lambda ops, q, k, v, cotangent: ops.gradients(ops.attention, (q, k, v), cotangent),
        flops(6 * heads * length * length * size),
        takes_gradients=True,
    )


def attention_variants(heads: int, length: int, size: int) -> list[Kernel]:
    """Causal attention whose scores are changed, as a plain expression in every engine."""

    def alibi(ops: Any, scores: Any, distance: Any) -> Any:
        slopes = 2.0 ** ((ops.arange(heads) + 1) * (-8 / heads))
        return scores - slopes.reshape(heads, 1, 1) * distance

    def soft_capping(ops: Any, scores: Any, distance: Any) -> Any:
        return ops.tanh(scores / SOFT_CAP) * SOFT_CAP

    def window(ops: Any, scores: Any, distance: Any) -> Any:
        return ops.where(distance < WINDOW, scores, -math.inf)

    def attend(change: Any, ops: Any, q: Any, k: Any, v: Any) -> Any:
        places = ops.arange(length)
        distance = places.reshape(length, 1) - places
        scores = change(ops, q @ ops.swap(k, -2, -1) * size**-0.5, distance)
        return ops.softmax(ops.where(distance >= 0, scores, -math.inf)) @ v

    causal, windowed = (flops(4 * heads * length * keys * size) for keys in (length // 2, WINDOW))
    variants = [
        ("ALiBi", alibi, causal),
        ("soft-capping", soft_capping, causal),
        (f"window of {WINDOW}", window, windowed),
    ]
    shapes = [(1, heads, length, size)] * 3
    return [
        Kernel(f"{name}, {heads}x{length}x{size}", shapes, functools.partial(attend, change), amount)
        for name, change, amount in variants
    ]
