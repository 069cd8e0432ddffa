"""Functions of random arrays, written once and run in each engine's best ordinary form."""

import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.onnx_models import onnxruntime_session
from benchmarks.ops import jax_ops, method_ops, numpy_ops, torch_ops
from benchmarks.work import Amount, Runner, each

CACHE_LINE = 64

Function = Callable[..., Any]
"""Takes an engine's `ops`, then the operands, then any weights by name. Returns a tensor or a sequence of them."""
Weights = Mapping[str, np.ndarray]
"""Arrays that do not change between calls, so that an engine may prepare them once."""


@dataclass(frozen=True)
class Kernel:
    label: str
    shapes: list[tuple[int, ...]]
    function: Function
    amount: Amount | None = None
    scales: Mapping[int, float] = field(default_factory=dict)
    """The standard deviations of operands, by position, where they are not 1."""
    takes_gradients: bool = False
    bounds: Mapping[int, int] = field(default_factory=dict)
    """The operands that are indices, by position, each with the size of the axis that it indexes."""

    def prepare(self, engine: str) -> Runner:
        if self.takes_gradients and engine == "onnxruntime":
            raise NotImplementedError("it runs inference only")
        generator = np.random.default_rng(0)
        arrays = [normal(generator, shape, self.scales.get(place, 1)) for place, shape in enumerate(self.shapes)]
        for place, bound in self.bounds.items():
            arrays[place] = generator.integers(bound, size=self.shapes[place])
        return ENGINES[engine](self.function, arrays, {})


def normal(generator: np.random.Generator, shape: tuple[int, ...], scale: float = 1) -> np.ndarray:
    """Aligned, so that the engines that read NumPy's memory in place are not at a disadvantage."""
    nbytes = 4 * math.prod(shape)
    block = np.empty(nbytes + CACHE_LINE, np.uint8)
    values = block[-block.ctypes.data % CACHE_LINE :][:nbytes].view(np.float32).reshape(shape)
    generator.standard_normal(dtype=np.float32, out=values)
    values *= scale
    return values


def _bound(function: Function, ops: Any, weights: Weights, convert: Callable[[np.ndarray], Any]) -> Function:
    return functools.partial(function, ops, **{name: convert(array) for name, array in weights.items()})


def _treadle(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    import treadle as td

    ops = method_ops(td.Tensor)
    ops.rfft = td.fft.rfft
    jitted = td.jit(_bound(function, ops, weights, td.Tensor))
    return Runner(functools.partial(jitted, *(td.Tensor(array).realize() for array in arrays)))


def _tinygrad(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    from tinygrad import Device, Tensor, TinyJit

    lazy = _bound(function, method_ops(Tensor), weights, lambda array: Tensor(array).realize())
    operands = [Tensor(array).clone().realize() for array in arrays]  # Its jit refuses a 0-d operand that is no clone.

    @TinyJit
    def jitted(*operands: Any) -> Any:
        results = [result.contiguous() for result in each(lazy(*operands))]
        Tensor.realize(*results)
        return results

    def run() -> Any:
        results = jitted(*operands)
        Device[Device.DEFAULT].synchronize()
        return results

    run()  # It captures on the second call.
    return Runner(run, lambda result: result.numpy())


def _numpy(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    return Runner(functools.partial(function, numpy_ops(), *arrays, **weights))


def _torch_module(
    function: Function, arrays: Sequence[np.ndarray], weights: Weights, is_channels_last: bool = False
) -> tuple[Any, tuple[Any, ...]]:
    """Weights are a module's buffers, since those are what compiling and exporting treat as constants."""
    import torch

    def convert(array: np.ndarray) -> Any:
        tensor = torch.tensor(array)
        return tensor.to(memory_format=torch.channels_last) if is_channels_last and array.ndim == 4 else tensor

    class Module(torch.nn.Module):
        def forward(self, *operands: Any) -> Any:
            return function(ops, *operands, **{name: getattr(self, key) for name, key in keys.items()})

    ops, module, keys = torch_ops(), Module().eval(), {name: name.replace(".", "_") for name in weights}
    for name, key in keys.items():
        module.register_buffer(key, convert(weights[name]))
    return module, tuple(map(convert, arrays))


def _torch(function: Function, arrays: Sequence[np.ndarray], weights: Weights, **layout: bool) -> Runner:
    """Called without the module, whose own time would show in the shortest calls."""
    module, operands = _torch_module(function, arrays, weights, **layout)
    return Runner(functools.partial(function, torch_ops(), *operands, **dict(zip(weights, module.buffers()))))


def _torch_compiled(function: Function, arrays: Sequence[np.ndarray], weights: Weights, **layout: bool) -> Runner:
    import torch
    from torch._inductor import config

    torch.compiler.reset()  # Cases share code objects, and too many variants of one would silently run eagerly.
    config.freezing = bool(weights)  # Packs weights once. It needs gradients to be off.
    module, operands = _torch_module(function, arrays, weights, **layout)
    compiled = torch.compile(module.forward, fullgraph=True, dynamic=False)
    return Runner(functools.partial(torch.no_grad()(compiled) if weights else compiled, *operands))


def _onnxruntime(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    import torch

    module, operands = _torch_module(function, arrays, weights)
    feed = {f"operand{number}": array for number, array in enumerate(arrays)}
    model = io.BytesIO()
    torch.onnx.export(module, operands, model, input_names=list(feed), opset_version=20, dynamo=False)
    return onnxruntime_runner(model.getvalue(), feed)


def onnxruntime_runner(model: bytes | str, feed: Mapping[str, np.ndarray]) -> Runner:
    """`model` is an ONNX file's bytes or its path."""
    session = onnxruntime_session(model)
    return Runner(lambda: session.run(None, feed))


def _jax(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    import jax

    jitted = jax.jit(_bound(function, jax_ops(), weights, jax.device_put))
    operands = [jax.device_put(array) for array in arrays]
    if isinstance(jitted(*operands), jax.Array):  # The method is quicker, which shows in the shortest calls.
        return Runner(lambda: jitted(*operands).block_until_ready())
    return Runner(lambda: jax.block_until_ready(jitted(*operands)))


def _jax_channels_last(function: Function, arrays: Sequence[np.ndarray], weights: Weights) -> Runner:
    """Operands and results are stored with channels last, and XLA cancels the transposes to and from that."""

    def last(x: Any) -> Any:
        return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x

    def second(x: Any) -> Any:
        return x.transpose(0, 3, 1, 2) if x.ndim == 4 else x

    def transposed(ops: Any, *operands: Any, **weights: Any) -> Any:
        return [last(result) for result in each(function(ops, *map(second, operands), **weights))]

    runner = _jax(transposed, [np.ascontiguousarray(last(array)) for array in arrays], weights)
    return Runner(runner.run, lambda result: second(np.asarray(result)))


ENGINES: dict[str, Callable[[Function, Sequence[np.ndarray], Weights], Runner]] = {
    "treadle": _treadle,
    "numpy": _numpy,
    "torch": _torch,
    "torch-nhwc": functools.partial(_torch, is_channels_last=True),
    "torch-compiled": _torch_compiled,
    "torch-compiled-nhwc": functools.partial(_torch_compiled, is_channels_last=True),
    "jax": _jax,
    "jax-nhwc": _jax_channels_last,
    "onnxruntime": _onnxruntime,
    "tinygrad": _tinygrad,
}
