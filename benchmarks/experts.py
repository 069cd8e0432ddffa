"""A layer of experts that drops no token, with the gradients of its input, its routing and its weights."""

from typing import Any

from benchmarks.kernels import Kernel
from benchmarks.ops import Ops
from benchmarks.work import flops


def experts(tokens: int, width: int, hidden: int, count: int, chosen: int) -> Kernel:
    """Each token goes to its `chosen` best of `count` experts. The scores are given, so all engines route alike."""

    def layer(ops: Ops, x: Any, scores: Any, up: Any, down: Any) -> Any:
        best, choices = scores.topk(chosen)
        owners, order = ops.sort(choices.flatten())
        sizes = (owners[:, None] == ops.arange(count)).sum(0)
        sources, gates = order // chosen, ops.softmax(best).flatten()[order]
        y = ops.ragged_dot(ops.gelu(ops.ragged_dot(ops.embed(x, sources), up, sizes)), down, sizes)
        return ops.segment_sum(y * gates[:, None], sources, tokens)

    def gradients(ops: Ops, cotangent: Any, *operands: Any) -> Any:
        return ops.gradients(lambda *operands: layer(ops, *operands), operands, cotangent)

    return Kernel(
        f"{tokens} tokens, widths {width} and {hidden}, {chosen} of {count} experts",
        [(tokens, width), (tokens, width), (tokens, count), (count, width, hidden), (count, hidden, width)],
        gradients,
        flops(12 * tokens * chosen * width * hidden),
        scales={3: width**-0.5, 4: hidden**-0.5},
        takes_gradients=True,
    )
