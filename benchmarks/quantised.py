"""Products of 8-bit integers, and one row times a matrix of GGUF blocks."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import functools
from dataclasses import dataclass

import numpy as np

from benchmarks.kernels import normal, onnxruntime_runner
from benchmarks.work import OURS, Amount, Row, Runner

ZERO = 128
DISTINCT_ROWS, COPIES, WIDTH = 4096, 16, 4096
"""Of the matrix of blocks. Quantising all its rows would take far longer than timing it."""
BITS = {"q8_0": 8.5, "q4_0": 4.5, "q4_k": 4.5}


def _matmul_integer(weight: np.ndarray) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    constants = [numpy_helper.from_array(weight, "b"), numpy_helper.from_array(np.array(ZERO, np.uint8), "zero")]
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b", "zero"], ["y"])],
        "product",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, None)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()


@dataclass(frozen=True)
class IntegerProduct:
    """Unsigned activations, less their zero point, times a constant signed weight."""

    rows: int
    terms: int
    columns: int

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.terms}x{self.columns}"

    @property
    def amount(self) -> Amount:
        return Amount(2 * self.rows * self.terms * self.columns / 1e9, "GOP")

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        a = generator.integers(0, 256, (self.rows, self.terms), np.uint8)
        # Without VNNI, ONNX Runtime's sums saturate unless the weights have 7 bits. Treadle is not told of that.
        b = generator.integers(-64, 64, (self.terms, self.columns), np.int8)
        if engine == "onnxruntime":
            return onnxruntime_runner(_matmul_integer(b), {"a": a})
        if engine == "torch":
            import torch

            signed = torch.tensor((a.astype(np.int16) - ZERO).astype(np.int8))
            return Runner(functools.partial(torch._int_mm, signed, torch.tensor(b)))
        import treadle as td

        weight = td.Tensor(b).realize()
        return Runner(functools.partial(td.jit(lambda x: (x.int() - ZERO) @ weight.int()), td.Tensor(a).realize()))


@dataclass(frozen=True)
class BlocksTimesRow:
    """The peer multiplies the same weights as floats. It is there to check the result."""

    format: str

    @property
    def label(self) -> str:
        return f"{self.format}, {COPIES * DISTINCT_ROWS}x{WIDTH}"

    @property
    def amount(self) -> Amount:
        nbytes = int(COPIES * DISTINCT_ROWS * WIDTH * BITS[self.format] / 8)
        return Amount(nbytes / 1e9, "GB", nbytes=nbytes)

    def prepare(self, engine: str) -> Runner:
        import treadle as td

        generator = np.random.default_rng(0)
        x, floats = normal(generator, (1, WIDTH)), normal(generator, (DISTINCT_ROWS, WIDTH))
        blocks = td.nn.Blocks.quantize(td.Tensor(floats), self.format)
        if engine != OURS:
            weight = np.tile(blocks.dequantize().numpy(), (COPIES, 1))
            return Runner(lambda: x @ weight.T)
        with td.nn.skip_init():
            layer = td.nn.Linear(WIDTH, COPIES * DISTINCT_ROWS, bias=False)
        layer.weight = td.nn.Blocks(self.format, np.tile(blocks.data(), (COPIES, 1)))
        return Runner(functools.partial(td.jit(layer.__call__), td.Tensor(x).realize()))


QUANTISED_ROWS = [
    Row(
        "int8-matmul",
        "`uint8` times `int8`, at 1024³ and 128×768×3072",
        [IntegerProduct(1024, 1024, 1024), IntegerProduct(128, 768, 3072)],
        1.0,
        ("onnxruntime", "torch"),
        slow_peers=("torch",),
        tolerance=0,
        quick_peer="onnxruntime",
    ),
    *(
        Row(
            f"matvec-{name}",
            f"One row times 65,536×4,096 weights in {name.upper()}",
            [BlocksTimesRow(name)],
            0.85,
            ("numpy",),
            targets_floor=True,
            quick_peer="numpy",
        )
        for name in BITS
    ),
]
