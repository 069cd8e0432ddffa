"""The rows whose sizes vary from call to call."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

from benchmarks.gpt import LENGTH, StepsOfNewLengths
from benchmarks.lengths import Lengths
from benchmarks.minilm import Requests
from benchmarks.onnx_models import SERIAL_ONNXRUNTIME
from benchmarks.run_time_sizes import TIMED_ROWS, AtSize, Family
from benchmarks.speech import Kokoro, Piper
from benchmarks.whisper import FirstClip
from benchmarks.work import FIXED, Row, Section, flops, traffic

ONNXRUNTIME = ("onnxruntime",)
SERVERS = ("onnxruntime", SERIAL_ONNXRUNTIME)
TEXTS = Lengths(5, 256, warm_count=8, turns=10, per_turn=24)
CONCURRENT_TEXTS = Lengths(5, 256, warm_count=8, turns=4, per_turn=60)
"""Longer turns, since threads run out of requests at the end of each."""


def new_lengths_row(
    name: str,
    work: str,
    case: Requests | Piper | Kokoro | StepsOfNewLengths,
    target: float,
    peers: tuple[str, ...] = ONNXRUNTIME,
    tolerance: float = Row.tolerance,
) -> Row:
    return Row(name, work, [case], target, peers, tolerance=tolerance, quick_peer=peers[0], turns=case.lengths.turns)


def run_time_sizes_row(name: str, work: str, family: Family) -> Row:
    cases = [AtSize(family, rows) for rows in TIMED_ROWS]
    work += ", n from 1 to 4,096 at run time"
    return Row(name, work, cases, 0.9, (FIXED,), effort=0.5, quick_peer=FIXED, section=Section.OURSELVES)


VARYING_ROWS = [
    new_lengths_row(
        "minilm-lengths", "MiniLM from ONNX, each request of a new length, 5 to 256", Requests(TEXTS), 1.15
    ),
    new_lengths_row(
        "minilm-threads",
        "The same from 4 threads: elapsed time for each request",
        Requests(CONCURRENT_TEXTS, threads=4),
        1.0,
        SERVERS,
    ),
    new_lengths_row(
        "minilm-threads-p99",
        "The same: 99th percentile of the latencies",
        Requests(CONCURRENT_TEXTS, threads=4, is_p99=True),
        1.0,
        SERVERS,
    ),
    new_lengths_row(
        "piper",
        "A piper voice from ONNX, new sentences of 10 to 120 phonemes",
        Piper(Lengths(10, 120, warm_count=6, turns=10, per_turn=4)),
        1.0,
        tolerance=5e-3,  # Rounding grows through the flows and the vocoder.
    ),
    new_lengths_row(
        "kokoro",
        "Kokoro from ONNX, new sentences of 10 to 80 phonemes",
        Kokoro(Lengths(10, 80, warm_count=5, turns=4, per_turn=3, compared_count=2)),
        1.0,
        tolerance=0.1,  # It takes the sine of a running sum of the pitch, which grows to thousands of radians.
    ),
    Row(
        "whisper-first-clip",
        "Whisper-tiny from ONNX, from process start to the 100th token",
        [FirstClip()],
        1.0,
        ONNXRUNTIME,
        section=Section.WAITING,
        quick_peer="onnxruntime",
    ),
    new_lengths_row(
        "gpt-step-lengths",
        "The GPT's step, each batch of a new length, 16 to 128",
        StepsOfNewLengths(Lengths(16, LENGTH, warm_count=6, turns=10, per_turn=10)),
        1.3,
        ("torch", "torch-compiled"),
    ),
    run_time_sizes_row(
        "dynamic-matmul",
        "n×768 @ 768×768",
        Family(
            lambda ops, x, weight: x @ weight,
            shapes=lambda n: [(n, 768)],
            amount=lambda n: flops(2 * n * 768 * 768),
            weights=((768, 768),),
        ),
    ),
    run_time_sizes_row(
        "dynamic-softmax",
        "n×1024",
        Family(lambda ops, x: ops.softmax(x), shapes=lambda n: [(n, 1024)], amount=lambda n: traffic(2 * n * 1024)),
    ),
    run_time_sizes_row(
        "dynamic-attention",
        "Causal, 8×n×64",
        Family(
            lambda ops, q, k, v: ops.attention(q, k, v),
            shapes=lambda n: [(1, 8, n, 64)] * 3,
            amount=lambda n: flops(2 * 8 * n * (n + 1) * 64),
        ),
    ),
    run_time_sizes_row(
        "dynamic-convolution",
        "3×3 on 64×n×32",
        Family(
            lambda ops, x, weight: ops.conv(x, weight, None, padding=1),
            shapes=lambda n: [(1, 64, n, 32)],
            amount=lambda n: flops(2 * 64 * n * 32 * 64 * 9),
            weights=((64, 64, 3, 3),),
        ),
    ),
]
