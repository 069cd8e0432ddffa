"""A whole language model: decoding, prefill, and the time from process start to the first token."""

import functools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.decoders import ENGINES, MODEL, Feed
from benchmarks.processes import time_to_output
from benchmarks.work import OURS, Amount, Runner

LAYER_WEIGHTS, HEAD_WEIGHTS = 106_168_320, 28_311_552
PROMPT = "One, two, three, four, five, six,"
"""Its next token is beyond doubt, so that every engine agrees on it."""
TEXT = (
    "A loom holds one set of threads under tension while a second set is passed across them. The weaver presses a "
    "treadle to lift some of the threads, throws the shuttle through the gap, and beats the new row into place. "
)


@functools.cache
def model_folder() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.safetensors", "*config.json", "tokenizer.json"]))


@functools.cache
def _loaded(engine: str) -> Feed:
    return ENGINES[engine](model_folder())


def sample_tokens(count: int) -> list[int]:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(model_folder() / "tokenizer.json")).encode(TEXT * count).ids[:count]


def prefill_runner(feed: Feed, count: int) -> Runner:
    """From an empty cache to the logits after the last token."""
    run = functools.partial(feed, sample_tokens(count), 0)
    run()  # tinygrad captures on the second call.
    return Runner(run)


def decode_runner(feed: Feed, prompt: int, count: int) -> Runner:
    """One token at a time, reading the logits after each. The tokens are fixed, so all engines do the same work."""
    tokens = sample_tokens(prompt + count)
    feed(tokens[:prompt], 0)
    places = range(prompt, len(tokens))
    return Runner(lambda: ([feed(tokens[: place + 1], place) for place in places],))  # Compared as one output.


@dataclass(frozen=True)
class Tokens:
    label: str
    tokens: int

    @property
    def amount(self) -> Amount:
        passes = self.tokens if isinstance(self, Decode) else 1
        return Amount(
            self.tokens, "tokens", 2 * LAYER_WEIGHTS * self.tokens, 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS), passes
        )


class Prefill(Tokens):
    def prepare(self, engine: str) -> Runner:
        return prefill_runner(_loaded(engine), self.tokens)


@dataclass(frozen=True)
class Decode(Tokens):
    prompt: int

    def prepare(self, engine: str) -> Runner:
        return decode_runner(_loaded(engine), self.prompt, self.tokens)


@dataclass(frozen=True)
class FirstToken:
    """A new process, until it prints. The model's files are on disk and in the system's file cache."""

    label: str
    is_warm: bool
    amount = None

    def prepare(self, engine: str) -> Runner:
        if engine == OURS:
            arguments = ["treadle", "generate", "--model", MODEL, "--raw", "--temperature=0", "--max-tokens=1", PROMPT]
        else:
            arguments = ["benchmarks.decoders", engine, str(model_folder()), PROMPT]
        lasting = tempfile.TemporaryDirectory()

        def start() -> tuple[float, bytes]:
            with tempfile.TemporaryDirectory() as empty:
                return time_to_output([sys.executable, "-m", *arguments], lasting.name if self.is_warm else empty)

        model_folder()
        return Runner(lambda: start()[1], lambda text: np.frombuffer(text, np.uint8), lambda: start()[0])
