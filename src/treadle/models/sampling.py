"""Choosing a token from its logits."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle import ArgumentError, ShapeError
from treadle.models.errors import ModelError

Logits = NDArray[np.float32]


class Sampler:
    """Draws from softmax(logits / temperature). Temperature 0 takes the likeliest token.

    Only the `top_k` likeliest are kept, of those the fewest whose probabilities reach `top_p`, and of those the ones
    that are at least `min_p` times as likely as the likeliest. The penalties are applied by `penalize`.
    """

    # Older pickles lack these.
    min_p, repetition_penalty, presence_penalty, frequency_penalty = 0.0, 1.0, 0.0, 0.0
    _is_seeded = True

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
    ) -> None:
        for name, value, expected, is_valid in (
            ("temperature", temperature, "finite and at least 0", 0 <= temperature < math.inf),
            ("top_k", top_k, "at least 1", top_k is None or top_k >= 1),
            ("top_p", top_p, "above 0 and at most 1", 0 < top_p <= 1),
            ("seed", seed, "at least 0", seed is None or seed >= 0),
            ("min_p", min_p, "from 0 to 1", 0 <= min_p <= 1),
            ("repetition_penalty", repetition_penalty, "finite and above 0", 0 < repetition_penalty < math.inf),
            ("presence_penalty", presence_penalty, "finite", math.isfinite(presence_penalty)),
            ("frequency_penalty", frequency_penalty, "finite", math.isfinite(frequency_penalty)),
        ):
            if not is_valid:
                raise ArgumentError(f"{name} must be {expected}, got {value}.")
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.repetition_penalty = repetition_penalty
        self.presence_penalty, self.frequency_penalty = presence_penalty, frequency_penalty
        self._generator = np.random.default_rng(seed)
        self._is_seeded = seed is not None

    def fork(self) -> Self:
        """A copy that draws on its own. With a seed it makes the draws that this one would, and without, new ones."""
        twin = copy.deepcopy(self)
        if not self._is_seeded:
            twin._generator = np.random.default_rng()  # noqa: SLF001
        return twin

    def penalize(self, logits: Logits, prompt: Sequence[int], reply: Sequence[int]) -> Logits:
        """The logits with the penalties applied, given the tokens so far. `generate` calls it before each draw.

        A token of the prompt or the reply has its logit divided by `repetition_penalty`, or multiplied if negative. One
        of the reply then loses `presence_penalty`, and `frequency_penalty` for each time that it occurs there.
        """
        logits = np.array(logits)
        if self.repetition_penalty != 1:
            penalize_repetition(logits, [*prompt, *reply], self.repetition_penalty)
        if len(reply) and (self.presence_penalty or self.frequency_penalty):
            tokens, counts = np.unique(reply, return_counts=True)
            logits[tokens] -= self.presence_penalty + self.frequency_penalty * counts
        return logits

    def __call__(self, logits: Logits) -> int:
        logits = np.asarray(logits)
        if logits.ndim != 1:
            raise ShapeError(f"a sampler needs one logit for each token of the vocabulary, got shape {logits.shape}.")
        best = int(logits.argmax())  # NaN wins.
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}. Its weights may be damaged.")
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits, logits[best])
        if self.min_p > 0:
            is_likely = weights >= self.min_p
            tokens, weights = tokens[is_likely], weights[is_likely]
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(self._generator.random() * totals[-1], side="right")])

    def _candidates(self, logits: Logits, highest: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that `top_k` and `top_p` keep, and the probability of each as a share of the likeliest's."""
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k)[: self.top_k]
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        weights = np.subtract(logits, highest, dtype=np.float64)
        with np.errstate(over="ignore"):
            weights /= self.temperature
        np.exp(weights, out=weights)
        if self.top_k is None and self.top_p == 1:
            return tokens, weights

        # The tokens below this weight have less than `1 - top_p` of the total between them, so they need no sorting.
        total = weights.sum()
        order = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
        order = order[np.argsort(-logits[order])]
        kept = order[: weights[order].cumsum().searchsorted(self.top_p * total) + 1]
        return tokens[kept], weights[kept]


def penalize_repetition(logits: Logits, tokens: list[int], penalty: float) -> None:
    """Makes each of `tokens` less likely, in place."""
    places = np.array(tokens, np.intp)
    seen = logits[places]
    logits[places] = np.where(seen < 0, seen * penalty, seen / penalty)
