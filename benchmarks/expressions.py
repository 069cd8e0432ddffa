"""A case that is one line of Python for Treadle and one for its peer, over named random operands."""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.kernels import normal
from benchmarks.work import CORES, OURS, Runner, each

Shape = tuple[int, ...]
USUAL = "treadle-usual"
"""Treadle on the usual spelling, as the peer of another one."""
QUANTILES = np.linspace(0.05, 0.95, 19)


@dataclass(frozen=True)
class Operand:
    shape: Shape
    draw: Callable[[np.random.Generator, Shape], np.ndarray] = normal
    has_gradient: bool = True


@dataclass(frozen=True)
class Expression:
    ours: str
    """Besides the operands, it may use `td`, `Tensor` and `math`."""
    theirs: str
    """The peer's. For PyTorch it may use `torch`, and `F` for its functional module."""
    available: Mapping[str, Any]
    """Operands, and plain values such as sizes, by name."""
    takes_gradients: bool = False
    """Whether the gradients of the first output are computed too, for every operand that has one."""
    is_random: bool = False
    """Whether outputs are compared by their quantiles, since the engines draw different numbers."""
    amount = None

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        """From the outside in."""
        return list(ast.walk(ast.parse(self.ours)))

    @property
    def method(self) -> str:
        """The one that is called last. An expression that calls none is a subscript."""
        return next((node.attr for node in self._nodes if isinstance(node, ast.Attribute)), "__getitem__")

    @property
    def _used(self) -> dict[str, Any]:
        names = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        return {name: value for name, value in self.available.items() if name in names}

    @property
    def _operands(self) -> dict[str, Operand]:
        return {name: value for name, value in self._used.items() if isinstance(value, Operand)}

    @property
    def label(self) -> str:
        parts = [f"`{self.ours}`" + " with gradients" * self.takes_gradients]
        for name, value in self._used.items():
            parts.append(f"{name} {'x'.join(map(str, value.shape)) if isinstance(value, Operand) else value}")
        return ", ".join(parts)

    def prepare(self, engine: str) -> Runner:
        if engine == USUAL:
            return replace(self, ours=self.theirs).prepare(OURS)
        if engine == OURS:
            import treadle as td

            function, operands = self._for_treadle()
            return Runner(functools.partial(td.jit(function), *operands), self._read)
        function, operands = self._for_torch()
        return Runner(functools.partial(function, *operands), self._read)

    def count_kernels(self) -> int:
        import treadle as td

        function, operands = self._for_treadle()
        return len(td.plan(*function(*operands)).calls)

    def _read(self, output: Any) -> np.ndarray:
        if "bfloat16" in str(output.dtype):  # NumPy has no such type.
            output = output.float()
        array = output.detach().numpy()
        return np.quantile(array, QUANTILES) if self.is_random else array

    def _bound(self, text: str, modules: dict[str, Any], convert: Callable[..., Any]) -> tuple[Any, list[Any]]:
        """The text as a function, and its operands. If it takes gradients, a cotangent follows them."""
        generator = np.random.default_rng(0)
        operands = [convert(operand.draw(generator, operand.shape)) for operand in self._operands.values()]
        function = eval(f"lambda {', '.join(self._operands)}: {text}", {**self.available, **modules})
        if self.takes_gradients:
            shape = tuple(map(int, each(function(*operands))[0].shape))
            operands.append(convert(normal(generator, shape)))
        return function, operands

    @property
    def _leaves(self) -> list[int]:
        return [place for place, operand in enumerate(self._operands.values()) if operand.has_gradient]

    def _for_treadle(self) -> tuple[Callable[..., list[Any]], list[Any]]:
        """The function to jit, and its arguments."""
        import treadle as td

        modules = {"td": td, "Tensor": td.Tensor, "math": math}
        function, operands = self._bound(self.ours, modules, lambda array: td.Tensor(array).realize())

        def run(*operands: Any) -> list[Any]:
            with td.Tensor.train():  # Otherwise dropout does nothing.
                outputs = each(function(*operands[: len(self._operands)]))
            if self.takes_gradients:
                outputs += outputs[0].gradient(*(operands[place] for place in self._leaves), gradient=operands[-1])
            return [output.contiguous() for output in outputs]

        return run, operands

    def _for_torch(self) -> tuple[Callable[..., list[Any]], list[Any]]:
        import torch

        torch.set_num_threads(CORES)
        function, operands = self._bound(self.theirs, {"torch": torch, "F": torch.nn.functional}, torch.tensor)
        count = len(self._operands)
        leaves = [operands[place].requires_grad_() for place in self._leaves if self.takes_gradients]

        def run(*operands: Any) -> list[Any]:
            outputs = each(function(*operands[:count]))
            if leaves:
                outputs += torch.autograd.grad(outputs[0], leaves, operands[-1])
            return [output.contiguous() for output in outputs]  # A view is no work until something reads it.

        return run, operands
