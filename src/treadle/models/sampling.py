"""Choosing a token from its logits."""

import math

import numpy as np
from numpy.typing import NDArray

from treadle import ArgumentError, ShapeError
from treadle.models.errors import ModelError


class Sampler:
    """Draws from softmax(logits / temperature). Temperature 0 takes the likeliest token.

    Only the `top_k` likeliest are kept, and of those the fewest whose probabilities reach `top_p`.
    """

    def __init__(
        self, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        for name, value, expected, is_valid in (
            ("temperature", temperature, "finite and at least 0", 0 <= temperature < math.inf),
            ("top_k", top_k, "at least 1", top_k is None or top_k >= 1),
            ("top_p", top_p, "above 0 and at most 1", 0 < top_p <= 1),
            ("seed", seed, "at least 0", seed is None or seed >= 0),
        ):
            if not is_valid:
                raise ArgumentError(f"{name} must be {expected}, got {value}.")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    def _candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """The tokens that may be drawn, with the likeliest first if any are to be left out."""
        if self.top_k is not None and self.top_k < len(logits):
            likeliest = np.argpartition(-logits, self.top_k)[: self.top_k]
            return likeliest[np.argsort(-logits[likeliest])]
        if self.top_k is not None or self.top_p < 1:
            return np.argsort(-logits)
        return np.arange(len(logits))

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if (logits := np.asarray(logits)).ndim != 1:
            raise ShapeError(f"a sampler needs one logit for each token of the vocabulary, got shape {logits.shape}.")
        best = int(logits.argmax())  # NaN wins.
        if not math.isfinite(logits[best]):
            raise ModelError(f"the model gave a logit of {logits[best]}. Its weights may be damaged.")
        if self.temperature == 0:
            return best
        candidates = self._candidates(logits)
        with np.errstate(over="ignore"):
            totals = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self.temperature).cumsum()
        kept = totals[totals.searchsorted(self.top_p * totals[-1])]
        return int(candidates[totals.searchsorted(self._generator.random() * kept, side="right")])
