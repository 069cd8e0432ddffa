"""The banks of a GPU's shared memory. Words in one bank are read one after another, and the banks side by side."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir.dtype import DType

BANKS, BANK_BYTES = 32, 4
LINE_BYTES = BANKS * BANK_BYTES
CHUNK_BYTES = 16
"""The widest access of one thread."""
NARROWEST_COPY_BYTES = 4
"""The narrowest asynchronous copy."""


class Swizzle(NamedTuple):
    """A layout that keeps the element `address` at `address ^ (address >> shift & mask)`.

    It shuffles the chunks of each row by the row's number. A column of chunks then lies in different banks for eight
    rows on end, as it would with padded rows, but no memory is wasted and every row stays aligned.
    """

    shift: int
    mask: int

    @staticmethod
    def for_rows(length: int, dtype: DType) -> Swizzle | None:
        """For rows of `length` elements. None, unless a row is several chunks and its bytes are a power of two."""
        nbytes = length * dtype.itemsize
        if nbytes <= CHUNK_BYTES or nbytes.bit_count() != 1:
            return None
        shift = (max(nbytes, LINE_BYTES) // CHUNK_BYTES).bit_length() - 1
        return Swizzle(shift, (min(nbytes, LINE_BYTES) - CHUNK_BYTES) // dtype.itemsize)

    @property
    def period(self) -> int:
        """Elements that lie a multiple of this apart are moved alike."""
        return 1 << (self.shift + self.mask.bit_length())
