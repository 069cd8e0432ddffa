"""Internal: rotary position embedding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle import Index, Tensor
from treadle.models.config import Config
from treadle.models.decoder import Position, rows_at
from treadle.models.paged_attention import Batch, Piece
from treadle.models.rope_scaling import LONGEST, ORIGINAL, waves_of

Rotation = Callable[[Tensor], Tensor]


class Rotary:
    """Turns feature `i` of a head together with feature `i + size / 2`, by an angle that grows with the position.

    Features from `size` on stay as they are. `settings` is from `rope_settings`.
    """

    # Older pickles lack these.
    _magnitude = 1.0
    short_positions: int | None = None
    """With longrope, a sequence that is longer than this has other frequencies, from its first token on."""

    def __init__(self, settings: Config, size: int) -> None:
        waves = waves_of(settings, size)
        self.positions = max(settings.size(LONGEST), int(waves.reach))
        # The angles are rounded to float32, as they were in training.
        self._frequencies, self._magnitude = waves.frequencies.astype(np.float32), waves.magnitude
        if waves.long_frequencies is not None:
            self.short_positions = settings.size(ORIGINAL)
            self._long_frequencies = waves.long_frequencies.astype(np.float32)

    def _frequencies_for(self, sequence_length: int) -> NDArray[np.float32]:
        if self.short_positions is not None and sequence_length > self.short_positions:
            return self._long_frequencies
        return self._frequencies

    def _tables(self, end: Index, limit: int) -> tuple[Tensor, Tensor]:
        """The cosines and the signed sines, for at least the positions before `end`."""
        signs = np.array([[-self._magnitude], [self._magnitude]], np.float32)
        if not isinstance(end, Index):  # A size that varies has no bound, so each call makes the rows that it needs.
            turned = Tensor.arange(end).float().reshape(-1, 1, 1) * self._frequencies_for(end)
            return (turned.cos() * self._magnitude).contiguous(), (turned.sin() * signs).contiguous()
        # The tables reach only as far as this call can, and a jitted caller keeps them with its trace.
        rows = min(end if isinstance(end, int) else end.high, limit)
        angles = np.outer(np.arange(rows, dtype=np.float32), self._frequencies_for(rows))[:, None]
        return Tensor(np.cos(angles) * self._magnitude), Tensor(np.sin(angles) * signs)

    def rotation(self, position: Position, length: Index, limit: int) -> Rotation:
        """Rotates (..., length, size), whose rows are at `position`. No position from `limit` on has an angle."""
        size = 2 * len(self._frequencies)
        end = limit if isinstance(position, Piece | Batch) else position + length
        rows = [rows_at(table, position, length) for table in self._tables(end, limit)]

        def rotate(x: Tensor) -> Tensor:
            if x.shape[-1] != size:
                return rotate(x[..., :size]).cat(x[..., size:], dim=-1)
            cos, signed_sin = (each.to(x.device) for each in rows)
            halves = x.unflatten(-1, (2, -1))
            rotated: Tensor = halves * cos + halves.flip(-2) * signed_sin
            return rotated.flatten(-2)

        return rotate
