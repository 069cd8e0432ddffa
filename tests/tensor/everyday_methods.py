"""More of the table of methods: special functions, norms, quantiles and sampling."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from tensor.methods import CUBE, MATRIX, ROW, VECTOR, WIDE, both, case, floats, integers, on_ref

IMAGES, GRID = floats(2, 3, 4, 5), floats(2, 3, 7, 2, low=-2.5, high=2.5)
GRID_OPTIONS = list(
    itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True])
)


def ties(rng):
    return rng.integers(0, 4, (5, 18)).astype(np.float32)


def on_the_lines(rng):
    """Points on the centres and the edges of elements, where gradients and roundings have two sides."""
    return (rng.integers(-12, 13, (2, 6, 7, 2)) / 4).astype(np.float32)


def sampled(inputs, *options):
    return case("grid_sample", inputs, *options, theirs=lambda x, grid: F.grid_sample(x, grid, *options))


EVERYDAY_CASES = [
    case("lgamma", [WIDE]),
    case("digamma", [floats(5, 19, low=0.1, high=14)]),
    case("erfinv", [floats(5, 19, low=-0.99, high=0.99)]),
    case("nan_to_num", [MATRIX], 1.5, 7.0, -2.0),
    case("norm", [CUBE]),
    case("cdist", [floats(2, 5, 3), floats(7, 3)], theirs=torch.cdist),
    case("outer", [VECTOR, ROW]),
    case("trace", [MATRIX]),
    case("unbind", [floats(4, 3, 7)], 1),
    both("index_select", [CUBE, integers(7, low=0, high=4)], lambda x, index: x.index_select(1, index)),
    both("scatter_add", [MATRIX, integers(5, 19, low=0, high=5), MATRIX], lambda x, at, y: x.scatter_add(0, at, y)),
    case("median", [MATRIX], -1),
    case("nanmedian", [MATRIX], -1, True),
    case("quantile", [MATRIX], 0.3, -1),
    sampled([IMAGES, GRID], "bilinear", "border", False),
    case("mse_loss", [MATRIX, MATRIX], theirs=F.mse_loss),
    *on_ref(
        case("digamma", [WIDE]),
        *(case("norm", [CUBE], p, (0, 2), True) for p in [1, 3, 0.5, -1, math.inf, -math.inf, "fro"]),
        both("norm", [ties], lambda x: x.norm(0, 1) + x.sum()),
        *(case("cdist", [floats(2, 1, 5, 3), floats(4, 7, 3)], p, theirs=lambda x, y, p=p: torch.cdist(x, y, p))
          for p in [0, 0.5, 1, 3, math.inf]),
        case("cdist", [MATRIX], ours=lambda x: x.cdist(x), theirs=lambda x: torch.cdist(x, x)),
        *(case(name, [ties], *dim) for name in ["median", "nanmedian"] for dim in [(), (0,), (1,)]),
        *(both("quantile", [CUBE, floats(4, low=0, high=1)],
               lambda x, q, how=how, dim=dim: x.quantile(q, dim, dim != 0, interpolation=how) + q.sum())
          for how in ["linear", "lower", "higher", "nearest", "midpoint"] for dim in [None, 0, 1]),
        *(sampled([IMAGES, GRID], *options) for options in GRID_OPTIONS),
        *(sampled([floats(2, 3, 4, 1), on_the_lines], *options) for options in GRID_OPTIONS),
        *(sampled([floats(2, 2, 3, 4, 5), floats(2, 3, 2, 4, 3)], *options) for options in GRID_OPTIONS[:12]),
        case("mse_loss", [MATRIX, MATRIX], "none", theirs=lambda x, y: F.mse_loss(x, y, reduction="none")),
    ),
]  # fmt: skip
