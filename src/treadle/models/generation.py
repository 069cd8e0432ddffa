"""Continuing prompts, token by token."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from treadle import ArgumentError
from treadle.models.reply import Ending, Reply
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
        The text ends before the first of the strings in `stop`. Generations that run at the same time share batches.
        """
        tokens, continued = self._encode(prompt, raw)
        return Generation(self, tokens, continued, max_tokens, sampler or Sampler(), stop)

    def generate_many(
        self,
        prompts: Iterable[str | Messages],
        max_tokens: int = DEFAULT_MAX_TOKENS,
        sampler: Sampler | Sequence[Sampler] | None = None,
        raw: bool = False,
        stop: str | Iterable[str] = (),
    ) -> list[str]:
        """The whole reply that `generate` would give to each prompt. They are computed together.

        `sampler` is a list with one for each prompt, or a single one, of which each prompt gets a `fork`.
        """
        if isinstance(prompts, str):
            raise ArgumentError("generate_many takes a list of prompts, got one string.")
        prompts, stop = list(prompts), StopStrings(stop).strings
        replies = [
            Reply(self, *self._encode(prompt, raw), max_tokens, each or Sampler(), StopStrings(stop))
            for prompt, each in zip(prompts, _sampler_for_each(sampler, len(prompts)))
        ]
        self.session.scheduler.serve(replies)
        for number, reply in enumerate(replies):
            if reply.error is not None:
                reply.error.add_note(f"It was raised for prompt {number}, counting from 0.")
                raise reply.error
        return ["".join(reply.pieces) for reply in replies]

    def _encode(self, prompt: str | Messages, raw: bool) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and those of them whose text the reply continues."""
        if not prompt:
            raise ArgumentError("the prompt is empty.")
        if isinstance(prompt, str) and (raw or self.tokenizer.chat_template is None):
            tokens = self.tokenizer.encode(prompt, context=self.session.context)
            continued = tokens
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens, continued = self.tokenizer.encode_chat(messages, self.session.context), []
        self.session.check_length(len(tokens))
        return tokens, continued


def _sampler_for_each(sampler: Sampler | Sequence[Sampler] | None, prompts: int) -> Sequence[Sampler | None]:
    if isinstance(sampler, Sequence):
        if len(sampler) != prompts:
            raise ArgumentError(f"got {len(sampler)} samplers for {prompts} prompts.")
        return sampler
    if isinstance(sampler, Sampler):
        return [sampler.fork() for _ in range(prompts)]
    return [sampler] * prompts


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
        self._scheduler = model.session.scheduler
        self._reply = Reply(model, prompt, continued, max_tokens, sampler, StopStrings(stop))
        self._reading = threading.Lock()
        self.prompt = prompt
        self.tokens = self._reply.new_tokens
        """The new tokens, with the stop token if one came."""
        self.seconds = self._reply.seconds
        """How long each new token took. The first time includes reading the prompt."""

    @property
    def ending(self) -> Ending | None:
        """Why it ended: "stop token", "stop string", "max tokens", "context full" or "closed". Until then, None."""
        return self._reply.ending

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        reply = self._reply
        with self._reading:
            if not reply.is_ready:
                reply.start_waiting()
                self._scheduler.serve([reply])
            if reply.pieces and not reply.is_closed:
                return reply.pieces.popleft()
            error, reply.error = reply.error, None
        raise error or StopIteration

    def close(self) -> None:
        """Ends the generation, and frees its place in the batch. Any thread may call it."""
        self._reply.close()
        self._scheduler.cancel(self._reply)
