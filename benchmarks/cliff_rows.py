"""The rows that leave the usual path: sorting, scans, routing, and other spellings of products and attention."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import math
from typing import Any

from benchmarks import layers
from benchmarks.depth import DeepFirstStep
from benchmarks.experts import experts
from benchmarks.kernels import Function, Kernel
from benchmarks.ops import Ops
from benchmarks.respelled import Respelled
from benchmarks.work import SHALLOW, Amount, Row, Section, flops, traffic

PYTORCH = ("torch", "torch-compiled")
CONVOLVERS = (*PYTORCH, "torch-nhwc", "torch-compiled-nhwc")
HEADS, LENGTH, HEAD_SIZE = 8, 2048, 64


def along_last_axis(function: Function, *shapes: tuple[int, ...]) -> list[Kernel]:
    return [Kernel("x".join(map(str, shape)), [shape], function) for shape in shapes]


def instructions(count: int) -> Amount:
    """For each lane. The peak is that of multiply-adds, which count as two operations."""
    return Amount(count / 1e9, "Gop", operations=2 * count)


def _causal_scores(ops: Ops, q: Any, k: Any) -> Any:
    places = ops.arange(LENGTH)
    return ops.where(places[:, None] >= places, q @ ops.swap(k, -2, -1), -math.inf)


def _attention_by_exp2(ops: Ops, q: Any, k: Any, v: Any) -> Any:
    scores = _causal_scores(ops, q, k) * (math.log2(math.e) / math.sqrt(HEAD_SIZE))
    powers = (scores - scores.max(-1, keepdim=True)).exp2()
    return powers / powers.sum(-1, keepdim=True) @ v


def _attention_scaled_late(ops: Ops, q: Any, k: Any, v: Any) -> Any:
    scores = _causal_scores(ops, q, k)
    powers = ((scores - scores.max(-1, keepdim=True)) / math.sqrt(HEAD_SIZE)).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def attention(label: str, function: Function) -> Respelled:
    shapes, amount = [(1, HEADS, LENGTH, HEAD_SIZE)] * 3, flops(2 * HEADS * LENGTH * LENGTH * HEAD_SIZE)
    return Respelled(label, Kernel("fused", shapes, lambda ops, q, k, v: ops.attention(q, k, v), amount), function)


def transposed_convolution(shape: tuple[int, ...], outputs: int, size: int, padding: int) -> Kernel:
    """Of stride 2."""
    return Kernel(
        f"{size}x{size}, {'x'.join(map(str, shape))} to {outputs}",
        [shape, (shape[1], outputs, size, size)],
        lambda ops, x, weight: ops.conv_transpose(x, weight, stride=2, padding=padding),
        flops(2 * math.prod(shape) * outputs * size * size),
    )


DEEP_COMPILE = Row(
    "deep-compile",
    "The first step of a GPT of 120 equal layers, beside 12",
    [DeepFirstStep()],
    0.33,
    (SHALLOW,),
    quick_peer=SHALLOW,
    section=Section.OURSELVES,
    turns=1,  # A call takes many seconds, which evens out the machine's swings.
)

CLIFF_ROWS = [
    Row(
        "top-k",
        "The top 50 of 50,000, for 1 and 16 rows",
        along_last_axis(lambda ops, x: x.topk(50), (1, 50_000), (16, 50_000)),
        2.0,
        PYTORCH,
        tolerance=0,
    ),
    Row(
        "sort",
        "Values and positions, of 1024 rows of 1024 and of one vector of a million",
        along_last_axis(lambda ops, x: ops.sort(x), (1024, 1024), (1_000_000,)),
        2.0,
        PYTORCH,
        tolerance=0,
    ),
    Row(
        "cumulative-sum",
        "4096 rows of 1024, and one vector of 4 million",
        along_last_axis(lambda ops, x: x.cumsum(-1), (4096, 1024), (4_000_000,)),
        1.3,
        PYTORCH,
    ),
    Row(
        "scatter-add",
        "100,000 rows of 64 summed into 1,000 segments; the gradient of a 32,000×256 embedding for 8,192 tokens",
        [
            Kernel(
                "segment sum, 100000x64 into 1000",
                [(100_000, 64), (100_000,)],
                lambda ops, rows, segments: ops.segment_sum(rows, segments, 1000),
                traffic(101_000 * 64),
                bounds={1: 1000},
            ),
            Kernel(
                "embedding gradient, 8192 tokens of 32000x256",
                [(32_000, 256), (8192,), (8192, 256)],
                lambda ops, table, tokens, cotangent: ops.embed_gradient(table, tokens, cotangent),
                traffic((32_000 + 8192) * 256),
                bounds={1: 32_000},
            ),
        ],
        1.2,
        PYTORCH,
    ),
    Row(
        "scaled-product",
        "`(a[:, :, None] * b * 0.5).sum(1)` at 512³ and 1024³, beside the peers' matmul",
        [
            Kernel(
                f"{size}x{size}x{size}",
                [(size, size)] * 2,
                lambda ops, a, b: ops.scaled_product(a, b, 0.5),
                flops(2 * size**3),
            )
            for size in (512, 1024)
        ],
        0.95,
        PYTORCH,
    ),
    Row(
        "squared-distances",
        "Between 1024 and 1024 points of 256 coordinates",
        [
            Kernel(
                "1024x256x1024",
                [(1024, 256)] * 2,
                lambda ops, a, b: ops.squared_distances(a, b),
                instructions(2 * 1024 * 256 * 1024),  # A subtraction and a multiply-add.
            )
        ],
        0.75,
        PYTORCH,
        targets_floor=True,
    ),
    Row(
        "min-plus",
        "`(a[:, :, None] + b).min(1)` at 384³",
        [
            Kernel(
                "384x384x384",
                [(384, 384)] * 2,
                lambda ops, a, b: ops.least(a[:, :, None] + b, 1),
                instructions(2 * 384**3),  # An addition and a minimum.
            )
        ],
        0.75,
        PYTORCH,
        targets_floor=True,
    ),
    Row(
        "attention-spellings",
        "Causal, 8×2048×64, with `exp2` and with the scale after the maximum, beside fused attention",
        [attention("exp2", _attention_by_exp2), attention("scale after the maximum", _attention_scaled_late)],
        1.2,
        ("torch",),
    ),
    Row(
        "experts",
        "2,048 tokens of width 256 to 2 of 8 experts and to 4 of 64, none dropped, with gradients",
        [experts(2048, 256, 512, count=8, chosen=2), experts(2048, 256, 128, count=64, chosen=4)],
        1.2,
        ("torch",),
    ),
    Row(
        "depthwise-7x7",
        "8×96×56×56 and 8×384×14×14",
        [
            layers.convolution(shape, outputs=shape[1], size=7, groups=shape[1])[0]
            for shape in [(8, 96, 56, 56), (8, 384, 14, 14)]
        ],
        1.1,
        CONVOLVERS,
    ),
    Row(
        "transposed-convolution",
        "Stride 2, 4×4 and 2×2, on 8×128×28×28",
        [transposed_convolution((8, 128, 28, 28), 64, size, padding) for size, padding in [(4, 1), (2, 0)]],
        1.1,
        CONVOLVERS,
        quick_peer="torch-nhwc",
    ),
    DEEP_COMPILE,
]
