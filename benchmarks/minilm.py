"""A sentence encoder that each engine loads from the same ONNX file."""

from dataclasses import dataclass

import numpy as np

from benchmarks.lengths import Lengths, Service
from benchmarks.onnx_models import Feed, download, load_model
from benchmarks.work import Amount, Runner

VOCABULARY, LAYERS, WIDTH = 30522, 6, 384


def path() -> str:
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def feed_of(ids: np.ndarray) -> Feed:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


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
        model = load_model(engine, path())
        feed = feed_of(np.random.default_rng(0).integers(0, VOCABULARY, (self.batch, self.length)))
        return Runner(lambda: list(model(feed).values()))


@dataclass(frozen=True)
class Requests:
    """One text in each request. A thread takes the next request as soon as it has an answer."""

    lengths: Lengths
    threads: int = 1
    is_p99: bool = False
    """Whether the time is the 99th percentile of the latencies, in place of the elapsed time for each request."""

    @property
    def label(self) -> str:
        senders = f", from {self.threads} threads" if self.threads > 1 else ""
        return f"MiniLM from ONNX, {self.lengths.label} tokens{senders}"

    @property
    def amount(self) -> Amount | None:
        return None if self.is_p99 else Amount(1, "requests")

    def prepare(self, engine: str) -> Runner:
        def request_of(length: int) -> Feed:
            return feed_of(np.random.default_rng(length).integers(0, VOCABULARY, (1, length)))

        model = load_model(engine, path())
        service = Service(
            lambda feed: np.asarray(model(feed)["last_hidden_state"]), request_of, self.lengths, self.threads
        )
        if self.is_p99:
            return Runner(service.compared_answers, stopwatch=service.p99_seconds)
        return service.runner()
