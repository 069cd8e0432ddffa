"""The first clip that a process transcribes with Whisper-tiny from ONNX. As a script, it is that process."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.onnx_models import Model, download, load_model
from benchmarks.processes import time_to_output
from benchmarks.work import Runner

REPOSITORY, FILES = "Xenova/whisper-tiny", ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
LAYERS, HEADS, HEAD_WIDTH, MEL_BINS, FRAMES = 4, 6, 64, 80, 3000
PROMPT = [50258, 50259, 50359, 50363]
"""Start of transcript, English, transcribe, no timestamps."""
TEXT_TOKENS = 50257
STEPS = 100
"""About the tokens in 30 seconds of speech."""


class FirstClip:
    """From process start to the last token's logits. The files are in the system's file cache."""

    label = f"Whisper-tiny from ONNX, {STEPS} tokens, warm compile cache"
    amount = None

    def prepare(self, engine: str) -> Runner:
        command = [sys.executable, "-m", __name__, engine, *(download(REPOSITORY, file) for file in FILES)]
        lasting = tempfile.TemporaryDirectory()

        def logits() -> np.ndarray:
            path = Path(lasting.name, "logits.npy")
            time_to_output([*command, str(path)], lasting.name)
            return np.load(path)

        return Runner(logits, stopwatch=lambda: time_to_output(command, lasting.name)[0])


def transcribe(encoder: Model, decoder: Model) -> list[np.ndarray]:
    """The logits of each step. The tokens are fixed, so all engines do the same work."""
    generator = np.random.default_rng(0)
    features = generator.uniform(-1, 1, (1, MEL_BINS, FRAMES)).astype(np.float32)
    own, cross = (
        [f"{layer}.{side}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
        for side in ("decoder", "encoder")
    )
    feed = {f"past_key_values.{name}": np.zeros((1, HEADS, 0, HEAD_WIDTH), np.float32) for name in own + cross}
    feed["encoder_hidden_states"] = encoder({"input_features": features})["last_hidden_state"]
    logits = []
    for step, tokens in enumerate([PROMPT, *generator.integers(TEXT_TOKENS, size=(STEPS - 1, 1))]):
        outputs = decoder(feed | {"input_ids": np.array([tokens]), "use_cache_branch": np.array([step > 0])})
        logits.append(np.asarray(outputs["logits"])[0, -1])
        # Only the first step computes the clip's keys and values. The others return placeholders for them.
        changed = own + cross if step == 0 else own
        feed |= {f"past_key_values.{name}": outputs[f"present.{name}"] for name in changed}
    return logits


def _main(engine: str, encoder: str, decoder: str, logits_file: str | None = None) -> None:
    logits = transcribe(load_model(engine, encoder), load_model(engine, decoder))
    print("done", flush=True)
    if logits_file:
        np.save(logits_file, logits)


if __name__ == "__main__":
    _main(*sys.argv[1:])
