"""Sets of small numbers, kept as the bits of an integer."""


def set_bits(mask: int) -> list[int]:
    """In rising order. Only the bits that are set take a step, since a mask of thousands often has few."""
    bits = []
    while mask:
        bits.append(mask.bit_length() - 1)
        mask ^= 1 << bits[-1]
    return bits[::-1]
