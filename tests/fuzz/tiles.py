"""Products and attention in the narrow dtypes of matrix units, at ragged sizes, under a GPU's default schedules."""

import random
from typing import NamedTuple

import numpy as np
import torch

import treadle as td
from fuzz.shrinking import call_of
from treadle import Tensor

MACHINE = {"DEV": "SIM", "TARGET": "sm_80"}
SIDES = (8, 16, 24, 40, 64, 72, 100, 128, 136, 200)
VARIANTS = ("plain", "causal", "bias", "mask", "window", "capped", "chain")


def _attention(variant, query, key, value, bias, lower):
    """The same words serve PyTorch."""
    scores = query @ key.transpose(-1, -2)
    if variant == "chain":
        return (scores / 64).relu() @ value
    scores = scores.float() / 8 if isinstance(scores, Tensor) else scores / 8
    if variant == "bias":
        scores = scores + bias
    elif variant == "capped":
        scores = (scores / 2).tanh() * 2
    elif variant == "mask":
        scores = scores.masked_fill(bias > 1, -1e4)
    elif variant != "plain":
        scores = scores.masked_fill(~lower(0), -np.inf)
        if variant == "window":
            scores = scores.masked_fill(lower(-bias.shape[0] // 2 - 1), -1e4)
    weights = scores.softmax(-1)
    return (weights.cast(value.dtype) if isinstance(weights, Tensor) else weights) @ value


class Case(NamedTuple):
    seed: int
    variant: str
    dtypes: tuple[str, str]
    sizes: tuple[int, int, int]
    varies: bool

    def _tensor(self, array, dtype, axis=None):
        """Along `axis`, it may have a run-time size."""
        tensor = Tensor(array, dtype=dtype).realize()
        if axis is None or not self.varies:
            return tensor
        size = td.Variable("size", 1, array.shape[axis]).bind(array.shape[axis])
        return tensor[(*[slice(None)] * axis, slice(size))]

    def _check_product(self, generator):
        (rows, depth, columns), least = self.sizes, [0 if each == "uint8" else -3 for each in self.dtypes]
        a, b = generator.integers(least[0], 4, (rows, 3 * depth)), generator.integers(least[1], 4, (3 * depth, columns))
        left = self._tensor(a, self.dtypes[0], 0) if self.seed % 2 else self._tensor(a.T.copy(), self.dtypes[0]).T
        right = self._tensor(b, self.dtypes[1]) if self.seed % 3 else self._tensor(b.T.copy(), self.dtypes[1]).T
        result = left.matmul(right, dtype="float32") if left.dtype.is_float else left.int() @ right.int()
        np.testing.assert_array_equal(result.numpy(), a @ b)

    def _check_attention(self, generator):
        (queries, keys, width), dtype = self.sizes, self.dtypes[0]
        arrays = [generator.integers(-2, 3, (2, count, min(width, 128))) / 2 for count in (queries, keys, keys)]
        bias, ones = generator.integers(-2, 3, (queries, keys)).astype(np.float32), np.ones((queries, keys), bool)
        expected = _attention(self.variant, *map(torch.tensor, (*arrays, bias)), torch.tensor(ones).tril).numpy()
        operands = [self._tensor(array, dtype, 0) for array in arrays]
        result = _attention(self.variant, *operands, Tensor(bias), Tensor.ones(queries, keys, dtype="bool").tril)
        tolerance = (2e-3 if dtype == "float16" else 2e-2) * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(result.float().numpy(), expected, atol=tolerance)

    def check(self):
        with td.Context(VERIFY=1, PCONTIG=2, **MACHINE):
            check = self._check_product if self.variant == "product" else self._check_attention
            check(np.random.default_rng(self.seed))
        return True

    def simpler(self):
        yield from [self._replace(varies=False)] * self.varies
        for place, size in enumerate(self.sizes):
            if smaller := [each for each in SIDES if each < size]:
                yield self._replace(sizes=(*self.sizes[:place], smaller[-1], *self.sizes[place + 1 :]))

    def source(self):
        return call_of(self)


def draw(seed):
    choose = random.Random(seed)
    variant, dtypes = choose.choice(VARIANTS), (choose.choice(["float16", "bfloat16"]),) * 2
    if choose.random() < 0.4:
        variant, dtypes = "product", choose.choice([dtypes, tuple(choose.choices(["int8", "uint8"], k=2))])
    return Case(seed, variant, dtypes, tuple(choose.choices(SIDES, k=3)), choose.random() < 0.3)
