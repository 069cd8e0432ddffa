"""Text-to-speech models from ONNX, on sentences of random phonemes. They compute each waveform's length themselves."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.lengths import Lengths, Service
from benchmarks.onnx_models import Feed, download, load_model
from benchmarks.work import Amount, Runner

PIPER_START, PIPER_END, PIPER_LETTERS = 1, 2, (14, 39)
KOKORO_EDGE, KOKORO_LETTERS = 0, (50, 69)
"""Ids in each model's vocabulary. The ranges hold the phonemes that are written as Latin letters."""
KOKORO_PHASE, KOKORO_MAGNITUDE = (f"/decoder/decoder/generator/{node}_output_0" for node in ("Where_1", "Sqrt"))


@dataclass(frozen=True)
class Sentences:
    lengths: Lengths
    amount = Amount(1, "sentences")

    @property
    def label(self) -> str:
        return f"{self.lengths.label} phonemes"


class Piper(Sentences):
    def prepare(self, engine: str) -> Runner:
        def request_of(length: int) -> Feed:
            ids = np.zeros((1, 2 * length + 3), np.int64)  # Piper puts a blank between any two ids.
            ids[0, ::2] = [PIPER_START, *np.random.default_rng(length).integers(*PIPER_LETTERS, length), PIPER_END]
            scales = np.array([0, 1, 0], np.float32)  # Of the sound's noise, the durations, and their noise.
            return {"input": ids, "input_lengths": np.array([ids.shape[1]]), "scales": scales}

        path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
        model = load_model(engine, path)
        return Service(lambda feed: np.asarray(model(feed)["output"]), request_of, self.lengths).runner()


class Kokoro(Sentences):
    def prepare(self, engine: str) -> Runner:
        style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)

        def request_of(length: int) -> Feed:
            ids = [KOKORO_EDGE, *np.random.default_rng(length).integers(*KOKORO_LETTERS, length), KOKORO_EDGE]
            return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kokoro.onnx")
            path.write_bytes(_comparable_kokoro())
            model = load_model(engine, str(path))
        return Service(lambda feed: np.asarray(model(feed)["waveform"]), request_of, self.lengths).runner()


def _comparable_kokoro() -> bytes:
    """The published model, but its vocoder reads `magnitude * sin(phase)` in place of a spectrum's phase.

    A phase jumps by 2π when rounding changes a sign, and is arbitrary where the magnitude is near 0. So the published
    model's waveform depends visibly on the order of a sum. The product has neither fault, and removes no work.
    """
    import onnx

    model = onnx.load(download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    nodes = model.graph.node
    (place,) = (place for place, node in enumerate(nodes) if KOKORO_PHASE in node.output)
    nodes[place].output[0] = "phase"
    nodes.insert(place + 1, onnx.helper.make_node("Sin", ["phase"], ["sine"]))
    nodes.insert(place + 2, onnx.helper.make_node("Mul", [KOKORO_MAGNITUDE, "sine"], [KOKORO_PHASE]))
    return model.SerializeToString()
