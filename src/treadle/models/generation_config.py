"""Internal: what a model's generation config does to the logits, and where it ends the text."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.models.config import Config
from treadle.models.sampling import penalize_repetition

NOT_IMPLEMENTED: dict[str, object] = {
    "num_beams": 1,
    "constraints": None,
    "force_words_ids": None,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
}
"""Entries that change the text, each with the value at which it does nothing."""


class GenerationConfig:
    """A generation config, for one prompt. The caller chooses how to sample and how many tokens to make."""

    def __init__(
        self, entries: Mapping[str, Any], stop_tokens: Collection[int], prompt_length: int, max_tokens: int
    ) -> None:
        config = Config(entries)
        config.require(NOT_IMPLEMENTED)
        if not config.flag("do_sample", False):
            config.require({"penalty_alpha": 0})  # Any other value asks for contrastive search.
        self.stop_strings = config.texts("stop_strings")
        self._penalty = config.number("repetition_penalty", 1)
        self._ngram_size = config.count("no_repeat_ngram_size", 0)
        self._suppressed = config.token_ids("suppress_tokens")
        self._suppressed_first = config.token_ids("begin_suppress_tokens")

        self._biases = config.items("sequence_bias", "pairs of token ids and a bias", _is_bias)
        for word in config.items("bad_words_ids", "lists of token ids", _is_sequence):
            if len(word) > 1 or word[0] not in stop_tokens:  # A stop token cannot be banned.
                self._biases.append([word, -np.inf])

        self._stop_tokens, self._prompt_length = stop_tokens, prompt_length
        self._min_length = config.count("min_length", 0)
        if "min_new_tokens" in config.entries:
            self._min_length = prompt_length + config.count("min_new_tokens", 0)
        self._forced_at_length = {1: config.token_ids("forced_bos_token_id")}
        if last := config.token_ids("forced_eos_token_id"):
            self._forced_at_length[prompt_length + max_tokens - 1] = last

    def adjust(self, logits: NDArray[np.float32], tokens: list[int]) -> NDArray[np.float32]:
        """The logits to sample from, given the model's `logits` after `tokens`. The order is transformers'."""
        logits = logits.copy()

        def known(ids: Iterable[int]) -> list[int]:
            return [token for token in ids if 0 <= token < len(logits)]

        for (*start, last), bias in self._biases:
            if _ends_with(tokens, start):
                logits[known([last])] += bias
        if self._penalty != 1:
            penalize_repetition(logits, tokens, self._penalty)
        logits[self._repeating(tokens)] = -np.inf
        if len(tokens) < self._min_length:
            logits[known(self._stop_tokens)] = -np.inf
        if forced := known(self._forced_at_length.get(len(tokens), ())):
            logits[:] = -np.inf
            logits[forced] = 0
        logits[known(self._suppressed)] = -np.inf
        if len(tokens) == self._prompt_length:
            logits[known(self._suppressed_first)] = -np.inf
        return logits

    def _repeating(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete an n-gram for the second time."""
        if self._ngram_size == 0:
            return []
        before = self._ngram_size - 1
        return [tokens[end] for end in range(before, len(tokens)) if _ends_with(tokens, tokens[end - before : end])]


def _ends_with(tokens: list[int], ending: list[int]) -> bool:
    return not ending or tokens[-len(ending) :] == ending


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(token) is int for token in value)


def _is_bias(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and _is_sequence(value[0]) and type(value[1]) in (int, float)
