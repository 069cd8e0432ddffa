"""Inference with ResNet-18, on random weights that every engine holds as its own."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.kernels import ENGINES, Weights, normal
from benchmarks.ops import EPSILON, Ops
from benchmarks.work import OURS, Amount, Runner

WIDTHS, CLASSES, SIDE = (64, 128, 256, 512), 1000, 224
PRODUCTS = 1_814_073_344
"""In the convolutions and the classifier, for one image."""
BLOCKS = [(f"layer{stage}.{block}", width) for stage, width in enumerate(WIDTHS, 1) for block in range(2)]


def _convolutions() -> list[tuple[str, str, tuple[int, ...]]]:
    """The name of each, the name of its batch norm, and the shape of its weight."""
    layers, inputs = [("conv1", "bn1", (WIDTHS[0], 3, 7, 7))], WIDTHS[0]
    for block, width in BLOCKS:
        layers.append((f"{block}.conv1", f"{block}.bn1", (width, inputs, 3, 3)))
        layers.append((f"{block}.conv2", f"{block}.bn2", (width, width, 3, 3)))
        if width != inputs:
            layers.append((f"{block}.downsample.0", f"{block}.downsample.1", (width, inputs, 1, 1)))
        inputs = width
    return layers


def _random_state(generator: np.random.Generator) -> Weights:
    state = {"fc.weight": normal(generator, (CLASSES, WIDTHS[-1]), 0.05), "fc.bias": normal(generator, (CLASSES,))}
    for conv, norm, shape in _convolutions():
        state[f"{conv}.weight"] = normal(generator, shape, math.prod(shape[1:]) ** -0.5)
        for name, mean in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            state[f"{norm}.{name}"] = mean + normal(generator, shape[:1], 0.1)
    return state


def _folded(state: Weights) -> Weights:
    """Each batch norm merged into its convolution, as is usual before the peers run inference."""
    folded = {name: state[name] for name in ("fc.weight", "fc.bias")}
    for conv, norm, _ in _convolutions():
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + EPSILON)
        folded[f"{conv}.weight"] = state[f"{conv}.weight"] * scale[:, None, None, None]
        folded[f"{conv}.bias"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
    return folded


def _logits(ops: Ops, x: Any, **weights: Any) -> Any:
    def conv(name: str, x: Any, stride: int = 1, padding: int = 1) -> Any:
        return ops.conv(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride=stride, padding=padding)

    x = ops.max_pool(ops.relu(conv("conv1", x, 2, 3)), 3, 2, 1)
    for block, _ in BLOCKS:
        widens = f"{block}.downsample.0.weight" in weights
        y = conv(f"{block}.conv2", ops.relu(conv(f"{block}.conv1", x, 2 if widens else 1)))
        x = ops.relu(y + (conv(f"{block}.downsample.0", x, 2, 0) if widens else x))
    return ops.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def _treadle(state: Weights, images: np.ndarray) -> Runner:
    import treadle as td
    from treadle import models

    model = models.ResNet(18, CLASSES)
    # Not strict, because the batch norms' counts of batches play no part in inference.
    td.nn.state.load_state_dict(model, {name: td.Tensor(array) for name, array in state.items()}, strict=False)
    jitted, operand = td.jit(model.__call__), td.Tensor(images).realize()
    return Runner(lambda: jitted(operand))


@dataclass(frozen=True)
class ResNet:
    batch: int

    @property
    def label(self) -> str:
        return f"ResNet-18, {self.batch}x3x{SIDE}x{SIDE}"

    @property
    def amount(self) -> Amount:
        return Amount(self.batch, "images", 2 * PRODUCTS * self.batch)

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        state, images = _random_state(generator), normal(generator, (self.batch, 3, SIDE, SIDE))
        return _treadle(state, images) if engine == OURS else ENGINES[engine](_logits, [images], _folded(state))
