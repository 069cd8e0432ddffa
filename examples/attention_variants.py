"""Variants of attention, and a feed-forward layer, as plain expressions. None stores its large intermediate."""

import math

import treadle as td
from treadle import Tensor

HEADS, LENGTH, WIDTH, WINDOW, HIDDEN = 4, 2048, 64, 256, 2048


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


def distances(q):
    """How far each key lies behind each query. A mask made from it becomes a loop bound."""
    places = Tensor.arange(q.shape[-2])
    return places[:, None] - places


def alibi(q, k, v):
    slopes = Tensor([2 ** (-8 * (head + 1) / len(q)) for head in range(len(q))]).reshape(-1, 1, 1)
    return (scores(q, k) - slopes * distances(q)).masked_fill(distances(q) < 0, -math.inf).softmax() @ v


def soft_capping(q, k, v, cap=2):
    return ((scores(q, k) / cap).tanh() * cap).softmax() @ v


def sliding_window(q, k, v):
    is_near = (distances(q) >= 0) & (distances(q) < WINDOW)
    return is_near.where(scores(q, k), -math.inf).softmax() @ v


def sigmoid_attention(q, k, v):
    return (scores(q, k) - math.log(k.shape[-2])).sigmoid() @ v


def feed_forward(x, up, down):
    return (x.layernorm() @ up).gelu() @ down


def report(function, *inputs):
    with td.Context(PCONTIG=0):
        unfused, expected = td.plan(function(*inputs)), function(*inputs).numpy()
    result = function(*inputs)
    fused = td.plan(result)
    print(
        f"{function.__name__:18} kernels {len(fused.calls)}, scratch {fused.scratch_bytes / 1e6:.1f} MB;"
        f" unfused: kernels {len(unfused.calls)}, scratch {unfused.scratch_bytes / 1e6:.1f} MB;"
        f" difference {abs(result.numpy() - expected).max():.1e}"
    )


if __name__ == "__main__":
    q, k, v = (Tensor.randn(HEADS, LENGTH, WIDTH).realize() for _ in range(3))
    for variant in (alibi, soft_capping, sliding_window, sigmoid_attention):
        report(variant, q, k, v)
    up, down = (Tensor.randn(size, other) / math.sqrt(size) for size, other in ((WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    report(feed_forward, q, up.realize(), down.realize())
