"""The rows of the table."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

from dataclasses import replace

from benchmarks import layers
from benchmarks.attention import Attention, attention_gradient
from benchmarks.cliff_rows import CLIFF_ROWS
from benchmarks.gguf_rows import GGUF_ROWS
from benchmarks.gpt import FirstStep, Step
from benchmarks.kernels import Kernel
from benchmarks.language import Decode, FirstToken, Prefill
from benchmarks.linear_algebra import LINEAR_ALGEBRA_ROWS
from benchmarks.loops import Scan, TrainingLoop
from benchmarks.low_precision import LOW_PRECISION_ROWS
from benchmarks.minilm import MiniLM
from benchmarks.quantised import QUANTISED_ROWS
from benchmarks.quantised_onnx import QUANTISED_ONNX_ROWS
from benchmarks.ranks import StepOnRanks
from benchmarks.resnet import ResNet
from benchmarks.spectra import SPECTRA_ROWS
from benchmarks.torch_models import TORCH_ROWS
from benchmarks.varying_rows import VARYING_ROWS
from benchmarks.work import Row, Section, flops, traffic

TRAINERS = ("torch", "torch-compiled", "jax", "tinygrad")
ATTENDERS = (*TRAINERS, "torch-flex", "onnxruntime", "onnxruntime-fused")
CONVOLVERS = ("torch", "torch-nhwc", "torch-compiled", "torch-compiled-nhwc", "jax-nhwc", "onnxruntime", "tinygrad")
TRANSFORMERS = ("transformers-f32", "transformers")
DECODERS = (*TRANSFORMERS, "llama.cpp", "llama.cpp-no-flash", "llama.cpp-bf16", "tinygrad")


def matmul(m: int, k: int, n: int, layout: str = "NN") -> Kernel:
    """Each letter of `layout` says whether that operand is stored transposed (T) or not (N)."""
    left, right = (letter == "T" for letter in layout)
    return Kernel(
        f"{m}x{k}x{n} {layout}",
        [(k, m) if left else (m, k), (n, k) if right else (k, n)],
        lambda ops, a, b: (a.T if left else a) @ (b.T if right else b),
        traffic(k * n) if m == 1 else flops(2 * m * k * n),
    )


def language_row(name: str, case: Decode | Prefill, target: float) -> Row:
    # The tolerance is for the peers that round activations to bfloat16. The tests hold Treadle to 1e-3.
    return Row(name, case.label, [case], target, DECODERS, tolerance=0.05, effort=4, quick_peer="llama.cpp")


def start_row(name: str, case: FirstToken, target: float) -> Row:
    peers = (*TRANSFORMERS, "llama.cpp", "tinygrad")
    return Row(name, case.label, [case], target, peers, target_peers=TRANSFORMERS, tolerance=0, quick_peer="llama.cpp")


KERNEL_ROWS = [
    Row("matmul", "512³, 1024³ and 2048³", [matmul(size, size, size) for size in (512, 1024, 2048)], 1.0),
    Row(
        "awkward-matmul",
        "1000×777×515 in four transposes; 64×4096×1024; 32 of 128×64×128",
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
        1.05,
    ),
    Row("matrix-vector", "1×4096×8192, both layouts", [matmul(1, 4096, 8192, layout) for layout in ("NN", "NT")], 1.0),
    Row(
        "elementwise",
        "`gelu(x * a + b) + x` on 2048×2048",
        [
            Kernel(
                "gelu(x * a + b) + x, 2048x2048",
                [(2048, 2048)] * 3,
                lambda ops, x, a, b: ops.gelu(x * a + b) + x,
                traffic(4 * 2048 * 2048),
            )
        ],
        1.2,
    ),
    Row(
        "softmax",
        "4096×1024",
        [Kernel("4096x1024", [(4096, 1024)], lambda ops, x: ops.softmax(x), traffic(2 * 4096 * 1024))],
        1.1,
    ),
    Row(
        "layer-norm",
        "4096×1024",
        [
            Kernel(
                "4096x1024",
                [(4096, 1024), (1024,), (1024,)],
                lambda ops, x, w, b: ops.layer_norm(x, w, b),
                traffic(2 * 4096 * 1024),
            )
        ],
        1.3,
    ),
    Row(
        "call-overhead",
        "A jitted `x + y` on 16 elements",
        [Kernel("x + y, 16 elements", [(16,), (16,)], lambda ops, x, y: x + y)],
        0.5,
        target_peers=("torch",),
        section=Section.WAITING,
    ),
    Row(
        "chain",
        "4096×64 @ 64×4096 @ 4096×64",
        [
            Kernel(
                "4096x64 @ 64x4096 @ 4096x64",
                [(4096, 64), (64, 4096), (4096, 64)],
                lambda ops, a, b, c: a @ b @ c,
                flops(4 * 4096 * 64 * 4096),
            )
        ],
        1.05,
        quick_peer="onnxruntime",
    ),
    Row("attention", "Causal, 8×2048×64", [Attention("causal", 8, 2048, 64)], 1.5, ATTENDERS),
    Row("attention-gradient", "Causal, 8×1024×64", [attention_gradient(8, 1024, 64)], 1.5, TRAINERS),
    Row(
        "attention-variants",
        "ALiBi, soft-capping and a window: our plain expressions, and the peers' fused attention",
        [
            Attention("ALiBi", 8, 2048, 64, has_alibi=True),
            Attention("soft-capping", 8, 2048, 64, soft_cap=30),
            Attention("window of 256", 8, 2048, 64, window=256),
        ],
        4.0,
        ATTENDERS,
        quick_peer="torch-flex",
    ),
    Row(
        "mlp-gradient",
        "Batch 128, widths 784, 512, 256, 10",
        [layers.mlp_gradient(128, (784, 512, 256, 10))],
        1.3,
        TRAINERS,
    ),
    Row(
        "convolution",
        "3×3, 1×1, stride 2 and depthwise, each also with gradients",
        [
            *layers.convolution((8, 64, 56, 56), outputs=64, size=3),
            *layers.convolution((8, 512, 28, 28), outputs=128, size=1),
            *layers.convolution((8, 64, 56, 56), outputs=128, size=3, stride=2),
            *layers.convolution((8, 128, 56, 56), outputs=128, size=3, groups=128),
        ],
        1.05,
        CONVOLVERS,
        quick_peer="torch-nhwc",
    ),
    Row(
        "scan", "A tanh RNN of width 32, 2,000 steps", [Scan()], 3.0, ("torch", "jax", "onnxruntime"), quick_peer="jax"
    ),
    Row(
        "training-loop",
        "1,000 SGD steps of a 32-wide MLP",
        [TrainingLoop()],
        5.0,
        ("torch", "torch-compiled", "jax"),
        quick_peer="jax",
    ),
]
MODEL_ROWS = [
    Row("gpt-step", "AdamW on a GPT of 4 layers and width 128, 16×128 tokens", [Step()], 1.5, TRAINERS, effort=3),
    Row(
        "gpt-step-on-ranks",
        "The same on two one-thread ranks, beside DDP",
        [StepOnRanks()],
        1.8,
        ("torch", "torch-compiled"),
        effort=3,
    ),
    Row(
        "resnet",
        "ResNet-18, batches of 1 and 8",
        [ResNet(1), ResNet(8)],
        1.05,
        CONVOLVERS,
        effort=2,
        quick_peer="onnxruntime",
    ),
    Row(
        "minilm",
        "MiniLM from ONNX, 1×128 and 8×128",
        [MiniLM(1, 128), MiniLM(8, 128)],
        1.25,
        ("onnxruntime",),
        effort=2,
        quick_peer="onnxruntime",
    ),
    language_row("decode", Decode("SmolLM2-135M, 16-bit weights, 16 tokens after 32", prompt=32, tokens=16), 1.3),
    language_row("prefill", Prefill("SmolLM2-135M, 16-bit weights, 256 tokens", tokens=256), 1.4),
]
START_ROWS = [
    Row(
        "gpt-first-step",
        "The first step of `gpt-step`, with an empty compile cache",
        [FirstStep()],
        1.5,
        TRAINERS,
        target_peers=("torch-compiled", "jax", "tinygrad"),  # Those that compile.
        slow_peers=("torch-compiled", "tinygrad"),
        quick_peer="jax",
    ),
    start_row("warm-start", FirstToken("From process start to the first token", is_warm=True), 8.0),
    start_row("cold-start", FirstToken("The same with an empty compile cache", is_warm=False), 1.2),
]


def _in(section: Section, rows: list[Row]) -> list[Row]:
    """`rows` in `section`, but for those that name another."""
    return [replace(row, section=section) if row.section is Section.KERNELS else row for row in rows]


ROWS = [
    *KERNEL_ROWS,
    *_in(Section.MODELS, MODEL_ROWS),
    *_in(Section.WAITING, START_ROWS),
    *_in(Section.MODELS, GGUF_ROWS + VARYING_ROWS),
    *CLIFF_ROWS,
    *LOW_PRECISION_ROWS,
    *QUANTISED_ROWS,
    *_in(Section.MODELS, QUANTISED_ONNX_ROWS + TORCH_ROWS),
    *SPECTRA_ROWS,
    *LINEAR_ALGEBRA_ROWS,
]
