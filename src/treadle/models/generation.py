"""Continuing a prompt, token by token."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from treadle import ArgumentError
from treadle.models.sampling import Sampler
from treadle.models.session import Session
from treadle.models.text import Messages, Tokenizer

DEFAULT_MAX_TOKENS = 256


@dataclass
class LanguageModel:
    """A decoder with its tokenizer, as `load` gives it."""

    session: Session
    tokenizer: Tokenizer
    stop_tokens: set[int]

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        sampler: Sampler | None = None,
        raw: bool = False,
    ) -> "Generation":
        """Iterates over the new text, which is greedy unless there is a `sampler`.

        A string is a user's message, unless `raw` is true or the model has no chat template: then it is continued.
        """
        if max_tokens < 0:
            raise ArgumentError(f"max_tokens must be at least 0, got {max_tokens}.")
        if not prompt:
            raise ArgumentError("the prompt is empty.")
        if isinstance(prompt, str) and (raw or self.tokenizer.chat_template is None):
            tokens = continued = self.tokenizer.encode(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens, continued = self.tokenizer.encode_chat(messages), []
        self.session.check_length(len(tokens))
        return Generation(self, tokens, continued, max_tokens, sampler or Sampler())


class Generation:
    """An iterator over pieces of new text, which records what has happened so far."""

    def __init__(
        self, model: LanguageModel, prompt: list[int], continued: list[int], max_tokens: int, sampler: Sampler
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        """The new tokens, with the stop token if one came."""
        self.seconds: list[float] = []
        """How long each took. The first includes the prompt."""
        self.ending: Literal["stop token", "max tokens", "context full"] | None = None
        self._pieces = model.tokenizer.stream(self._sample(model, max_tokens, sampler), after=continued)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def _sample(self, model: LanguageModel, max_tokens: int, sampler: Sampler) -> Iterator[int]:
        room = model.session.context - len(self.prompt) + 1  # The last token is never fed back.
        for _ in range(min(max_tokens, room)):
            started = time.perf_counter()
            token = sampler(model.session.next_logits(self.prompt + self.tokens))
            self.seconds.append(time.perf_counter() - started)
            self.tokens.append(token)
            if token in model.stop_tokens:
                self.ending = "stop token"
                return
            yield token
        self.ending = "max tokens" if max_tokens <= room else "context full"
