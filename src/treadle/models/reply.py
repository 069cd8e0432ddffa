"""Internal: from the logits of each step to the text of one reply."""

import operator
import time
from collections import deque
from typing import TYPE_CHECKING, Literal, SupportsFloat

from treadle import ArgumentError
from treadle.models.errors import ModelError
from treadle.models.generation_config import GenerationConfig
from treadle.models.sampling import Logits, Sampler
from treadle.models.scheduler import Request
from treadle.models.stop_strings import StopStrings
from treadle.models.text import TextStream, Tokenizer

if TYPE_CHECKING:
    from treadle.models.generation import LanguageModel

Ending = Literal["stop token", "stop string", "max tokens", "context full", "closed"]


class Reply(Request):
    """A request that goes on until one of its endings. Its text waits in `pieces`."""

    def __init__(
        self,
        model: "LanguageModel",
        prompt: list[int],
        continued: list[int],
        max_tokens: int,
        sampler: Sampler,
        stop: StopStrings,
    ) -> None:
        if not isinstance(max_tokens, SupportsFloat):
            raise ArgumentError(f"max_tokens must be a number, got {type(max_tokens).__name__}.")
        if max_tokens < 0:
            raise ArgumentError(f"max_tokens must be at least 0, got {max_tokens}.")
        super().__init__(list(prompt))
        self._tokenizer, self._stop_tokens = model.tokenizer, model.stop_tokens
        entries = model.generation_config
        if isinstance(sampler, Sampler) and sampler.repetition_penalty != 1:
            entries = {**entries, "repetition_penalty": 1}  # The sampler's penalty replaces the model's.
        self._config = GenerationConfig(entries, model.stop_tokens, len(prompt), max_tokens)
        self._prompt, self._max_tokens, self._context = prompt, max_tokens, model.session.context
        self._sampler, self._stop, self._text = sampler, stop, TextStream(model.tokenizer, continued)
        self._waiting_since = time.perf_counter()
        self.new_tokens: list[int] = []
        self.seconds: list[float] = []
        self.pieces: deque[str] = deque()
        self.ending: Ending | None = None
        self.is_closed = False
        if max_tokens == 0:
            self._end("max tokens")

    @property
    def is_ready(self) -> bool:
        return self.is_done or (self.is_streamed and bool(self.pieces))

    def start_waiting(self) -> None:
        """Says that the reader wants the next piece."""
        self.is_streamed, self._waiting_since = True, time.perf_counter()

    def close(self) -> None:
        self.is_closed = True
        self._end("closed")

    def accept(self, logits: Logits) -> None:
        logits = self._config.adjust(logits, self.tokens)
        if isinstance(self._sampler, Sampler):  # A plain function of the logits may stand in for a `Sampler`.
            logits = self._sampler.penalize(logits, self._prompt, self.new_tokens)
        token = operator.index(self._sampler(logits))
        try:
            self._append(token)
        except (KeyboardInterrupt, SystemExit):
            # The interrupt may be another thread's, so this reply's reader must learn that text may have been lost.
            self.fail(ModelError("an interrupt came while a token was being added, so the reply cannot go on."))
            raise

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self.new_tokens.append(token)
        now = time.perf_counter()
        self.seconds.append(now - self._waiting_since)
        self._waiting_since = now

        ending = self._ending_at(token)
        piece = "" if token in self._stop_tokens else self._text.add(token)
        if ending is not None:
            piece += self._text.rest()
        piece = self._stop.add(piece)
        if self._stop.found:
            ending = "stop string"
        elif ending is not None:
            piece += self._stop.held
        if piece:
            self.pieces.append(piece)
        if ending is not None:
            self._end(ending)

    def _ending_at(self, token: int) -> Ending | None:
        if token in self._stop_tokens:
            return "stop token"
        if self._stop.strings and _hidden_text(token, self._tokenizer) in self._stop.strings:
            return "stop string"
        if any(_completes(text, self.tokens, self._tokenizer) for text in self._config.stop_strings):
            return "stop token"
        if len(self.new_tokens) >= self._max_tokens:
            return "max tokens"
        if len(self.tokens) > self._context:  # The last token is never fed back, so it needs no room.
            return "context full"
        return None

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending
        self.is_done = True


def _hidden_text(token: int, tokenizer: Tokenizer) -> str:
    """The spelling of a special token, which a reply's text leaves out. For any other token, the empty string."""
    return "" if tokenizer.decode([token]) else tokenizer.decode([token], skip_special_tokens=False)


def _completes(text: str, tokens: list[int], tokenizer: Tokenizer) -> bool:
    """Whether `text` ends within the last of `tokens`."""
    recent = tokens[-len(text.encode()) - 1 :]  # A token has at least one byte.
    before, after = (tokenizer.decode(each, skip_special_tokens=False) for each in (recent[:-1], recent))
    return after.count(text) > before.count(text)
