"""Continuing a prompt, token by token."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from treadle import ArgumentError
from treadle.models.generation_config import GenerationConfig
from treadle.models.sampling import Sampler
from treadle.models.session import Session
from treadle.models.stop_strings import StopStrings
from treadle.models.text import Messages, Tokenizer

DEFAULT_MAX_TOKENS = 256


@dataclass
class LanguageModel:
    """A decoder with its tokenizer, as `load` gives it."""

    session: Session
    tokenizer: Tokenizer
    stop_tokens: set[int]
    generation_config: dict[str, Any] = field(default_factory=dict)
    """The entries of `generation_config.json`, such as `repetition_penalty`. Each `generate` reads them."""

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        sampler: Sampler | None = None,
        raw: bool = False,
        stop: str | Iterable[str] = (),
    ) -> "Generation":
        """Iterates over the new text, which is greedy unless there is a `sampler`.

        A string is a user's message, unless `raw` is true or the model has no chat template: then it is continued.
        The text ends before the first of the strings in `stop`.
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
        return Generation(self, tokens, continued, max_tokens, sampler or Sampler(), stop)


class Generation:
    """An iterator over pieces of new text, which records what has happened so far."""

    def __init__(
        self,
        model: LanguageModel,
        prompt: list[int],
        continued: list[int],
        max_tokens: int,
        sampler: Sampler,
        stop: str | Iterable[str] = (),
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        """The new tokens, with the stop token if one came."""
        self.seconds: list[float] = []
        """How long each took. The first includes the prompt."""
        self.ending: Literal["stop token", "stop string", "max tokens", "context full", "closed"] | None = None
        config = GenerationConfig(model.generation_config, model.stop_tokens, len(prompt), max_tokens)
        pieces = model.tokenizer.stream(self._sample(model, config, max_tokens, sampler), after=continued)
        self._pieces = self._until(StopStrings(stop), pieces)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self.ending == "closed":
            raise StopIteration
        return next(self._pieces)

    def close(self) -> None:
        """Ends the generation, and frees its place. Any thread may call it."""
        self.ending = self.ending or "closed"

    def _until(self, stop: StopStrings, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            text = stop.add(piece)
            if stop.found:
                self.ending = "stop string"
            if text:
                yield text
            if stop.found:
                return
        if stop.held and self.ending != "closed":
            yield stop.held

    def _sample(
        self, model: LanguageModel, config: GenerationConfig, max_tokens: int, sampler: Sampler
    ) -> Iterator[int]:
        room = model.session.context - len(self.prompt) + 1  # The last token is never fed back.
        for _ in range(min(max_tokens, room)):
            if self.ending:
                return
            started = time.perf_counter()
            so_far = self.prompt + self.tokens
            logits = config.adjust(model.session.next_logits(so_far), so_far)
            if isinstance(sampler, Sampler):
                logits = sampler.penalize(logits, self.prompt, self.tokens)
            token = sampler(logits)
            self.seconds.append(time.perf_counter() - started)
            self.tokens.append(token)
            if token in model.stop_tokens:
                self.ending = "stop token"
                return
            yield token
            if any(_completes(text, [*so_far, token], model.tokenizer) for text in config.stop_strings):
                self.ending = "stop token"
                return
        self.ending = "max tokens" if max_tokens <= room else "context full"


def _completes(text: str, tokens: list[int], tokenizer: Tokenizer) -> bool:
    """Whether `text` ends within the last of `tokens`."""
    recent = tokens[-len(text.encode()) - 1 :]  # A token has at least one byte.
    before, after = (tokenizer.decode(each, skip_special_tokens=False) for each in (recent[:-1], recent))
    return after.count(text) > before.count(text)
