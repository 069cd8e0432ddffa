"""Reductions, layers and transformations under `jit(dynamic=True)`: plain code's results and errors."""

import numpy as np
import pytest
import torch
from tensor.composite_methods import COMPOSITE_CASES
from tensor.methods import BASIC_CASES
from tensor.oracle import assert_close, normal
from tensor.varying import Varying, assert_alike, check, listed, singles, vectors

import treadle as td
from treadle import Tensor, Variable

PLANES = singles((5, 5), (3, 7), (2, 2))
IMAGES = singles((2, 2, 7, 7), (3, 2, 5, 8), (2, 2, 12, 6))
KERNELS = [[(2, 4, 7, 7), (4, 2, 3, 2), (4,)], [(3, 6, 8, 5), (2, 3, 3, 2), (2,)], [(2, 4, 7, 7), (4, 3, 3, 2), (4,)]]
HEADS = [[(2, 5, 5), (2, 5, 5), (2, 5, 5)], [(3, 2, 7), (3, 4, 7), (3, 4, 3)], [(2, 3, 4), (2, 3, 5), (2, 3, 4)]]


def labels(x, size):
    return (x.detach() * 100).abs().int() % size


def unpooled(x):
    return Tensor.max_unpool2d(*x.max_pool2d(return_indices=True), output_size=x.shape)


def scattered(x, y):
    index = labels(y, x.shape[0])
    return x.gather(0, index), x.scatter(0, index, y, "add"), x.scatter_reduce(0, index, y, "mean")


def dropped(x):
    with Tensor.train():
        return x.dropout(0.3)


CASES = {
    "sums": Varying(lambda x: (x[2:].sum(0), x[2:].mean(0), x.prod(1), x[1:].var(0), x.std(), x[2:].any()), PLANES),
    "extremes": Varying(lambda x: (x[2:].max(0), x.argmax(), x.argmin(1), *x.cummax(1)), PLANES),
    "norms": Varying(lambda x: (x[2:].softmax(0), x.logsumexp(1), x.layernorm(), x.normalize()), PLANES),
    "running": Varying(lambda x: (x[2:].cumsum(), x[2:].cumprod(0), x[2:].logcumsumexp()), vectors(9, 2, 3, 13), 2),
    "sort": Varying(lambda x: (*x[2:].sort(), *x.topk(x.shape[0] // 2), *x.topk(3)), vectors(7, 8, 3, 2, 11)),
    "ranks": Varying(lambda x: (x.median(), *x[2:].median(0), x.quantile([0.2, 0.7], 1), x.quantile(0.4)), PLANES),
    "distances": Varying(lambda x: (x.cdist(x[1:]), x.norm(3, 0), x.trace(), x[0].outer(x[:, 0])), PLANES),
    "grid": Varying(lambda x: x.grid_sample(x.permute(0, 2, 3, 1), padding_mode="reflection"), IMAGES),
    "search": Varying(lambda x: x.sort()[0].searchsorted(x[:, 1:]), PLANES),
    "multinomial": Varying(lambda x: x.abs().multinomial(x.shape[0], True), PLANES),
    "power": Varying(lambda x: (x ** x.shape[0], x.int() ** (x.shape[0] - 3)), PLANES),
    "labels": Varying(lambda x: x.cross_entropy(labels(x[:, 0], x.shape[1]), weight=x[0].detach().abs()), PLANES),
    "smoothing": Varying(lambda x: x.cross_entropy(x.softmax(), label_smoothing=0.2), PLANES),
    "targets": Varying(lambda x, y: x.binary_crossentropy_logits(y), [[(3,), (3,)], [(5,), (5,)], [(5,), (3,)]]),
    "one_hot": Varying(lambda x: labels(x, x.shape[0]).one_hot(x.shape[0]), PLANES),
    "batchnorm": Varying(lambda x, y: x.batchnorm(y, y, y, y), [[(3, 3), (3,)], [(2, 5), (5,)], [(2, 5), (4,)]]),
    "dropout": Varying(dropped, PLANES),
    "scatter": Varying(scattered, [[(3, 3), (3, 3)], [(5, 4), (7, 2)], [(5, 2), (3, 4)]]),
    "einsum": Varying(lambda x: Tensor.einsum("ii,ij,kj->k", x @ x.T, x, x), PLANES),
    "rearrange": Varying(lambda x: x.rearrange("(a b) c -> b (c a)", b=3), singles((6, 6), (3, 5), (7, 2))),
    "attention": Varying(lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True), HEADS),
    "masked attention": Varying(lambda q, k, v: q.scaled_dot_product_attention(k, v, k[0, :, 0] > 0), HEADS),
    "grouped attention": Varying(
        lambda q, k: q.scaled_dot_product_attention(k, k, k[0, :, 0], enable_gqa=True),
        [[(4, 3, 5), (2, 3, 5)], [(6, 2, 3), (3, 7, 3)], [(5, 2, 3), (3, 7, 3)]],
    ),
    "convolution": Varying(lambda x, w, b: x.conv2d(w, b, 2, stride=(2, 1), padding=1), KERNELS),
    "dilated": Varying(lambda x, w: x.conv2d(w, stride=3, dilation=2), [[(2, n), (2, 2, 2)] for n in (9, 8, 7, 2)]),
    "padding by a size": Varying(lambda x: x.conv2d(normal(3, 2, 3, 3), padding=x.shape[2] % 3), IMAGES),
    "derived channels": Varying(lambda x: x[::2].conv2d(normal(2, 3, 2)), singles((6, 4), (5, 3), (7, 3))),
    "transposed": Varying(
        lambda x: x[..., 4:].conv_transpose2d(normal(2, 3, 3, 2), stride=2, padding=(1, 0), output_padding=1), IMAGES
    ),
    "pooling": Varying(lambda x: (x.avg_pool2d(3, 2, padding=1), *x.max_pool2d(3, 2, return_indices=True)), IMAGES),
    "ceiling": Varying(
        lambda x: (x.avg_pool2d(3, 2, 1, 1, True), x.max_pool2d(2, 3, 1, 1, True), x.avg_pool2d(2, 3, 1, 0, True)),
        IMAGES,
    ),
    "global pooling": Varying(
        lambda x: (x.avg_pool2d(x.shape[2:]), *x.round().max_pool2d(x.shape[2:], return_indices=True), x.sum()), IMAGES
    ),
    "unpooling": Varying(unpooled, IMAGES),
    "nearest": Varying(lambda x: x.interpolate((7, x.shape[1] * 3 // 2), "nearest-exact"), PLANES),
    "linear": Varying(lambda x: (x.interpolate(2 * x.shape[1]), x.interpolate(x.shape[1] - 1, "linear", True)), PLANES),
    "batch of factorisations": Varying(lambda x: x.qr(), singles((3, 3, 2), (5, 3, 2))),
    "grad": Varying(td.grad(lambda x: (x[1:] * x[:-1]).sin().sum()), PLANES),
    "given gradient": Varying(lambda x, y: x.sin().gradient(x, gradient=y), [[(3,), (3,)], [(5,), (5,)], [(5,), (2,)]]),
    "vmap": Varying(lambda x: td.vmap(lambda a, b: (a[1:] * b[:-1].rand_like(), a.shape[0]))(x, x.exp()), PLANES),
    "vmap of nothing": Varying(lambda x: td.vmap(td.grad(lambda a: a.max() * a.sum()))(x[2:]), PLANES),
    "vmap of a table": Varying(lambda x: td.vmap(lambda index: x[index])(labels(x.T, x.shape[0])), PLANES),
    "loop": Varying(lambda x: td.loop(n := x.shape[0], lambda i: (x[i - 1] * x[(i + 1) % n], i, n - i)), PLANES),
    "empty loop": Varying(lambda x: td.loop(x.shape[0] - 2, lambda i: x[i + 2].exp(), reduce="sum"), PLANES, 2),
    "long loop": Varying(lambda x: td.loop(x.shape[1], lambda i: x[i]), PLANES),
    "loop over a mask": Varying(lambda x: td.scan(lambda h, each: (h * each, h), x[0, 0], x[x > -1]), PLANES),
    "growing slices": Varying(lambda x: td.loop(x.shape[0], lambda i: x[: i + 1].softmax(0).argmax(0)), PLANES),
    "scan": Varying(
        lambda x, y: td.scan(lambda h, row: ((row * h).tanh(), h.sum()), y[::2], x, reverse=True),
        [[(3, 3), (6,)], [(5, 2), (3,)], [(2, 4), (5,)]],
    ),
    "changing carry": Varying(lambda x: td.scan(lambda h, _: (h[:3], None), x, length=2)[0], vectors(3, 5)),
    "checkpoint": Varying(
        lambda x: td.scan(lambda h, each: ((h * each).sin(), h), x[0], x, checkpoint=True), vectors(11, 8, 2, 13)
    ),
    "while_loop": Varying(
        lambda x: td.while_loop(lambda h: h.sum() < 20, lambda h: h * 2, x.detach().abs(), x.shape[0]).detach(), PLANES
    ),
}


pytestmark = pytest.mark.usefixtures("on_ref")


@pytest.mark.parametrize("name", CASES)
def test_as_plain_code(name):
    check(CASES[name])


LEFT_OUT = ["item", "tolist", "numpy", "data"]
"""They read a value, which no jitted function can."""


@pytest.mark.parametrize(
    "case",
    [
        each
        for each in (*BASIC_CASES, *COMPOSITE_CASES)
        if each.is_compiled and each.inputs and each.method not in LEFT_OUT
    ],
    ids=lambda case: case.method,
)
def test_every_method(case):
    def run(function):
        rng = np.random.default_rng(0)
        Tensor.manual_seed(0)
        return listed(function(*(Tensor(np.asarray(make(rng))) for make in case.inputs)))

    assert_alike(run(td.jit(case.ours, dynamic=True)), run(case.ours), case.method)


@pytest.mark.parametrize("bound", [9, None])
def test_variables_as_lengths_and_widths(bound):
    def f(x, n, sort, attend):
        part = x[:, :n]
        return [sort(part), part.argmax(1), part.cumprod(1), part.logcumsumexp(1), attend(part, part, x)]

    def ours(x, n):
        return f(x, n, lambda part: part.sort()[0], Tensor.scaled_dot_product_attention)

    values, jitted = normal(4, 9), td.jit(ours)
    for size in (3, 9, 1):
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = f(torch.from_numpy(values), size, lambda part: part.sort()[0], attend)
        for function in (ours, jitted):
            for result, wanted in zip(function(Tensor(values), Variable("n", 1, bound).bind(size)), expected):
                assert_close(result, wanted.numpy())
