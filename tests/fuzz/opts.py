"""Random sequences of opts: each must be refused with `KernelOptError`, or match NumPy."""

import random
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz.shrinking import call_of, without_each
from fuzz.varying import with_sizes
from treadle import AxisType, KernelOptError, Opt, OptOps, Tensor, Variable
from treadle.kernel.lower.pipelining import loop_of_copy
from treadle.kernel.opts.apply import PIECES, apply_opt

MACHINES = {"cpu": {"DEV": "CPU", "THREADS": 3}, "gpu": {"DEV": "SIM", "TARGET": "sm_80"}, "webgpu": {"DEV": "WEBGPU"}}
SIZES = [2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 31, 32]
AMOUNTS = [2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 16, 32]
CASES = {}


def case(make):
    """`make(draw)` gives a tensor whose last kernel takes the opts, and its value in NumPy."""
    CASES[make.__name__] = make
    return make


class Draw:
    """Random inputs, each as a tensor and as an exact array. `stored` marks the kernel that takes the opts."""

    def __init__(self, seed, opts, varies=False):
        self.random, self.opts = np.random.default_rng(seed), opts
        self._bounds = random.Random(seed) if varies else None

    def varying(self, size):
        """The size itself or, if sizes vary, most often a `Variable` with that value."""
        if not self._bounds or self._bounds.random() < 0.25:
            return size
        least, most = self._bounds.choice([1, 2, 2, size // 2 + 1, size]), size + self._bounds.choice([0, 1, 7, size])
        return Variable("size", least, most).bind(size)

    def sizes(self, count, most=32):
        return [self.varying(size) for size in self.numbers(count, most)]

    def numbers(self, count, most=32):
        return [int(size) for size in self.random.choice([size for size in SIZES if size <= most], count)]

    def floats(self, *shape, low=-1.0, high=1.0, dtype=np.float32):
        values = self.random.uniform(low, high, [*map(int, shape)]).astype(dtype)
        return with_sizes(Tensor(values), shape), values.astype(np.float64)

    def integers(self, *shape, low=1, high=9):
        values = self.random.integers(low, int(high), [*map(int, shape)], np.int32)
        return with_sizes(Tensor(values), shape), values

    def variable(self, most, least=1):
        size = int(self.random.integers(least, most + 1))
        return Variable("n", least, most).bind(size), size

    def stored(self, tensor):
        return tensor.contiguous(opts=self.opts)


@case
def elementwise(draw):
    m, n, k = draw.sizes(3, 13)
    (x, a), (y, b), (z, c) = draw.floats(m, n, k), draw.floats(k, n), draw.floats(m, 1, 1)
    return draw.stored(x.flip(2) * y.T + z), a[:, :, ::-1] * b.T + c


@case
def padding(draw):
    m, n = draw.sizes(2)
    (x, a), (y, b) = draw.floats(m, n), draw.floats(m + 3, 2)
    expected = np.concatenate([np.pad(a, ((1, 2), (0, 1)), constant_values=5), b], 1)
    return draw.stored(x.pad(((1, 2), (0, 1)), value=5).cat(y, dim=1)), expected


@case
def gather(draw):
    m, n, k = draw.sizes(3, 17)
    (x, a), (rows, chosen) = draw.floats(m, n), draw.integers(k, 3, low=0, high=m)
    return draw.stored(x[rows].sum(1)), a[chosen].sum(1)


@case
def integer_division(draw):
    m, n = draw.sizes(2)
    (x, a), (y, b) = draw.integers(m, n, low=-99, high=99), draw.integers(n)
    return draw.stored(((x + 7) // y + 100 % y).sum(1)), ((a + 7) // b + 100 % b).sum(1)


@case
def maximum_of_negatives(draw):
    x, a = draw.floats(*draw.sizes(3, 17), low=-9, high=-1)
    axes = [(0,), (1,), (2,), (0, 2), (0, 1, 2)][draw.random.integers(5)]
    return draw.stored(x.max(axes)), a.max(axes)


@case
def sum_of_exp(draw):
    x, a = draw.floats(*draw.sizes(3, 17))
    axes = [(0,), (1,), (2,), (0, 2), (0, 1, 2)][draw.random.integers(5)]
    return draw.stored(x.exp().sum(axes).log()), np.log(np.exp(a).sum(axes))


@case
def product(draw):
    x, a = draw.floats(*draw.sizes(2), low=0.8, high=1.25)
    return draw.stored(x.prod(0)), a.prod(0)


@case
def long_sum(draw):
    x, a = draw.floats(*draw.sizes(1, 4), draw.varying(int(draw.random.choice([1031, 1200, 2048]))), low=0)
    return draw.stored(x.mean(1)), a.mean(1)


@case
def matmul(draw):
    m, n, k = draw.sizes(3, 24)
    (x, a), (y, b), (z, c) = draw.floats(m, k), draw.floats(k, n), draw.floats(n)
    return draw.stored((x @ y + z).relu()), np.maximum(a @ b + c, 0)


@case
def batched_matmul_of_halves(draw):
    m, n, k = draw.sizes(3, 13)
    (x, a), (y, b) = draw.floats(3, m, k), draw.floats(n, k, dtype=np.float16)
    return draw.stored(x @ (y.float() + 1).T), a @ (b + 1).T


@case
def convolution(draw, channels=None):
    (inputs, outputs), (height, width) = channels or draw.sizes(2, 4), draw.sizes(2, 8)
    step = int(draw.random.integers(1, 3))
    (x, a), (w, b) = draw.floats(1, inputs, height, width), draw.floats(outputs, inputs, 3, 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 2), (2, 3))
    expected = np.einsum("bihwyx,oiyx->bohw", windows[:, :, ::step, ::step], b)
    return draw.stored(x.conv2d(w, stride=step, padding=1)), expected


@case
def convolution_that_skips_padding(draw):
    return convolution(draw, (8, 16))


def _softmax(values, axis):
    return np.exp(values) / np.exp(values).sum(axis, keepdims=True)


@case
def softmax(draw):
    x, a = draw.floats(*draw.sizes(3, 13), low=-9, high=-1)
    axis = int(draw.random.integers(3))
    return draw.stored(x.softmax(axis)), _softmax(a, axis)


@case
def layer_norm(draw):
    m, n = draw.sizes(2)
    (x, a), (w, b) = draw.floats(m, n), draw.floats(n)
    expected = (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 0.01) * b
    return draw.stored(x.layernorm(eps=0.01) * w), expected


@case
def centred_columns(draw):
    m, n, k = draw.sizes(3, 9)
    (x, a), (y, b) = draw.floats(m, n, k), draw.floats(k)
    scaled, exact = x * y, a * b
    expected = (exact - exact.max(2, keepdims=True)).sum(2) + a.sum((1, 2))[:, None]
    return draw.stored((scaled - scaled.max(2, keepdim=True)).sum(2) + x.sum((1, 2)).unsqueeze(1)), expected


@case
def in_place(draw):
    m, n = draw.sizes(2)
    (x, a), (y, b) = draw.floats(m, n), draw.floats(n)
    return x.assign(draw.stored(x * 2 + y)), a * 2 + b


@case
def in_place_step(draw):
    m, n, k = draw.sizes(3, 17)
    (w, c), (x, a), (g, b) = draw.floats(m, n), draw.floats(k, m), draw.floats(k, n)
    return w.assign(draw.stored(w - 0.5 * (x.T @ g))), c - 0.5 * (a.T @ b)


@case
def in_place_softmax(draw):
    x, a = draw.floats(*draw.sizes(2))
    return x.assign(draw.stored(x.softmax(1))), _softmax(a, 1)


@case
def variable_matmul(draw):
    limits = draw.numbers(3, 17)
    (x, a), (y, b) = draw.floats(limits[0], limits[2]), draw.floats(limits[2], limits[1])
    (m, rows), (n, columns), (k, terms) = (
        draw.variable(limit, least=0) if draw.random.random() < 0.6 else (limit, limit) for limit in limits
    )
    return draw.stored(x[:m, :k].exp() @ y[:k, :n]), np.exp(a[:rows, :terms]) @ b[:terms, :columns]


@case
def variable_softmax(draw):
    limits = draw.numbers(2)
    x, a = draw.floats(*limits, low=-9, high=-1)
    (m, rows), (n, columns) = (
        draw.variable(limit) if draw.random.random() < 0.7 else (limit, limit) for limit in limits
    )
    return draw.stored(x[:m, :n].softmax(1)), _softmax(a[:rows, :columns], 1)


@case
def variable_sum_with_an_epilogue(draw):
    m, limit = draw.numbers(2, 9)
    (x, a), (y, b), (z, c) = draw.floats(m, limit), draw.floats(m, limit + 1), draw.floats(m)
    k, terms = draw.variable(limit, least=0) if draw.random.random() < 0.5 else (Variable("n", 0, limit).bind(0), 0)
    result = (x[:, :k] * z.unsqueeze(1)).sum(1) + y[:, k] + z
    return draw.stored(result), (a[:, :terms] * c[:, None]).sum(1) + b[:, terms] + c


@case
def reduction_of_reductions(draw):
    x, a = draw.floats(*draw.sizes(3, 9))
    return draw.stored(x.logsumexp(2).max(1) - x.min()), np.log(np.exp(a).sum(2)).max(1) - a.min()


@case
def chain(draw):
    m, k, n, p = draw.sizes(4, 13)
    (x, a), (y, b), (z, c) = draw.floats(m, k), draw.floats(k, n), draw.floats(n, p)
    return draw.stored((x @ y).relu() @ z), np.maximum(a @ b, 0) @ c


def _attention_inputs(draw, *batch):
    """The keys fill one block or several, on either machine."""
    (m,), (k, p), n = draw.sizes(1, 13), draw.sizes(2, 4), int(draw.random.choice([6, 24, 70, 96, 260]))
    n = draw.varying(n)
    return draw.floats(*batch, m, k), draw.floats(*batch, k, n), draw.floats(*batch, n, p)


@case
def attention(draw):
    (x, a), (y, b), (z, c) = _attention_inputs(draw, 2)
    return draw.stored((x @ y).softmax(2) @ z), _softmax(a @ b, 2) @ c


@case
def windowed_attention(draw):
    (x, a), (y, b), (z, c) = _attention_inputs(draw)
    m, n, reach = len(a), len(c), int(draw.random.integers(max(len(c) - 13, 1)))
    ahead = Tensor.arange(z.shape[0]) - Tensor.arange(x.shape[0])[:, None]
    exact = np.arange(n) - np.arange(m)[:, None]
    scores = ((ahead <= reach) & (ahead > reach - 20)).where(x @ y, -np.inf)
    expected = _softmax(np.where((exact <= reach) & (exact > reach - 20), a @ b, -np.inf), 1) @ c
    return draw.stored(scores.softmax(1) @ z), expected


@case
def variable_attention(draw):
    (x, a), (y, b), (z, c) = _attention_inputs(draw)
    (m, rows), (n, keys) = draw.variable(len(a)), draw.variable(len(c))
    return draw.stored((x[:m] @ y[:, :n]).softmax(1) @ z[:n]), _softmax(a[:rows] @ b[:, :keys], 1) @ c[:keys]


def _proposal(choose, kernel):
    """One opt, or a padding and the split that it allows. Most are plausible, and some are not."""

    def reference(axis):
        return axis.name if choose.random() < 0.5 else kernel.axes.index(axis)

    axis, amount = choose.choice(kernel.axes), choose.choice(AMOUNTS)
    match choose.choice([OptOps.SPLIT] * 4 + [OptOps.SWAP, OptOps.STAGE] * 2 + [OptOps.PADTO, OptOps.DEMOTE]):
        case OptOps.SWAP:
            return [Opt(OptOps.SWAP, reference(axis), reference(choose.choice(kernel.axes)))]
        case OptOps.STAGE:
            return [Opt(OptOps.STAGE, reference(axis), choose.choice(kernel.buffers).name)]
        case OptOps.PADTO:
            return [Opt(OptOps.PADTO, reference(axis), amount)]
        case OptOps.DEMOTE:
            axis = choose.choice([axis, *kernel.axes[:2]])  # Shared loops come first.
            padding = [Opt(OptOps.PADTO, reference(axis), amount)] if axis.extent % amount != 0 else []
            return [*padding, Opt(OptOps.DEMOTE, reference(axis), amount)]
    role = choose.choice(PIECES[axis.type] if axis.type in PIECES and choose.random() < 0.9 else list(AxisType))
    divisors = [each for each in range(2, 33) if axis.extent % each == 0]
    amount = choose.choice([0, amount, amount, *choose.sample(divisors, min(len(divisors), 2))])
    split = Opt(OptOps.SPLIT, reference(axis), (amount, role, True) if choose.random() < 0.3 else (amount, role))
    return [Opt(OptOps.PADTO, reference(axis), amount), split] if amount and axis.extent % amount != 0 else [split]


def random_opts(choose, tensor, before=(), after=()):
    """For the last kernel of `tensor`, between those opts of `before` and `after` that apply.

    Most that do not apply are drawn again, so that long sequences are accepted.
    """
    kernel, _, target = td.plan(tensor).calls[-1]._request

    def with_any(given):
        changed = kernel
        for opt in given:
            with suppress(KernelOptError):
                changed = apply_opt(changed, opt, target)
        return changed

    kernel = with_any(before)
    length = len(kernel.opts) + choose.randint(1, 2 if after else 9)
    for _ in range(5 * length if kernel.axes else 0):
        proposal, changed = _proposal(choose, kernel), kernel
        try:
            for opt in proposal:
                changed = apply_opt(changed, opt, target)
        except KernelOptError:
            if choose.random() < 0.01:
                return [*kernel.opts, *proposal]
            continue
        kernel = changed
        if len(kernel.opts) >= length:
            break
    kernel = with_any(after)
    # Few sequences would draw a pipeline by chance, since it needs a copy and must come last.
    loops = [loop for stage in kernel.stages if (loop := loop_of_copy(kernel, stage))]
    if loops and target.has_work_groups and choose.random() < 0.6:
        kernel = with_any([Opt(OptOps.PIPELINE, choose.choice(loops).name, choose.randint(2, 4))])
    return [*kernel.opts]


def is_accepted(name, seed, opts, varies=False):
    """Raises unless the opts are refused, or are all applied and give the right values."""
    result, expected = CASES[name](Draw(seed, opts, varies))
    try:
        calls = td.plan(result).calls
    except KernelOptError:
        return False
    assert calls[-1].opts == opts
    actual = result.numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=False)
    return True


def _settings(machine):
    return td.Context(VERIFY=1, PCONTIG=2, **MACHINES[machine])


class Case(NamedTuple):
    name: str
    seed: int
    machine: str
    opts: list[Opt]
    varies: bool = False
    """Whether the inputs have run-time sizes, and so run-time strides."""

    def check(self):
        """Whether the opts were accepted."""
        with _settings(self.machine):
            return is_accepted(self.name, self.seed, self.opts, self.varies)

    def simpler(self):
        return (self._replace(opts=fewer) for fewer in without_each(self.opts))

    def source(self):
        return call_of(self)


def draw(seed, machine=None):
    machine = machine or random.Random(-seed).choice(["cpu", "gpu"])
    name, varies = list(CASES)[seed % len(CASES)], seed // len(CASES) % 2 == 1
    with _settings(machine):
        result, _ = CASES[name](Draw(seed, [], varies))
        return Case(name, seed, machine, random_opts(random.Random(seed), result), varies)
