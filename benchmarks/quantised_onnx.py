"""MiniLM as people ship it: quantised, or after ONNX Runtime's optimiser. Both engines load the same file."""

# ruff: noqa: RUF001 (the table writes sizes with the multiplication sign)

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks import minilm
from benchmarks.onnx_models import Feed, download, load_model
from benchmarks.work import Row, Runner

HEADS = 12
INT8_TOLERANCE = 0.1
"""A difference in the last bit can pick another code, and that changes more codes in each later layer. So ONNX Runtime
differs by up to 0.06 from itself without its graph optimisations. `make onnx-models` holds each layer to 1e-3."""


def _feed(batch: int, length: int, seed: int = 0) -> Feed:
    return minilm.feed_of(np.random.default_rng(seed).integers(0, minilm.VOCABULARY, (batch, length)))


def _qdq_int8(path: Path) -> None:
    """The products with a weight take 8-bit inputs and give floats, as in the dynamic file.

    The weights keep to 7 bits, or ONNX Runtime's sums would saturate on AVX2.
    """
    import onnx
    from onnxruntime import quantization

    class Texts(quantization.CalibrationDataReader):
        feeds = (_feed(4, 128, seed) for seed in range(1, 5))

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    model = onnx.version_converter.convert_version(onnx.load(minilm.path()), 13)  # For a scale in each channel.
    weights = {each.name for each in model.graph.initializer}
    products = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    quantization.quantize_static(
        model, path, Texts(), nodes_to_quantize=products, per_channel=True, reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )  # fmt: skip


def _four_bits(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(minilm.path(), block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _optimised(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(minilm.path(), "bert", HEADS, minilm.WIDTH).save_model_to_file(str(path))


MAKERS: dict[str, Callable[[Path], None]] = {"qdq-int8": _qdq_int8, "4-bit": _four_bits, "optimised": _optimised}


def file_of(form: str) -> str:
    """The file in dynamic int8 is published. The others are made once, by ONNX Runtime's own tools."""
    if form == "dynamic-int8":
        return download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    path = platformdirs.user_cache_path("treadle-benchmarks", ensure_exists=True) / f"minilm-{form}.onnx"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.onnx")  # The engines' processes may both get here.
        MAKERS[form](partial)
        partial.replace(path)
    return str(path)


@dataclass(frozen=True)
class ShippedMiniLM(minilm.MiniLM):
    form: str

    @property
    def label(self) -> str:
        return f"MiniLM from ONNX, {self.form}, {self.batch}x{self.length}"

    def prepare(self, engine: str) -> Runner:
        model, feed = load_model(engine, file_of(self.form)), _feed(self.batch, self.length)
        return Runner(lambda: list(model(feed).values()))


def _row(form: str, work: str, tolerance: float = 1e-4) -> Row:
    cases = [ShippedMiniLM(1, 128, form), ShippedMiniLM(8, 128, form)]
    return Row(
        f"minilm-{form}", f"MiniLM {work}, 1×128 and 8×128", cases, 1.1, ("onnxruntime",), tolerance=tolerance,
        effort=2, quick_peer="onnxruntime",
    )  # fmt: skip


QUANTISED_ONNX_ROWS = [
    _row("dynamic-int8", "in dynamic int8", INT8_TOLERANCE),
    _row("qdq-int8", "in QDQ int8", INT8_TOLERANCE),
    _row("4-bit", "with 4-bit weights"),
    _row("optimised", "after ONNX Runtime's optimiser"),
]
