"""Internal: rotary position embedding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle import Index, Tensor
from treadle.models.config import Config
from treadle.models.errors import ModelError

Frequencies = NDArray[np.float64]
Rotation = Callable[[Tensor], Tensor]

ORIGINAL = "original_max_position_embeddings"


def _llama3(frequencies: Frequencies, settings: Config) -> Frequencies:
    """Slows the waves that turn seldom in the original context, keeps those that turn often, and blends between."""
    turns = frequencies * settings.size(ORIGINAL) / (2 * np.pi)
    seldom, often = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = np.interp(turns, [seldom, max(seldom, often)], [0, 1])
    scaled: Frequencies = frequencies * (kept + (1 - kept) / settings.number("factor"))
    return scaled


SCALINGS: dict[str, Callable[[Frequencies, Config], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "llama3": _llama3,
}


class Rotary:
    """Turns feature `i` of a head together with feature `i + size / 2`, by an angle that grows with the position."""

    def __init__(self, config: Config, head_size: int, trained_positions: int) -> None:
        # Older files keep the scaling apart from the base, and call its kind `type`.
        section = config.section("rope_scaling") or config.section("rope_parameters")
        if any(isinstance(value, dict) for value in section.values()):
            raise ModelError("rope_parameters for each type of layer are not supported.")
        # Of all the settings, the original length alone is taken from outside the section first.
        original = config.entries.get(ORIGINAL) or section.get(ORIGINAL) or trained_positions
        settings = Config({**config.entries, "rope_type": section.get("type"), **section, ORIGINAL: original})
        if head_size % 2 or settings.number("partial_rotary_factor", 1) != 1:
            raise ModelError("rotary embedding of only part of a head, or of a head of odd size, is not supported.")
        frequencies = settings.number("rope_theta", 10_000) ** -(np.arange(0, head_size, 2) / head_size)
        frequencies = settings.choice("rope_type", SCALINGS, "default")(frequencies, settings)
        # The angles are rounded to float32, as they were in training.
        self._frequencies = frequencies.astype(np.float32)
        self.positions = trained_positions
        if settings.entries.get("rope_type") == "linear":  # Its angles reach those of training that much later.
            self.positions = int(trained_positions * max(settings.number("factor"), 1))

    def _tables(self, end: Index, limit: int) -> tuple[Tensor, Tensor]:
        """The cosines and the signed sines, for at least the positions before `end`."""
        signs = np.array([[-1], [1]], np.float32)
        if not isinstance(end, Index):  # A size that varies has no bound, so each call makes the rows that it needs.
            turned = Tensor.arange(end).float().reshape(-1, 1, 1) * self._frequencies
            return turned.cos().contiguous(), (turned.sin() * signs).contiguous()
        # The tables reach only as far as this call can, and a jitted caller keeps them with its trace.
        rows = min(end if isinstance(end, int) else end.high, limit)
        angles = np.outer(np.arange(rows, dtype=np.float32), self._frequencies)[:, None]
        return Tensor(np.cos(angles)), Tensor(np.sin(angles) * signs)

    def rotation(self, position: Index, length: Index, limit: int) -> Rotation:
        """Rotates (..., length, size), whose first row is at `position`. No position from `limit` on has an angle."""
        end = position + length
        tables = self._tables(end, limit)

        def rotate(x: Tensor) -> Tensor:
            cos, signed_sin = (table[position:end].to(x.device) for table in tables)
            halves = x.unflatten(-1, (2, -1))
            rotated: Tensor = halves * cos + halves.flip(-2) * signed_sin
            return rotated.flatten(-2)

        return rotate
