"""Checks a program of each kind against NumPy, and prints how many kernels it compiled and graphs it planned.

With an argument it has other sizes of the same classes, and its symbols have other serials.
"""

import json
import sys

import numpy as np

import treadle as td
from treadle import Tensor

shift = len(sys.argv) - 1
for _ in range(97 * shift):
    td.Variable("unused", 0, 1).bind(0)
rng = np.random.default_rng(shift)
data, weights = rng.standard_normal((2, 128, 128), np.float32)
weight = Tensor(weights)


def check(found, expected):
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-4, atol=1e-4)


@td.custom_kernel
def reverse(k, x):
    out = k.output(x.shape)
    out[:] = x[::-1]
    return out


@td.jit(dynamic=True)
def varying(x):
    return td.loop(x.shape[0], lambda i: reverse(x)[i] * 2)


check(Tensor(data) + 1, data + 1)
check(td.jit(lambda x: x @ weight)(Tensor(data)), data @ weights)
check(Tensor(data).shard(("CPU", "CPU:1"), 0).sum(0), data.sum(0))
for size in (5 + shift, 40 + shift):
    check(varying(Tensor(data[0, :size])), 2 * data[0, :size][::-1])
print(json.dumps([td.counters.compiled, td.counters.planned]))
