"""Internal: rotary position embedding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle import Tensor
from treadle.ir.index import Index
from treadle.models.config import Config
from treadle.models.errors import ModelError

Frequencies = NDArray[np.float64]


def _llama3(frequencies: Frequencies, settings: Config) -> Frequencies:
    """Slows the waves that turn seldom in the original context, keeps those that turn often, and blends between."""
    turns = frequencies * settings.size("original_max_position_embeddings") / (2 * np.pi)
    kept = np.interp(turns, [settings.number("low_freq_factor"), settings.number("high_freq_factor")], [0, 1])
    scaled: Frequencies = frequencies * (kept + (1 - kept) / settings.number("factor"))
    return scaled


SCALINGS: dict[str, Callable[[Frequencies, Config], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "llama3": _llama3,
}


class Rotary:
    """Turns feature `i` of a head together with feature `i + size / 2`, by an angle that grows with the position."""

    def __init__(self, config: Config, head_size: int, positions: int) -> None:
        # Older files keep the scaling apart from the base, and call its kind `type`.
        section = config.section("rope_scaling") or config.section("rope_parameters")
        settings = Config({**config.entries, "rope_type": section.get("type"), **section})
        if head_size % 2 or settings.number("partial_rotary_factor", 1) != 1:
            raise ModelError("rotary embedding of only part of a head, or of a head of odd size, is not supported.")
        frequencies = settings.number("rope_theta", 10_000) ** -(np.arange(0, head_size, 2) / head_size)
        frequencies = settings.choice("rope_type", SCALINGS, "default")(frequencies, settings)
        # The angles are rounded to float32, as they were in training.
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))[:, None]
        # Held by the closure, because they are no parameters: they must not be trained or saved.
        cos, signed_sin = Tensor(np.cos(angles)), Tensor(np.sin(angles) * np.array([[-1], [1]], np.float32))
        self._tables: Callable[[slice], tuple[Tensor, Tensor]] = lambda rows: (cos[rows], signed_sin[rows])

    def __call__(self, x: Tensor, position: Index) -> Tensor:
        """Rotates (..., length, size), whose first row is at `position`."""
        cos, signed_sin = (each.to(x.device) for each in self._tables(slice(position, position + x.shape[-2])))
        halves = x.unflatten(-1, (2, -1))
        rotated: Tensor = halves * cos + halves.flip(-2) * signed_sin
        return rotated.flatten(-2)
