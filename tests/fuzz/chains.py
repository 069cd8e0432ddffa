"""Random chains of products, masks and row reductions, and their gradients, under PCONTIG=2 against DEV=REF."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

import treadle as td
from fuzz.shrinking import call_of, without_each
from treadle import Tensor, Variable

MACHINES = {"cpu": {"DEV": "CPU", "THREADS": 3}, "gpu": {"DEV": "SIM", "TARGET": "sm_80"}, "webgpu": {"DEV": "WEBGPU"}}
ROWS = {"cpu": [1, 2, 7, 16, 37, 70, 130, 270], "gpu": [1, 2, 5, 9]}
COLUMNS = {"cpu": [1, 5, 33, 255, 256, 257, 300, 400, 513, 701], "gpu": [1, 5, 33, 64, 65, 80, 131]}
WIDTHS = [1, 2, 3, 4, 8, 13]

# In these expressions, s is the wide value, and i and j number its rows and columns.
MASKS = ["j <= i + n", "j > i - n", "(j <= i + n) & (j > i - 9)", "(j < 4) | (j >= i + n)", "j < n", "i < n",
         "2 * i + n >= j", "j != i", "j // 16 <= i // 4", "(i + j) % 3 > 0", "j < length", "~(j >= n - i)",
         "bias > row"]  # fmt: skip
MASKINGS = ["({}).where(s, -inf)", "({}).where(s, 0)", "s * ({})", "s + ({}).where(0.0, -inf)", "({}).where(s, -9)",
            "s.masked_fill({}, -inf)"]  # fmt: skip
MAPS = ["s * 0.5", "-s", "s * 4", "s.tanh()", "s.sigmoid()", "s.relu()", "s.clip(-9, 2).exp()", "s + bias", "s * row",
        "s + column", "s - 0.01 * (i - j)", "s * (u @ v.transpose(-1, -2))", "s.tril(n)", "s.triu(-n)", "s * gain",
        "s * s.sigmoid()", "s + q @ k.transpose(-1, -2)", "s.flip(-1)", "s.flatten(0, -2).tanh().reshape(s.shape)",
        "(s.reshape(-1, *s.shape[-2:]) * 0.5).softmax(-1).reshape(s.shape)"]  # fmt: skip
# A wholly centred row sums to nothing but rounding, which leaves no scale to judge an error by.
NORMS = ["s.softmax(-1)"] * 5 + [
    "s.softmax(-2)", "s.log_softmax(-1)", "(s - s.logsumexp(-1, True)).exp()", "(s - s.max(-1, True)).exp()",
    "s - s.max(-1, True)", "s - s.mean(-1, True) / 2", "s / (s.abs().sum(-1, True) + 1)", "s * s.max(-1, True)",
    "(s - s.max(-1, True) - 1).exp()", "(s - s.max(-1, True).maximum(row)).exp()", "(s.min(-1, True) - s).exp()",
    "s.softmax(-1) * s.softmax(-1)", "s * s.sigmoid().mean(-1, True)", "(s - s.max(-1, True) * 0.9).exp()",
]  # fmt: skip
ENDS = ["s @ v"] * 6 + [
    "s.sum(-1)", "s.max(-1)", "s.logsumexp(-1)", "s.sum(-2)", "s.transpose(-1, -2) @ u", "(s @ v).tanh() + u",
    "s @ v + s.sum(-1, True)", "s @ v * s.max(-1, True)", "s @ v + s.tanh() @ v", "(s @ v).softmax(-1)", "s.sum()",
    "(s @ v @ v.transpose(-1, -2)).tanh() @ k", "(s @ v).transpose(0, -2).flatten()", "(s @ v)[..., -1:, :]",
    "s.reshape(-1, *s.shape[-2:]) @ v.reshape(-1, *v.shape[-2:])", "s.flatten(0, -2).logsumexp(-1)",
]  # fmt: skip


class Chain(NamedTuple):
    seed: int
    batch: tuple[int, ...]
    sizes: tuple[int, int, int, int]
    n: int
    steps: tuple[str, ...]
    wanted: tuple[str, ...]
    """`result`, and the inputs whose gradients are computed with it."""
    special: tuple[str, float] | None
    """An input, and a value that is not finite to put in it."""
    varying: tuple[int, ...] = ()
    """Which of `sizes` the compiled chain takes at run time."""


def random_chain(seed, machine):
    choose = random.Random(seed)
    sizes = choose.choice(ROWS[machine]), choose.choice(COLUMNS[machine]), *choose.choices(WIDTHS, k=2)

    def step():
        masking = choose.choice(MASKINGS).format(choose.choice(MASKS))
        return choose.choice([masking, masking, choose.choice(MAPS), choose.choice(MAPS), choose.choice(NORMS)])

    steps = [step() for _ in range(choose.randint(0, 2))] + choose.choices(NORMS, k=choose.random() < 0.8)
    steps += [step() for _ in range(choose.random() < 0.4)] + [choose.choice(ENDS)]
    read = [
        "q",
        "k",
        *(
            name
            for name in ("v", "row", "column", "gain")
            if any(f"{op} {name}" in each for op in "@*+" for each in steps)
        ),
    ]
    wanted = ["result"] if choose.random() < 0.6 else choose.sample(["result", *read], choose.randint(1, len(read) + 1))
    special = choose.choice(["bias", *read]), choose.choice([math.nan, math.inf, -math.inf])
    batch, n = choose.choice([(), (), (2,), (2, 1), (2, 3)]), choose.choice([0, 1, choose.randint(0, sizes[1])])
    special = special if choose.random() < 0.3 else None
    varying = choose.choice([(), (), (), (), (0, 1), (0, 1), (0,), (1,), (0, 1, 2, 3)])
    return Chain(seed, batch, sizes, n, tuple(steps), tuple(wanted), special, varying)


def _result_and_gradients(chain, names):
    rows, columns = names["bias"].shape[-2:]
    names = names | {"i": Tensor.arange(rows)[:, None], "j": Tensor.arange(columns), "n": chain.n, "inf": math.inf}
    result = names["q"] @ names["k"].transpose(-1, -2)
    for step in chain.steps:
        result = eval(step, {**names, "s": result})
    inputs = [names[name] for name in chain.wanted if name != "result"]
    if not inputs:
        return [result]
    return [result] * ("result" in chain.wanted) + (result * names["weights"]).sum().gradient(*inputs)


def _at_run_time_sizes(chain, names):
    """Reading a size as a number fixes it."""
    for number, size in enumerate((*names["bias"].shape[-2:], names["q"].shape[-1], names["v"].shape[-1])):
        if number not in chain.varying:
            int(size)
    return _result_and_gradients(chain, names)


def evaluated(chain, dtype):
    numbers, (rows, columns, depth, width) = np.random.default_rng(chain.seed), chain.sizes
    shapes = {"q": (rows, depth), "k": (columns, depth), "v": (columns, width), "u": (rows, width),
              "bias": (rows, columns), "row": (rows, 1), "column": (1, columns), "gain": (1, 1)}  # fmt: skip
    arrays = {name: numbers.uniform(-1, 1, chain.batch + shape).astype(np.float32) for name, shape in shapes.items()}
    if chain.special:
        spoilt = arrays[chain.special[0]]
        spoilt.flat[numbers.integers(spoilt.size)] = chain.special[1]
    names = {name: Tensor(array.astype(dtype)) for name, array in arrays.items()}
    names["length"] = Variable("length", 0, columns).bind(chain.n)
    (result,) = _result_and_gradients(chain._replace(wanted=("result",)), names)
    names["weights"] = Tensor(numbers.uniform(-1, 1, result.shape)).cast(result.dtype)
    if chain.varying:
        found = td.jit(lambda names: _at_run_time_sizes(chain, names), dynamic=True)(names)
    else:
        found = _result_and_gradients(chain, names)
    Tensor.realize(*found)
    return [each.numpy() for each in found]


def check(chain, machine):
    with td.Context(DEV="REF"):
        exact, rounded = (evaluated(chain._replace(varying=()), dtype) for dtype in (np.float64, np.float32))
    settings = MACHINES[machine]
    if machine == "cpu" and chain.seed % 2:  # Gradients share a kernel only if its batches keep every thread busy.
        settings = settings | {"THREADS": 1}
    with td.Context(PCONTIG=2, VERIFY=1, **settings):
        found = evaluated(chain, np.float32)
    has_mask = any(word in step for step in chain.steps for word in ("j", "i < n", "tri"))
    has_mask |= chain.wanted != ("result",) and "-1:" in chain.steps[-1]  # A slice's gradient is padded with zeros.
    after_infinity = list(itertools.dropwhile(lambda step: "inf" not in step, chain.steps))
    may_skip_infinity = any(step.startswith("s * (") and "@" not in step for step in after_infinity)
    for actual, expected, narrow in zip(found, exact, rounded):
        is_finite = np.isfinite(expected) & np.isfinite(narrow)
        # A sum whose terms cancel is only as accurate as float32 lets the reference be.
        error = np.abs(narrow[is_finite] - expected[is_finite]).max(initial=0)
        tolerance = 1e-4 * np.abs(expected[is_finite]).max(initial=1) + 10 * error
        np.testing.assert_allclose(actual[is_finite], expected[is_finite], rtol=0, atol=tolerance)
        # A skipped term takes its NaN with it, and a factor that moves across a sum may turn NaN into infinity.
        is_special = ~np.isfinite(expected) & ~np.isfinite(narrow)
        if not has_mask or (chain.wanted == ("result",) and not chain.special and not may_skip_infinity):
            assert not np.isfinite(actual[is_special]).any(), "a NaN or an infinity was lost"


class Case(NamedTuple):
    chain: Chain
    machine: str

    def check(self):
        check(*self)

    def simpler(self):
        *steps, end = self.chain.steps
        return (self._replace(chain=self.chain._replace(steps=(*fewer, end))) for fewer in without_each(steps))

    def source(self):
        return f"from math import inf, nan\n{call_of(self)}"


def draw(seed, machine=None):
    machine = machine or random.Random(-seed).choice(["cpu", "gpu"])
    return Case(random_chain(seed, machine), machine)
