"""The table of methods, continued: those that are made of many ops, and inputs at the edges of a formula."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from tensor.everyday_methods import EVERYDAY_CASES
from tensor.methods import (
    CUBE,
    EMPTY,
    INTEGERS,
    MATRIX,
    ROW,
    SCALAR,
    WIDE,
    bools,
    both,
    case,
    floats,
    integers,
    on_ref,
)  # fmt: skip

from treadle import Tensor

INF = math.inf


def given(values, dtype=np.float32):
    return lambda _: np.array(values, dtype)


def tied(*shape):
    return lambda rng: rng.integers(-2, 3, shape).astype(np.float32)


def sorting(maker, dim, descending=False):
    return case("sort", [maker], dim, descending, theirs=lambda x: x.sort(dim=dim, descending=descending, stable=True))


def top(maker, k, dim=-1, largest=True):
    """PyTorch's own topk leaves the order of ties open."""

    def theirs(x):
        x.topk(k, dim, largest)
        return [each.narrow(dim, 0, k) if x.ndim else each for each in x.sort(dim=dim, descending=largest, stable=True)]

    return case("topk", [maker], k, dim, largest, theirs=theirs)


def ascending(*shape):
    """Integers, so that no test puts a NaN where it would break the order."""
    return lambda rng: np.sort(rng.integers(-2, 3, shape, np.int32))


ORDER = [
    sorting(tied(5, 19), -1),
    top(tied(5, 19), 4),
    top(tied(5, 19), 1, 0, False),
    case("argsort", [tied(5, 19)], -1, True, theirs=lambda x: x.argsort(dim=-1, descending=True, stable=True)),
    case("searchsorted", [ascending(5, 19), tied(5, 7)], theirs=torch.searchsorted),
    case("cummax", [tied(5, 19)], 1),
    case("cummin", [MATRIX], 0),
    case("logcumsumexp", [floats(5, 19, low=-300, high=300)], 1),
    *on_ref(
        sorting(CUBE, 1, True), sorting(INTEGERS, 0), sorting(bools(37), 0, True), sorting(floats(4, 1), 1),
        sorting(given([0.0, -0.0, 0.0, -1e-45, 1e-45, -0.0]), 0), top(MATRIX, 0), top(MATRIX, 5, 0, False),
        case("searchsorted", [ascending(9), INTEGERS], True, theirs=lambda x, y: torch.searchsorted(x, y, right=True)),
        case("bincount", [integers(30, low=0, high=7)], minlength=9),
        case("bincount", [integers(30, low=0, high=7), integers(30)]),
        top(tied(5, 19), 1), case("logcumsumexp", [MATRIX], 0), case("cummax", [bools(5, 19, share=0.2)], -1),
    ),
]  # fmt: skip


def distinct(rows, columns, size):
    return lambda rng: np.stack([rng.permutation(size)[:columns] for _ in range(rows)]).astype(np.int32)


def scatter_reduce(inputs, dim, reduce, include_self):
    return both(
        "scatter_reduce", inputs, lambda x, i, y: x.scatter_reduce(dim, i, y, reduce, include_self=include_self)
    )


def _padded(rows, size, fill):
    return torch.cat([rows, rows.new_full((size, *rows.shape[1:]), fill)])[:size]


def _product_by_groups(x, weights, sizes):
    return torch.cat([rows @ matrix for rows, matrix in zip(x.split(sizes.tolist()), weights)])


CROWDED = integers(4, 11, low=0, high=7)
REDUCES = ["sum", "prod", "mean", "amax", "amin"]
SCATTERS = [
    both("scatter", [MATRIX, distinct(4, 7, 19), floats(4, 7)], lambda x, i, y: x.scatter(1, i, y)),
    *(scatter_reduce([MATRIX, CROWDED, floats(4, 11)], 1, reduce, reduce != "mean") for reduce in REDUCES[1:4]),
    case("masked_select", [MATRIX, bools(19)]),
    case("nonzero", [tied(3, 4, 5)]),
    both("bincount", [integers(35)], lambda x: x.abs().bincount(minlength=3)),
    case("unique", [integers(5, 7)], return_inverse=True, return_counts=True),
    *on_ref(
        case("ragged_dot", [MATRIX, floats(3, 19, 4), given([2, 0, 3], np.int32)], theirs=_product_by_groups),
        both("index_add", [MATRIX, integers(7, low=0, high=5), floats(7, 19)], lambda x, i, y: x.index_add(0, i, y)),
        both("index_add", [INTEGERS, given(1, np.int32), INTEGERS],
             lambda x, i, y: x.index_add(-1, i, y[:, :1], alpha=3)),
        both("scatter", [MATRIX, CROWDED], lambda x, i: x.scatter(-1, i, 2.5)),
        both("scatter", [SCALAR, given(0, np.int32), SCALAR], lambda x, i, y: x.scatter(0, i, y)),
        both("scatter", [MATRIX, integers(0, 3), floats(0, 3)], lambda x, i, y: x.scatter(0, i, y)),
        both("scatter", [INTEGERS, CROWDED, INTEGERS], lambda x, i, y: x.scatter(1, i, y)),
        *(both("scatter", [INTEGERS, CROWDED], lambda x, i, how=how: x.scatter(1, i, 2, reduce=how))
          for how in ["add", "multiply"]),
        *(scatter_reduce([floats(7, 19), CROWDED, floats(4, 11)], 0, reduce, True) for reduce in REDUCES),
        # PyTorch shares the gradient with an equal value that was not included, so here none is equal.
        *(scatter_reduce([floats(7, 19, low=4, high=5), CROWDED, floats(4, 11)], 0, reduce, False)
          for reduce in REDUCES),
        *(scatter_reduce([tied(5, 19), CROWDED, tied(4, 11)], 1, reduce, True) for reduce in ["prod", "amax", "amin"]),
        case("masked_select", [ROW, bools(5, 1)]),
        case("masked_select", [EMPTY, bools(3, 0)]),
        case("masked_select", [SCALAR, given(True, bool)]),
        *(case("masked_select", [ROW, bools(19)], size, 7, theirs=lambda x, m, size=size: _padded(x[m], size, 7))
          for size in [0, 3, 25]),
        *(case("nonzero", [tied(3, 4)], size, -1, theirs=lambda x, size=size: _padded(x.nonzero(), size, -1))
          for size in [2, 15]),
    ),
]  # fmt: skip


def einsum(formula, *shapes):
    return case(
        "einsum", [floats(*shape, low=-1, high=1) for shape in shapes],
        ours=lambda *xs: Tensor.einsum(formula, *xs), theirs=lambda *xs: torch.einsum(formula, *xs),
    )  # fmt: skip


def resized(shape, size, mode="linear", **options):
    name = ["linear", "bilinear", "trilinear"][len(size) - 1] if mode == "linear" else mode
    return case(
        "interpolate", [floats(*shape)], size, mode, **options,
        theirs=lambda x: F.interpolate(x, size, mode=name, **options),
    )  # fmt: skip


NOTATION = [
    einsum("bij,bjk,kl->bli", (2, 3, 4), (2, 4, 5), (5, 6)),
    einsum("iji->j", (4, 3, 4)),
    case("rearrange", [CUBE], "a (b c) d -> c (d a) 1 b", c=2,
         theirs=lambda x: x.unflatten(1, (-1, 2)).permute(2, 3, 0, 1).flatten(1, 2).unsqueeze(2)),
    resized((2, 3, 5, 7), (9, 4)),
    resized((2, 3, 5, 7), (9, 4), "nearest"),
    *on_ref(
        einsum("ii", (4, 4)), einsum("iii->i", (3, 3, 3)), einsum("ba", (3, 4)), einsum("aB, Bc", (3, 4), (4, 5)),
        einsum("bA", (3, 4)), einsum("i,j", (3,), (4,)), einsum("i,i->", (3,), (1,)), einsum(",i", (), (3,)),
        einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)), einsum("i...j->j...", (2, 3, 4, 5)), einsum("...i->i", (2, 3)),
        einsum("ij,jk->ik", (3, 0), (0, 2)), einsum("...", ()), einsum("ij,kl,jk,i->", (2, 3), (4, 5), (3, 4), (2,)),
        einsum("ij,j,j->i", (2, 1), (1,), (4,)),
        case("rearrange", [CUBE], "... d -> d (...)", theirs=lambda x: x.flatten(0, 1).T),
        case("rearrange", [floats(1, 2, 3, 4)], "() a ... -> ... a", theirs=lambda x: x[0].permute(1, 2, 0)),
        *(resized((1, 2, *old), new, mode, **options)
          for old, new in [((7,), (19,)), ((14,), (1,)), ((1, 6), (4, 6)), ((3, 10, 4), (7, 3, 6))]
          for mode, options in [("linear", {}), ("linear", {"align_corners": True}), ("nearest", {}),
                                ("nearest-exact", {})]),
    ),
]  # fmt: skip


def _unsigned_svd(factors):
    """What does not depend on the signs of the vectors."""
    left, values, right = factors
    count = values.shape[-1]
    return left[..., :count].square(), values, right[..., :count, :].square(), left[..., :count] @ right[..., :count, :]


def svd(shape, full):
    return case(
        "svd", [floats(*shape)],
        ours=lambda x: _unsigned_svd(x.svd(full)), theirs=lambda x: _unsigned_svd(torch.linalg.svd(x, full)),
    )  # fmt: skip


FACTORS = [
    case("qr", [floats(4, 3)], theirs=torch.linalg.qr),
    case("svd", [floats(4, 3)], ours=lambda x: x.svd()[1], theirs=torch.linalg.svdvals),
    *on_ref(
        *(case("qr", [maker], theirs=torch.linalg.qr) for maker in [floats(2, 3, 5), floats(6, 6), floats(1, 1)]),
        case("qr", [given([[2, 1, 3], [0, -1, 4], [0, 0, 5]])], theirs=torch.linalg.qr),
        case("qr", [floats(3, 4)], "complete", theirs=lambda x: torch.linalg.qr(x, "complete")),
        *(svd(shape, full) for shape in [(2, 5, 3), (3, 4), (3, 1)] for full in [False, True]),
    ),
]  # fmt: skip

LABELS, SHARES, WEIGHTS = integers(5, low=0, high=19), floats(5, 19, low=0.05, high=0.95), floats(19, low=0.1)


def _losses(reduction):
    options = {"reduction": reduction}
    return [
        case("binary_crossentropy", [SHARES, SHARES], **options,
             theirs=lambda x, y: F.binary_cross_entropy(x, y, **options)),
        case("binary_crossentropy_logits", [WIDE, SHARES, WEIGHTS],
             ours=lambda x, y, w: x.binary_crossentropy_logits(y, reduction, w.detach()),
             theirs=lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w.detach(), **options)),
        case("sparse_categorical_crossentropy", [CUBE, integers(3, 4, low=-1, high=3)], -1, 0.1, reduction,
             theirs=lambda x, y: F.cross_entropy(x.mT, y, ignore_index=-1, label_smoothing=0.1, **options)),
        case("cross_entropy", [WIDE, LABELS], **options, theirs=lambda x, y: F.cross_entropy(x, y, **options)),
        case("nll_loss", [CUBE, integers(3, 19, low=0, high=4), floats(4, low=0.1)], 2, reduction,
             theirs=lambda x, y, w: F.nll_loss(x, y, w.detach(), ignore_index=2, **options)),
        *on_ref(
            case("cross_entropy", [WIDE, SHARES], reduction, 0.2,
                 theirs=lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2, **options)),
            *(case("cross_entropy", [MATRIX, targets, WEIGHTS],
                   ours=lambda x, y, w: x.cross_entropy(y, reduction, 0.3, weight=w),
                   theirs=lambda x, y, w: F.cross_entropy(x, y, w.detach(), label_smoothing=0.3, **options))
              for targets in [given([3, -100, 0, 18, 3], np.int32), SHARES]),
            *(case(name, inputs, **options, theirs=lambda x, y, name=name: getattr(F, name)(x, y, **options))
              for name in ["cross_entropy", "nll_loss"]
              for inputs in [[ROW, given(4, np.int32)], [floats(0, 3), integers(0)]]),
        ),
    ]  # fmt: skip


def _normalized(maker, p, dim=1):
    return case("normalize", [maker], p, dim, theirs=lambda x: F.normalize(x, p, dim))


LOSSES = [
    *_losses("mean"),
    *on_ref(*_losses("sum"), *_losses("none")),
    case("batchnorm", [CUBE, floats(4), floats(4), floats(4), floats(4, low=0.5)],
         ours=lambda x, w, b, mean, var: x.batchnorm(w, b, mean.detach(), (var.detach() + 1e-5).rsqrt()),
         theirs=lambda x, w, b, mean, var: F.batch_norm(x, mean.detach(), var.detach(), w, b)),
    *on_ref(case("batchnorm", [CUBE, floats(3, 4), floats(3, 4, 1)],
                 ours=lambda x, mean, scale: x.batchnorm(None, None, mean, scale, (0, 1)),
                 theirs=lambda x, mean, scale: (x - mean[..., None]) * scale)),
    _normalized(MATRIX, 2),
    *on_ref(*(_normalized(CUBE, p, -1) for p in [0, 0.5, 1, 3, INF])),
]  # fmt: skip


def convolution(shape, weights, name="conv2d", **options):
    theirs = getattr(F, name.replace("2", str(len(shape) - 2)))
    outputs = weights[0] if name == "conv2d" else weights[1] * options.get("groups", 1)
    inputs = [floats(*each, low=-1, high=1) for each in (shape, weights, (outputs,))]
    return case(name, inputs, **options, theirs=lambda *xs: theirs(*xs, **options))


def pool(name, maker, kernel, **options):
    theirs = getattr(F, name.replace("2", str(len(kernel))))
    return case(name, [maker], kernel, **options, theirs=lambda x: theirs(x, kernel, **options))


def unpool(shape, kernel, **options):
    rank = len(kernel)

    def theirs(x):
        pooled = getattr(F, f"max_pool{rank}d")(x, kernel, return_indices=True, **options)
        return getattr(F, f"max_unpool{rank}d")(*pooled, kernel, **options)

    def ours(x):
        values, indices = x.max_pool2d(kernel, return_indices=True, **options)
        return values.max_unpool2d(indices, kernel, **options)

    return case("max_unpool2d", [floats(*shape)], ours=ours, theirs=theirs)


IMAGE, TRANSPOSED = floats(2, 3, 7, 8), "conv_transpose2d"
WINDOWS = [
    convolution((2, 3, 7, 8), (4, 3, 3, 2), stride=2, padding=1),
    convolution((2, 4, 3, 4), (4, 3, 3, 2), TRANSPOSED, stride=2, padding=1, output_padding=1),
    pool("avg_pool2d", IMAGE, (2, 2)),
    pool("max_pool2d", tied(2, 3, 7, 8), (3, 3), stride=2, padding=1),
    *(pool(name, IMAGE, (3, 2), stride=(2, 1), padding=1) for name in ["avg_pool2d", "max_pool2d"]),
    unpool((2, 3, 6, 8), (2, 2)),
    *on_ref(
        *(convolution(shape, weights, name, **options)
          for name in ["conv2d", TRANSPOSED]
          for shape, weights, options in [
              ((2, 4, 7, 8), (4, 4, 1, 1), {"stride": 3}),
              ((2, 4, 9, 8), (4, 4, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": (1, 2)}),
              ((1, 4, 9, 9), (4, 4, 3, 3), {"stride": 2, "dilation": 2, "padding": 3}),
              ((2, 4, 5, 6), (4, 2, 2, 3), {"groups": 2}),
              ((2, 4, 5, 6), (4, 1, 3, 3), {"groups": 4, "padding": 1, "stride": 2}),
              ((2, 4, 11), (4, 4, 4), {"stride": 3, "dilation": 2, "padding": 2}),
              ((1, 2, 4, 5, 6), (2, 2, 2, 3, 2), {"stride": (1, 2, 2), "padding": (0, 1, 1)}),
              ((0, 4, 5, 6), (4, 4, 2, 2), {}),
          ]),
        convolution((2, 3, 5, 6), (6, 1, 3, 3), groups=3),
        convolution((1, 2, 3, 4), (2, 3, 2, 2), TRANSPOSED, stride=(3, 2), output_padding=(2, 0)),
        *(pool(name, maker, kernel, **options)
          for name in ["avg_pool2d", "max_pool2d"]
          for maker, kernel, options in [
              (IMAGE, (2, 3), {"ceil_mode": True}),
              (IMAGE, (3, 3), {"stride": 3, "padding": 1, "ceil_mode": True}),
              (floats(1, 1, 5, 5), (2, 2), {"padding": 1, "ceil_mode": True}),
              (floats(2, 3, 11), (3,), {"stride": 2, "ceil_mode": True}),
              (tied(1, 2, 4, 5, 6), (2, 2, 3), {"stride": (1, 2, 2)}),
              (floats(3, 6, 6), (2, 2), {}),
          ]),
        pool("avg_pool2d", IMAGE, (3, 3), stride=2, padding=1, ceil_mode=True, count_include_pad=False),
        pool("max_pool2d", tied(2, 3, 7, 8), (2, 3), stride=2, padding=1, dilation=2, return_indices=True),
        pool("max_pool2d", integers(2, 3, 7, 8), (2, 2), padding=1),
        unpool((2, 3, 9), (3,)), unpool((1, 2, 6, 6), (2, 2), padding=1), unpool((1, 2, 4, 4, 6), (2, 2, 3)),
    ),
]  # fmt: skip

FAR = given([-200, -90, -20, 0, 20, 90, 200])
ZEROS = given([[2, 0, 3, -1], [0, 2, 0, 3], [1, 2, 3, 4], [0, 0, 0, 0], [3, 2, 1, 0]])
KINKS = given([-6, -1, -0.5, 0, 0.5, 1, 6])
EDGES = [
    *(case(name, [FAR], theirs=getattr(F, name)) for name in ["sigmoid", "tanh", "softplus"]),
    case("prod", [ZEROS], 1),
    case("cumprod", [ZEROS], 1),
    case("pow", [given([0, 0, 0, 2, -2]), given([0, 1, 2, 0, 2])]),
    case("max", [tied(5, 19)], 1, theirs=lambda x: x.amax(1)),
    both("softmax", [MATRIX, bools(19)], lambda x, mask: x.masked_fill(mask, -INF).softmax(1)),
    *on_ref(
        *(case(name, [maker], theirs=getattr(F, name))
          for name in ["logsigmoid", "elu", "silu", "mish", "relu", "relu6", "hardtanh", "leaky_relu", "softsign",
                       "selu", "hardsigmoid"]
          for maker in [FAR, KINKS]),
        case("gelu", [FAR], theirs=lambda x: F.gelu(x, approximate="tanh")),
        case("abs", [KINKS]), case("clamp", [KINKS], -1, 0.5), case("prod", [ZEROS]), case("std", [ZEROS], 1),
        case("min", [tied(5, 19)]), case("logsumexp", [FAR], 0), case("logaddexp", [FAR, FAR]),
        *(case(name, [tied(5, 19), tied(19)]) for name in ["maximum", "minimum"]),
        both("pow", [ZEROS], lambda x: (x**0, x**1, x**2, x**5, 0 ** (x + 2))),
        *(_normalized(ZEROS, p) for p in [0.5, 1, 2]),
        case("binary_crossentropy", [given([0, 0, 1, 1, 1e-20]), given([0, 1, 0, 1, 0.5])],
             ours=lambda x, y: x.binary_crossentropy(y.detach(), "none"),
             theirs=lambda x, y: F.binary_cross_entropy(x, y.detach(), reduction="none")),
        case("binary_crossentropy_logits", [FAR, given([0, 1, 0.5, 0.3, 1, 0, 1])], "none",
             theirs=lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none")),
        case("cross_entropy", [given([[1, -INF, 2], [-200, 200, 0]]), given([0, 0], np.int32)], theirs=F.cross_entropy),
        case("cross_entropy", [MATRIX, given([-100] * 5, np.int32)], theirs=F.cross_entropy),
    ),
]  # fmt: skip

COMPOSITE_CASES = [*ORDER, *SCATTERS, *NOTATION, *FACTORS, *LOSSES, *WINDOWS, *EVERYDAY_CASES]
