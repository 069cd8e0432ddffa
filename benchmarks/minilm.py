"""A sentence encoder that each engine loads from the same ONNX file."""

from dataclasses import dataclass

import numpy as np

from benchmarks.kernels import onnxruntime_runner
from benchmarks.work import OURS, Amount, Runner

VOCABULARY, LAYERS, WIDTH = 30522, 6, 384


@dataclass(frozen=True)
class MiniLM:
    batch: int
    length: int

    @property
    def label(self) -> str:
        return f"MiniLM from ONNX, {self.batch}x{self.length}"

    @property
    def amount(self) -> Amount:
        tokens = self.batch * self.length
        return Amount(tokens, "tokens", tokens * LAYERS * WIDTH * (24 * WIDTH + 4 * self.length))

    def prepare(self, engine: str) -> Runner:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        ids = np.random.default_rng(0).integers(0, VOCABULARY, (self.batch, self.length))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        if engine == OURS:
            import treadle as td

            model = td.onnx.load(path)
            return Runner(lambda: list(model(feed).values()))
        return onnxruntime_runner(path, feed)
