"""Training steps on a group, whose batches and lengths change from one to the next."""

import numpy as np
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor

SHAPES = [(5, 3), (2, 7), (16, 2), (3, 11)]
"""Each batch and length. They are of one class, and some leave a member of the group without rows."""
AXES = {"data": (0, None, None), "tensor": (None, 1, 0), "parameters": (0, 0, 0)}
"""For each style, how the batch and the two weights are split."""


def _numpy_step(x, up, down):
    rows = x.reshape(-1, x.shape[-1])
    hidden = np.tanh(rows @ up)
    output = hidden @ down
    seed = 2 * output / output.size
    gradients = rows.T @ (seed @ down.T * (1 - hidden**2)), hidden.T @ seed
    return output.reshape(*x.shape[:2], -1), up - 0.5 * gradients[0], down - 0.5 * gradients[1]


def check_steps(devices, style):
    """The results are NumPy's, and only the first step is traced and compiled."""
    (batch_axis, *axes), traces = AXES[style], []
    expected = [normal(4, 6) / 2, normal(6, 3) / 2]
    up, down = (Tensor(each).shard(devices, axis).realize() for each, axis in zip(expected, axes))

    @td.jit(dynamic=True)
    def step(x):
        traces.append(None)
        rows = x.shard(devices, batch_axis).flatten(0, 1)
        output = (rows @ up).tanh() @ down
        for weight, gradient in zip((up, down), output.square().mean().gradient(up, down)):
            weight.assign(weight - 0.5 * gradient)
        return output.reshape(*x.shape[:2], -1)

    for shape in SHAPES:
        x, compiled = normal(*shape, 4), td.counters.compiled
        output = step(Tensor(x))
        assert shape == SHAPES[0] or td.counters.compiled == compiled
        wanted, *expected = _numpy_step(x.astype(float), *expected)
        assert_close(output, wanted, atol=1e-5)
        if style == "data":
            assert output.placement == (0, tuple(map(len, np.array_split(x, len(devices)))))
    assert len(traces) == 1
    for weight, wanted in zip((up, down), expected):
        assert_close(weight, wanted, atol=1e-5)
