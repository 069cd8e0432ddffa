"""Sets of small numbers, kept as the bits of an integer."""


def set_bits(mask: int) -> list[int]:
    """The places of the bits that are set, ascending. Only those take a step, since a long mask often has few."""
    bits = []
    while mask:
        bits.append(mask.bit_length() - 1)
        mask ^= 1 << bits[-1]
    return bits[::-1]
