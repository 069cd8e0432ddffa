"""Functions of random arrays, written once and run in each engine's best ordinary form."""

import functools
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.work import CORES, Amount, Runner

EPSILON = 1e-5
CACHE_LINE = 64

Function = Callable[..., Any]
"""Takes `ops`, which holds what the engines spell differently, and then the operands."""


@dataclass(frozen=True)
class Kernel:
    label: str
    shapes: list[tuple[int, ...]]
    function: Function
    amount: Amount | None = None

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        return ENGINES[engine](self.function, [_random(generator, shape) for shape in self.shapes])


def _random(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Aligned, so that the engines that read NumPy's memory in place are not at a disadvantage."""
    nbytes = 4 * math.prod(shape)
    block = np.empty(nbytes + CACHE_LINE, np.uint8)
    values = block[-block.ctypes.data % CACHE_LINE :][:nbytes].view(np.float32).reshape(shape)
    return generator.standard_normal(dtype=np.float32, out=values)


METHOD_OPS = SimpleNamespace(
    gelu=lambda x: x.gelu(),
    softmax=lambda x: x.softmax(-1),
    layer_norm=lambda x, weight, bias: x.layernorm(-1, EPSILON) * weight + bias,
)
"""For Treadle and tinygrad, whose tensors have the same methods."""


def _treadle(function: Function, arrays: list[np.ndarray]) -> Runner:
    import treadle as td

    operands = [td.Tensor(array).realize() for array in arrays]
    return Runner(functools.partial(td.jit(functools.partial(function, METHOD_OPS)), *operands))


def _tinygrad(function: Function, arrays: list[np.ndarray]) -> Runner:
    from tinygrad import Device, Tensor, TinyJit

    operands = [Tensor(array).realize() for array in arrays]
    jitted = TinyJit(lambda *operands: function(METHOD_OPS, *operands).realize())

    def run() -> Any:
        result = jitted(*operands)
        Device[Device.DEFAULT].synchronize()
        return result

    run()  # It captures on the second call.
    return Runner(run, lambda result: result.numpy())


def _numpy(function: Function, arrays: list[np.ndarray]) -> Runner:
    def gelu(x: np.ndarray) -> np.ndarray:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def softmax(x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON) * weight + bias

    ops = SimpleNamespace(gelu=gelu, softmax=softmax, layer_norm=layer_norm)
    return Runner(functools.partial(function, ops, *arrays))


def _for_torch(function: Function, arrays: list[np.ndarray]) -> tuple[Function, tuple[Any, ...]]:
    import torch
    from torch.nn import functional

    torch.set_num_threads(CORES)
    ops = SimpleNamespace(
        gelu=lambda x: functional.gelu(x, approximate="tanh"),
        softmax=lambda x: x.softmax(-1),
        layer_norm=lambda x, weight, bias: functional.layer_norm(x, [int(x.shape[-1])], weight, bias, EPSILON),
    )
    return lambda *operands: function(ops, *operands), tuple(map(torch.tensor, arrays))


def _torch(function: Function, arrays: list[np.ndarray]) -> Runner:
    eager, operands = _for_torch(function, arrays)
    return Runner(functools.partial(eager, *operands))


def _torch_compiled(function: Function, arrays: list[np.ndarray]) -> Runner:
    import torch

    torch.compiler.reset()  # Cases share code objects, and too many variants of one would silently run eagerly.
    eager, operands = _for_torch(function, arrays)
    return Runner(functools.partial(torch.compile(eager, fullgraph=True, dynamic=False), *operands))


def _onnxruntime(function: Function, arrays: list[np.ndarray]) -> Runner:
    import onnxruntime
    import torch

    eager, operands = _for_torch(function, arrays)
    module = torch.nn.Module()
    module.forward = eager
    feed = {f"operand{number}": array for number, array in enumerate(arrays)}
    model = io.BytesIO()
    torch.onnx.export(module, operands, model, input_names=list(feed), opset_version=20, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(model.getvalue(), options, providers=["CPUExecutionProvider"])
    return Runner(lambda: session.run(None, feed)[0])


def _jax(function: Function, arrays: list[np.ndarray]) -> Runner:
    import jax

    ops = SimpleNamespace(
        gelu=jax.nn.gelu,
        softmax=jax.nn.softmax,
        layer_norm=lambda x, weight, bias: jax.nn.standardize(x, epsilon=EPSILON) * weight + bias,
    )
    jitted, operands = jax.jit(functools.partial(function, ops)), [jax.device_put(array) for array in arrays]
    return Runner(lambda: jitted(*operands).block_until_ready())


ENGINES = {
    "treadle": _treadle,
    "numpy": _numpy,
    "torch": _torch,
    "torch-compiled": _torch_compiled,
    "jax": _jax,
    "onnxruntime": _onnxruntime,
    "tinygrad": _tinygrad,
}
