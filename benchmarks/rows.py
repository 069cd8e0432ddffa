"""The rows of the table."""

from benchmarks import layers, loops
from benchmarks.gpt import FirstStep, Step
from benchmarks.kernels import Kernel
from benchmarks.language import Decode, FirstToken, Prefill
from benchmarks.minilm import MiniLM
from benchmarks.ranks import StepOnRanks
from benchmarks.resnet import ResNet
from benchmarks.work import Amount, Row, flops

TRAINERS = ("torch", "torch-compiled", "jax")
CONVOLVERS = ("torch", "torch-nhwc", "torch-compiled", "torch-compiled-nhwc", "jax-nhwc", "onnxruntime")


def traffic(floats: int) -> Amount:
    """For work that is bound by memory: the floats that it must read and write."""
    return Amount(4 * floats / 1e9, "GB", nbytes=4 * floats)


def matmul(m: int, k: int, n: int, layout: str = "NN") -> Kernel:
    """Each letter of `layout` says whether that operand is stored transposed (T) or not (N)."""
    left, right = (letter == "T" for letter in layout)
    return Kernel(
        f"{m}x{k}x{n} {layout}",
        [(k, m) if left else (m, k), (n, k) if right else (k, n)],
        lambda ops, a, b: (a.T if left else a) @ (b.T if right else b),
        traffic(k * n) if m == 1 else flops(2 * m * k * n),
    )


def language_row(name: str, case: Decode | Prefill, targets: tuple[float, float]) -> Row:
    # The tolerance is for the peers that round activations to bfloat16. The tests hold Treadle to 1e-3.
    rivals = ("transformers-f32", "transformers", "llama.cpp", "llama.cpp-bf16")
    return Row(name, [case], targets, rivals, tolerance=0.05, effort=4, quick_rival="llama.cpp")


def start_row(name: str, case: FirstToken, targets: tuple[float, float]) -> Row:
    return Row(
        name, [case], targets, ("transformers",), ("llama.cpp", "tinygrad"), tolerance=0, quick_rival="transformers"
    )


ROWS = [
    Row("matmul", [matmul(size, size, size) for size in (512, 1024, 2048)], (0.85, 0.97)),
    Row(
        "awkward-matmul",
        [
            *(matmul(1000, 777, 515, layout) for layout in ("NN", "NT", "TN", "TT")),
            matmul(64, 4096, 1024),
            Kernel(
                "32 of 128x64x128",
                [(32, 128, 64), (32, 64, 128)],
                lambda ops, a, b: a @ b,
                flops(2 * 32 * 128 * 64 * 128),
            ),
        ],
        (0.75, 0.95),
    ),
    Row("matrix-vector", [matmul(1, 4096, 8192, layout) for layout in ("NN", "NT")], (0.85, 1.0)),
    Row(
        "elementwise",
        [
            Kernel(
                "gelu(x * a + b) + x, 2048x2048",
                [(2048, 2048)] * 3,
                lambda ops, x, a, b: ops.gelu(x * a + b) + x,
                traffic(4 * 2048 * 2048),
            )
        ],
        (0.9, 1.1),
    ),
    Row(
        "softmax",
        [Kernel("4096x1024", [(4096, 1024)], lambda ops, x: ops.softmax(x), traffic(2 * 4096 * 1024))],
        (0.85, 1.0),
    ),
    Row(
        "layer-norm",
        [
            Kernel(
                "4096x1024",
                [(4096, 1024), (1024,), (1024,)],
                lambda ops, x, w, b: ops.layer_norm(x, w, b),
                traffic(2 * 4096 * 1024),
            )
        ],
        (0.85, 1.0),
    ),
    Row(
        "call-overhead",
        [Kernel("x + y, 16 elements", [(16,), (16,)], lambda ops, x, y: x + y)],
        (0.5, 1.0),
        rivals=("jax",),
        onlookers=("torch-compiled", "onnxruntime", "tinygrad"),
        quick_rival="jax",
    ),
    Row(
        "chain",
        [
            Kernel(
                "4096x64 @ 64x4096 @ 4096x64",
                [(4096, 64), (64, 4096), (4096, 64)],
                lambda ops, a, b, c: a @ b @ c,
                flops(4 * 4096 * 64 * 4096),
            )
        ],
        (0.9, 1.05),
        quick_rival="onnxruntime",
    ),
    Row("attention", [layers.attention(8, 2048, 64)], (1.1, 1.35), (*TRAINERS, "onnxruntime")),
    Row("attention-gradient", [layers.attention_gradient(8, 1024, 64)], (0.9, 1.2), TRAINERS),
    Row(
        "attention-variants",
        layers.attention_variants(8, 2048, 64),
        (2.0, 3.0),
        (*TRAINERS, "onnxruntime"),
        quick_rival="torch-compiled",
    ),
    Row("mlp-gradient", [layers.mlp_gradient(128, (784, 512, 256, 10))], (0.9, 1.2), TRAINERS),
    Row("gpt-step", [Step()], (0.85, 1.3), TRAINERS, effort=3),
    Row("gpt-step-on-ranks", [StepOnRanks()], (0.9, 1.3), ("torch",), (), effort=3),
    Row("gpt-first-step", [FirstStep()], (0.6, 1.2), ("jax",), ("torch-compiled", "tinygrad"), quick_rival="jax"),
    Row(
        "convolution",
        [
            *layers.convolution((8, 64, 56, 56), outputs=64, size=3),
            *layers.convolution((8, 512, 28, 28), outputs=128, size=1),
            *layers.convolution((8, 64, 56, 56), outputs=128, size=3, stride=2),
            *layers.convolution((8, 128, 56, 56), outputs=128, size=3, groups=128),
        ],
        (0.7, 1.0),
        CONVOLVERS,
        quick_rival="torch-nhwc",
    ),
    *loops.ROWS,
    Row("resnet", [ResNet(1), ResNet(8)], (0.6, 0.95), CONVOLVERS, effort=2, quick_rival="onnxruntime"),
    Row(
        "minilm",
        [MiniLM(1, 128), MiniLM(8, 128)],
        (0.85, 1.05),
        ("onnxruntime",),
        (),
        effort=2,
        quick_rival="onnxruntime",
    ),
    language_row("decode", Decode("SmolLM2-135M, 16 tokens after 32", prompt=32, tokens=16), (0.8, 1.1)),
    language_row("prefill", Prefill("SmolLM2-135M, 256 tokens", tokens=256), (0.8, 1.25)),
    start_row("warm-start", FirstToken("first token, warm compile cache", is_warm=True), (1.5, 4.0)),
    start_row("cold-start", FirstToken("first token, empty compile cache", is_warm=False), (0.6, 1.2)),
]
