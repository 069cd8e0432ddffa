"""Every tensor method that does array work, with PyTorch's spelling of it and the shapes that it is timed at."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.expressions import Expression, Operand, Shape
from benchmarks.kernels import normal

EXEMPT = {
    "views that move nothing": "detach flatten reshape squeeze unflatten unsqueeze view view_as_complex view_as_real",
    "facts about a tensor": "as_size element_size is_complex is_floating_point nbytes numel size",
    "exchange with Python": "data from_dlpack item numpy tolist",
    "placement": "shard shard_ shard_like to to_",
    "state": "assign empty manual_seed realize replace requires_grad_ train",
    "parts of every case, or of every gradient": "backward contiguous contiguous_backward gradient",
    "calls of the user's functions": "sequential",
}
"""The public methods that are not timed, by reason."""

Spellings = Mapping[str, str]
"""PyTorch's expression for each of ours."""


@dataclass(frozen=True)
class Group:
    sizes: list[Mapping[str, Any]]
    """Each has the operands that the expressions may name."""
    smooth: Spellings = field(default_factory=dict)
    """These are timed alone, and with their gradients."""
    plain: Spellings = field(default_factory=dict)
    is_random: bool = False
    tolerance: float = 1e-4

    def cases(self) -> Iterator[Expression]:
        for ours, theirs in {**self.smooth, **self.plain}.items():
            for operands in self.sizes:
                yield Expression(ours, theirs, operands, is_random=self.is_random)
                if ours in self.smooth:
                    yield Expression(ours, theirs, operands, takes_gradients=True)


def same(*expressions: str) -> dict[str, str]:
    return {expression: expression for expression in expressions}


def methods(template: str, names: str, theirs: str = "") -> dict[str, str]:
    """Each of the names in our template, and in PyTorch's where that differs."""
    return {template.format(name): (theirs or template).format(name) for name in names.split()}


def between(shape: Shape, low: float, high: float, has_gradient: bool = True) -> Operand:
    return Operand(shape, lambda generator, shape: generator.uniform(low, high, shape).astype(np.float32), has_gradient)


def integers(shape: Shape, bound: int, dtype: type = np.int64) -> Operand:
    return Operand(shape, lambda generator, shape: generator.integers(bound, size=shape).astype(dtype), False)


def _distinct(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """No two are equal, since the engines may break ties differently."""
    count = math.prod(shape)
    return (generator.permutation(count).reshape(shape) * (4 / count) - 2).astype(np.float32)


def _with_specials(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return generator.choice(np.array([0, 1.5, -2, math.inf, -math.inf, math.nan], np.float32), shape)


def _complex_normal(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return normal(generator, shape) + 1j * normal(generator, shape)


def _permutations(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    return generator.random(shape).argsort(-1)


def _window_places(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """One place in each 2x2 window of an image of twice this height and width."""
    rows, columns = (2 * places + generator.integers(2, size=shape) for places in np.indices(shape[-2:]))
    return rows * 2 * shape[-1] + columns


def _group_sizes(rows: int, groups: int) -> Operand:
    return Operand((groups,), lambda generator, _: generator.multinomial(rows, [1 / groups] * groups), False)


def arrays(*shape: int) -> dict[str, Any]:
    return {
        "x": Operand(shape),
        "y": Operand(shape),
        "distinct": Operand(shape, _distinct),
        "positive": between(shape, 1.1, 4),
        "unit": between(shape, 0.05, 0.95),
        "factors": between(shape, 0.999, 1.001),
        "special": Operand(shape, _with_specials, False),
        "mask": integers(shape, 2, np.bool_),
        "i": integers(shape, 1000, np.int32),
        "j": integers(shape, 16, np.int32),
        "shape": shape,
        "count": math.prod(shape),
    }


def matrices(rows: int, columns: int) -> dict[str, Any]:
    return arrays(rows, columns) | {
        "row": Operand((columns,)),
        "column": Operand((rows,)),
        "target": between((rows, columns), 0, 1, has_gradient=False),
        "labels": integers((rows,), columns),
        "picks": integers((rows,), rows),
        "places": integers((rows, columns), columns),
        "order": Operand((rows, columns), _permutations, False),
        "ordered": Operand((rows, columns), lambda generator, shape: np.sort(normal(generator, shape)), False),
        "columns": columns,
    }


def along(axis: int | None, *shape: int) -> dict[str, Any]:
    return arrays(*shape) | {"axis": axis}


def products(rows: int, terms: int, columns: int) -> dict[str, Any]:
    return {"x": Operand((rows, terms)), "w": Operand((terms, columns)), "bias": Operand((columns,))}


def images(batch: int, channels: int, side: int) -> dict[str, Any]:
    shape = (batch, channels, side, side)
    return arrays(*shape) | {
        "w": Operand((channels, channels, 3, 3)),
        "filters": Operand((channels, 1, 3, 3)),
        "scale": Operand((channels,)),
        "bias": Operand((channels,)),
        "mean": Operand((channels,), has_gradient=False),
        "variance": between((channels,), 0.5, 2, has_gradient=False),
        "places": Operand(shape, _window_places, False),
        "grid": between((batch, side, side, 2), -1, 1, has_gradient=False),
        "channels": channels,
        "larger": (2 * side, 2 * side),
    }


def heads(batch: int, queries: int, keys: int) -> dict[str, Any]:
    return {"q": Operand((batch, 8, queries, 64)), **{name: Operand((batch, 8, keys, 64)) for name in "kv"}}


def experts(rows: int, groups: int) -> dict[str, Any]:
    return {"x": Operand((rows, 256)), "w": Operand((groups, 256, 256)), "sizes": _group_sizes(rows, groups)}


ELEMENTWISE = Group(
    [arrays(1024, 1024), arrays(8, 197, 192)],
    smooth={
        **methods("x.{}()", "abs asinh atan clone cos cosh erf exp exp2 neg relu sigmoid sin sinh square tanh"),
        **methods("positive.{}()", "acosh log log10 log2 reciprocal rsqrt sqrt"),
        **methods("unit.{}()", "acos asin atanh erfinv log1p tan"),
        **same("x.erfc()", "x.expm1()", "positive.digamma()", "positive.lgamma()", "x.atan2(y)", "x.hypot(y)"),
        **methods("x.{}()", "celu elu hardsigmoid hardswish hardtanh leaky_relu logsigmoid", "F.{}(x)"),
        **methods("x.{}()", "mish relu6 selu silu softplus softsign", "F.{}(x)"),
        **methods("x.{}(y)", "add copysign logaddexp maximum minimum mul sub"),
        **methods("x.{}(positive)", "div fmod"),
        **methods("x.{}(-1, 1)", "clamp clip"),
        **same("positive.pow(x)", "x.pow(3)", "x.lerp(y, unit)", "x.masked_fill(mask, 0.5)"),
        "x.mod(positive)": "x.remainder(positive)",
        "x.gelu()": "F.gelu(x, approximate='tanh')",
        "x.gelu('none')": "F.gelu(x)",
        "x.quick_gelu()": "x * (1.702 * x).sigmoid()",
        "x.swish()": "F.silu(x)",
        "mask.where(x, y)": "torch.where(mask, x, y)",
    },
    plain={
        **methods("x.{}()", "bfloat16 ceil double floor half int long round short sign trunc"),
        **methods("special.{}()", "bool isfinite isinf isnan nan_to_num"),
        **methods("i.{}(j)", "bitwise_and bitwise_or bitwise_xor"),
        **methods("x.{}(y, 0.5, 0.5)", "isclose"),
        **same("i.bitwise_not()", "i.float()", "mask.logical_not()", "i.div(j + 1, rounding_mode='floor')"),
        "x.allclose(x + 1e-9)": "torch.tensor(x.allclose(x + 1e-9))",
        "i.lshift(j)": "i << j",
        "i.rshift(j)": "i >> j",
        "i.cast('uint8')": "i.to(torch.uint8)",
        "x.bitcast('int32')": "x.view(torch.int32).clone()",
    },
)

COMPLEX = Group(
    [arrays(1024, 1024) | {"z": Operand((1024, 1024), _complex_normal)}],
    plain={
        **same("x.cfloat()", "z.cdouble()", "z.angle()"),
        **methods("positive.{}(y)", "complex polar", "torch.{}(positive, y)"),
        "z.conj()": "z.conj_physical()",
    },
)

CREATION = Group(
    [arrays(1024, 1024)],
    plain={
        **methods("Tensor.{}(shape)", "ones zeros", "torch.{}(shape)"),
        **methods("x.{}()", "ones_like zeros_like", "torch.{}(x)"),
        "Tensor.full(shape, 0.5)": "torch.full(shape, 0.5)",
        "x.full_like(0.5)": "torch.full_like(x, 0.5)",
        "Tensor.arange(count)": "torch.arange(count, dtype=torch.int32)",
        "Tensor.linspace(0, 1, count)": "torch.linspace(0, 1, count)",
        "Tensor.eye(*shape)": "torch.eye(*shape)",
    },
)

RANDOM = Group(
    [arrays(1024, 1024), arrays(256, 768)],
    plain={
        **methods("Tensor.{}(shape)", "rand randn", "torch.{}(shape)"),
        **methods("x.{}()", "rand_like randn_like", "torch.{}(x)"),
        **methods("Tensor.{}(shape)", "kaiming_normal kaiming_uniform", "torch.nn.init.{}_(torch.empty(shape), 0.01)"),
        "Tensor.glorot_uniform(shape)": "torch.nn.init.xavier_uniform_(torch.empty(shape))",
        "Tensor.scaled_uniform(shape)": "torch.empty(shape).uniform_(-(count**-0.5), count**-0.5)",
        "Tensor.normal(shape, mean=1, std=2)": "torch.normal(1, 2, shape)",
        "Tensor.uniform(shape, low=1, high=2)": "torch.empty(shape).uniform_(1, 2)",
        "Tensor.randint(shape, high=1000)": "torch.randint(1000, shape, dtype=torch.int32)",
        "Tensor.randperm(count)": "torch.randperm(count, dtype=torch.int32)",
        "unit.dropout(0.125)": "F.dropout(unit, 0.125)",
        **same("unit.multinomial(256, True)", "unit.multinomial(256)"),
    },
    is_random=True,
    tolerance=0.03,  # The quantiles of the fewest samples, 65,536, vary by about 0.003 of the largest.
)

REDUCTIONS = Group(
    [along(1, 2048, 1024), along(0, 2048, 1024), along(1, 65536, 10), along(0, 1_000_000)],
    smooth={
        **methods("x.{}(axis)", "cumsum log_softmax logcumsumexp logsumexp mean softmax std sum var"),
        **methods("factors.{}(axis)", "cumprod prod"),
        **methods("distinct.{}(axis)", "cummax cummin median nanmedian sort"),
        **same("x.norm(2, axis)", "distinct.quantile(0.25, axis)"),
        **methods("distinct.{}(axis)", "max min", "distinct.a{}(axis)"),
        **methods("x.{}(axis)", "std_mean var_mean", "torch.{}(x, axis)"),
        "distinct.topk(5, axis)": "distinct.topk(5, axis)",
        "x.softmin(axis)": "F.softmin(x, axis)",
        "x.normalize(dim=axis)": "F.normalize(x, dim=axis)",
    },
    plain={**methods("distinct.{}(axis)", "argmax argmin argsort"), **methods("mask.{}(axis)", "all any")},
)

MATRICES = Group(
    [matrices(1024, 1024), matrices(16384, 32)],
    smooth={
        **methods("x.{}()", "tril triu"),
        **same("x.transpose(0, 1)", "x.flip(1)", "x.roll(3, 1)", "x.repeat(2, 2)", "x.repeat_interleave(2, 1)"),
        **same("x.chunk(2, 1)", "x.split(16, 1)[1]", "x.unfold(1, 4, 2)", "x.diagonal()", "row.diag()"),
        **same("row.expand(shape)", "x[picks]", "x[:, ::2]", "x.gather(1, places)", "x.masked_select(mask)"),
        **same("x.scatter(1, order, y)", "x.index_add(0, picks, y)", "x.scatter_reduce(1, places, y, 'sum')"),
        **same("x.scatter_reduce(1, places, y, 'amax')", "x.scatter_add(1, places, y)", "x.index_select(0, picks)"),
        **same("column.outer(row)", "x.trace()", "x.unbind(1)[1]"),
        "x.mse_loss(target)": "F.mse_loss(x, target)",
        **methods("x.{}(y, dim=1)", "cat stack", "torch.{}([x, y], 1)"),
        "x.shrink((None, (1, 17)))": "x[:, 1:17]",
        "x.layernorm()": "F.layer_norm(x, x.shape[-1:])",
        **methods("x.{}(labels)", "cross_entropy nll_loss", "F.{}(x, labels)"),
        "x.sparse_categorical_crossentropy(labels)": "F.cross_entropy(x, labels)",
        "unit.binary_crossentropy(target)": "F.binary_cross_entropy(unit, target)",
        "x.binary_crossentropy_logits(target)": "F.binary_cross_entropy_with_logits(x, target)",
    },
    plain={
        **same("mask.nonzero()", "i.unique()", "i.unique(return_inverse=True)", "i.flatten().bincount()"),
        "column.meshgrid(row)": "torch.meshgrid(column, row, indexing='ij')",
        "labels.one_hot(columns)": "F.one_hot(labels, columns)",
        "ordered.searchsorted(x)": "torch.searchsorted(ordered, x)",
    },
)

PRODUCTS = Group(
    [products(512, 768, 768), products(1, 2048, 2048), products(8192, 32, 32)],
    smooth={
        **methods("x.{}(w)", "dot matmul", "x @ w"),
        "x.cdist(w.T)": "torch.cdist(x, w.T)",
        "x.linear(w, bias)": "torch.addmm(bias, x, w)",
        "Tensor.einsum('ik,kj->ji', x, w)": "torch.einsum('ik,kj->ji', x, w)",
    },
)

IMAGES = Group(
    [images(8, 32, 56), images(1, 256, 14)],
    smooth={
        "x.conv2d(w, bias, padding=1)": "F.conv2d(x, w, bias, padding=1)",
        "x.conv2d(w, dilation=2)": "F.conv2d(x, w, dilation=2)",
        "x.conv2d(filters, groups=channels)": "F.conv2d(x, filters, groups=channels)",
        "x.conv_transpose2d(w, stride=2)": "F.conv_transpose2d(x, w, stride=2)",
        **methods("distinct.{}((2, 2))", "avg_pool2d max_pool2d", "F.{}(distinct, 2)"),
        **methods("distinct.{}((3, 3), 2, padding=1)", "avg_pool2d max_pool2d", "F.{}(distinct, 3, 2, 1)"),
        "x.max_unpool2d(places)": "F.max_unpool2d(x, places, 2)",
        "x.grid_sample(grid)": "F.grid_sample(x, grid, align_corners=False)",
        "x.interpolate(larger)": "F.interpolate(x, larger, mode='bilinear')",
        "x.interpolate(larger, 'nearest')": "F.interpolate(x, larger)",
        **methods("x.pad((2, 2, 2, 2), '{}')", "circular constant reflect replicate", "F.pad(x, (2, 2, 2, 2), '{}')"),
        "x.batchnorm(scale, bias, mean, (variance + 1e-5).rsqrt())": "F.batch_norm(x, mean, variance, scale, bias)",
        "x.permute(0, 2, 3, 1)": "x.permute(0, 2, 3, 1)",
        "x.rearrange('n (c a b) h w -> n c (h a) (w b)', a=2, b=2)": "F.pixel_shuffle(x, 2)",
    },
)

ATTENTION = Group(
    [heads(4, 256, 256), heads(1, 1, 4096)],
    smooth={"q.scaled_dot_product_attention(k, v)": "F.scaled_dot_product_attention(q, k, v)"},
)

EXPERTS = Group(
    [experts(2048, 8), experts(256, 32)],
    smooth={"x.ragged_dot(w, sizes)": "torch.cat([run @ matrix for run, matrix in zip(x.split(sizes.tolist()), w)])"},
)

FACTORISATIONS = Group(
    [arrays(128, 64), arrays(256, 8, 8)],
    smooth={"x.qr()": "torch.linalg.qr(x)", "x.svd(False)[1]": "torch.linalg.svdvals(x)"},
)

GROUPS = [
    ELEMENTWISE, COMPLEX, CREATION, RANDOM, REDUCTIONS, MATRICES, PRODUCTS, IMAGES, ATTENTION, EXPERTS, FACTORISATIONS,
]  # fmt: skip
