"""Sets of small numbers, kept as the bits of an integer."""


def set_bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]
