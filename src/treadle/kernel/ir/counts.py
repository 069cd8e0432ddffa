"""Rounding counts of elements."""


def pieces(size: int, piece: int) -> int:
    """How many of `piece` it takes to cover `size`."""
    return -(-size // piece)


def power_above(size: int) -> int:
    """The least power of two that is `size` or more."""
    return 1 << (size - 1).bit_length()


def power_below(size: int) -> int:
    """The greatest power of two that is `size` or less, and at least 1."""
    return 1 << (max(size, 1).bit_length() - 1)
