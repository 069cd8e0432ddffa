"""The rows of `td.linalg`, beside `torch.linalg`. One function serves both, since their names are the same."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.kernels import ENGINES
from benchmarks.work import OURS, Amount, Row, Runner, flops

Maker = Callable[[np.random.Generator], list[np.ndarray]]
PEERS = ("torch",)
POINTS, FEATURES = 512, 4


@dataclass(frozen=True)
class Problem:
    label: str
    operands: Maker
    function: Callable[..., Any]
    """Takes an engine's `ops` and its `linalg`, then the operands."""
    amount: Amount | None = None
    has_arbitrary_signs: bool = False

    def prepare(self, engine: str) -> Runner:
        if engine == OURS:
            from treadle import linalg
        else:
            from torch import linalg
        arrays = [each.astype(np.float32) for each in self.operands(np.random.default_rng(0))]
        runner = ENGINES[engine](lambda ops, *operands: self.function(ops, linalg, *operands), arrays, {})
        if self.has_arbitrary_signs:
            return runner._replace(read=lambda output: np.abs(runner.read(output)))
        return runner


def _general(generator: np.random.Generator, *shape: int) -> np.ndarray:
    """Of condition 10, so that two right answers are close. It needs pivoting, as any dense random matrix does."""
    left, right = (np.linalg.qr(generator.standard_normal((*shape, shape[-1]))).Q for _ in range(2))
    return left * np.linspace(1, 10, shape[-1]) @ right


def _positive(size: int, generator: np.random.Generator) -> list[np.ndarray]:
    matrix = _general(generator, size)
    return [matrix @ matrix.T]


def _systems(shape: tuple[int, ...], sides: int, generator: np.random.Generator) -> list[np.ndarray]:
    return [_general(generator, *shape), generator.standard_normal((*shape, sides))]


def _symmetric(generator: np.random.Generator) -> list[np.ndarray]:
    matrix = generator.standard_normal((256, 256))
    return [matrix + matrix.T]


def _observations(generator: np.random.Generator) -> list[np.ndarray]:
    x = generator.standard_normal((POINTS, FEATURES))
    return [x, np.sin(x.sum(1, keepdims=True)), np.eye(POINTS), np.zeros(FEATURES), np.zeros(()), np.full((), -2)]


def _likelihood_and_gradient(ops: Any, linalg: Any, x: Any, y: Any, identity: Any, *parameters: Any) -> list[Any]:
    """Of a squared-exponential kernel, with a length for each feature. The parameters are logarithms."""
    found = []

    def loss(lengths: Any, amplitude: Any, noise: Any) -> Any:
        scaled = x * (-lengths).exp()
        squares = (scaled * scaled).sum(1) / 2
        kernel = (scaled @ scaled.T - squares[:, None] - squares + amplitude).exp() + noise.exp() * identity
        lower = linalg.cholesky(kernel)
        whitened = linalg.solve_triangular(lower, y, upper=False)
        found.append((whitened * whitened).sum() / 2 + lower.diagonal().log().sum())
        return found[0]

    gradients = ops.gradients(loss, parameters, None)
    return [found[0].detach(), *gradients]


def _factorisations(size: int) -> list[Problem]:
    return [
        Problem(
            f"cholesky {size}",
            functools.partial(_positive, size),
            lambda _, linalg, a: linalg.cholesky(a),
            flops(size**3 // 3),
        ),
        Problem(
            f"solve {size}, 16 columns",
            functools.partial(_systems, (size,), 16),
            lambda _, linalg, a, b: linalg.solve(a, b),
            flops(2 * size**3 // 3 + 32 * size**2),
        ),
        Problem(
            f"qr {size}",
            lambda generator: [_general(generator, size)],
            lambda _, linalg, a: linalg.qr(a),
            flops(8 * size**3 // 3),
        ),
    ]


LINEAR_ALGEBRA_ROWS = [
    Row(
        "factorisations",
        "`cholesky`, `solve` and `qr` at 512 and 1,024",
        [*_factorisations(512), *_factorisations(1024)],
        0.85,
        PEERS,
    ),
    Row(
        "eigh-and-svd",
        "`eigh` and `svd` at 256, with their vectors",
        [
            Problem("eigh", _symmetric, lambda _, linalg, a: linalg.eigh(a), has_arbitrary_signs=True),
            Problem(
                "svd",
                lambda generator: [generator.standard_normal((256, 256))],
                lambda _, linalg, a: linalg.svd(a),
                has_arbitrary_signs=True,
            ),
        ],
        0.5,
        PEERS,
        tolerance=1e-3,  # A vector's error is a rounding over the gap to the next value, which is as small as 1e-4.
    ),
    Row(
        "small-systems",
        "`solve` for 4,096 systems of 8×8",
        [Problem("8x8", functools.partial(_systems, (4096, 8), 1), lambda _, linalg, a, b: linalg.solve(a, b))],
        2.0,
        PEERS,
    ),
    Row(
        "gaussian-process",
        "A Gaussian process's likelihood and its gradient, 512 points",
        [Problem("512 points", _observations, _likelihood_and_gradient)],
        1.0,
        PEERS,
    ),
]
