"""GGUF's block formats: what the bytes of a block are, and how they become weights.

A decoder takes each field as a tensor of shape (rows, blocks, *field). Its result is (rows, blocks, ...), with the
weights of a block in order. It uses only views and elementwise work, so that it fuses into whatever reads the weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle import Tensor


class Format(NamedTuple):
    size: int
    """The number of weights in a block."""
    block: np.dtype[Any]
    """A block's fields, in the order of their bytes."""
    decode: Callable[..., Tensor]


FORMATS: dict[str, Format] = {}


def _format(size: int, **fields: str) -> Callable[[Callable[..., Tensor]], Format]:
    """Adds a format, under the name of its decoder. A field is given as NumPy spells its shape and dtype."""

    def add(decode: Callable[..., Tensor]) -> Format:
        FORMATS[decode.__name__] = Format(size, np.dtype(list(fields.items())), decode)
        return FORMATS[decode.__name__]

    return add


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    """The numbers of `bits` bits in each byte, from (..., bytes) to (..., numbers, bytes). The lowest comes first."""
    shifts = Tensor.arange(8 // bits, device=codes.device) * bits
    return (codes.int().unsqueeze(-2) >> shifts.unsqueeze(-1)) & ((1 << bits) - 1)


def _groups(values: Tensor, count: int) -> Tensor:
    """Each block's values in `count` equal groups: (rows, blocks, count, values in a group)."""
    return values.reshape(*values.shape[:2], count, -1)


def _scaled(factor: Tensor, codes: Tensor, groups: int = 1) -> Tensor:
    """Each of a block's `groups` of codes, times its own factor."""
    return _groups(factor, groups).float() * _groups(codes, groups).float()


def _centred(factor: Tensor, codes: Tensor, zero: int, groups: int = 1) -> Tensor:
    """`factor * (codes - zero)`. Both products are exact, and in this form each weight takes one multiply-add."""
    return _scaled(factor, codes, groups) + _groups(factor, groups).float() * -zero


def _group_factors(scale: Tensor, codes: Tensor) -> Tensor:
    """In a K format the groups' factors are themselves quantised, with one scale for the block."""
    return _scaled(scale, codes).transpose(-1, -2)


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    """Numbers whose low bits and high bits are kept in two fields."""
    return _groups(low, 1) | (_groups(high, 1) << low_bits)


def _six_bit_pairs(group_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums in 12 bytes. The last four of each borrow the spare bits of the first four."""
    scales, minimums, nibbles = group_scales.int().chunk(3, -1)
    return (
        (scales & 63).cat((nibbles & 15) | (scales >> 6 << 4), dim=-1),
        (minimums & 63).cat((nibbles >> 4) | (minimums >> 6 << 4), dim=-1),
    )


@_format(32, scale="f2", codes="32i1")
def q8_0(scale: Tensor, codes: Tensor) -> Tensor:
    return _scaled(scale, codes)


@_format(32, scale="f2", codes="16u1")
def q4_0(scale: Tensor, codes: Tensor) -> Tensor:
    return _centred(scale, _unpacked(codes, 4), zero=8)


@_format(32, scale="f2", minimum="f2", codes="16u1")
def q4_1(scale: Tensor, minimum: Tensor, codes: Tensor) -> Tensor:
    return _scaled(scale, _unpacked(codes, 4)) + _groups(minimum, 1).float()


@_format(32, scale="f2", high_bits="(4,1)u1", codes="16u1")
def q5_0(scale: Tensor, high_bits: Tensor, codes: Tensor) -> Tensor:
    return _centred(scale, _joined(_unpacked(codes, 4), _unpacked(high_bits, 1), 4), zero=16)


@_format(32, scale="f2", minimum="f2", high_bits="(4,1)u1", codes="16u1")
def q5_1(scale: Tensor, minimum: Tensor, high_bits: Tensor, codes: Tensor) -> Tensor:
    return _scaled(scale, _joined(_unpacked(codes, 4), _unpacked(high_bits, 1), 4)) + _groups(minimum, 1).float()


@_format(256, group_scales="16u1", codes="(2,32)u1", scale="f2", minimum="f2")
def q2_k(group_scales: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Tensor:
    scales, minimums = group_scales.int() & 15, group_scales.int() >> 4
    return _scaled(_group_factors(scale, scales), _unpacked(codes, 2), 16) + _group_factors(-minimum, minimums)


@_format(256, high_bits="32u1", codes="(2,32)u1", group_scales="12u1", scale="f2")
def q3_k(high_bits: Tensor, codes: Tensor, group_scales: Tensor, scale: Tensor) -> Tensor:
    scales = _joined(_unpacked(group_scales[..., :8], 4), _unpacked(group_scales[..., 8:], 2), 4) - 32
    numbers = _joined(_unpacked(codes, 2), _unpacked(high_bits, 1), 2)
    return _centred(_group_factors(scale, scales), numbers, zero=4, groups=16)


@_format(256, scale="f2", minimum="f2", group_scales="12u1", codes="(4,32)u1")
def q4_k(scale: Tensor, minimum: Tensor, group_scales: Tensor, codes: Tensor) -> Tensor:
    scales, minimums = _six_bit_pairs(group_scales)
    return _scaled(_group_factors(scale, scales), _unpacked(codes, 4), 8) + _group_factors(-minimum, minimums)


@_format(256, scale="f2", minimum="f2", group_scales="12u1", high_bits="32u1", codes="(4,32)u1")
def q5_k(scale: Tensor, minimum: Tensor, group_scales: Tensor, high_bits: Tensor, codes: Tensor) -> Tensor:
    scales, minimums = _six_bit_pairs(group_scales)
    numbers = _joined(_unpacked(codes, 4), _unpacked(high_bits, 1), 4)
    return _scaled(_group_factors(scale, scales), numbers, 8) + _group_factors(-minimum, minimums)


@_format(256, codes="(2,64)u1", high_bits="(2,32)u1", group_scales="16i1", scale="f2")
def q6_k(codes: Tensor, high_bits: Tensor, group_scales: Tensor, scale: Tensor) -> Tensor:
    numbers = _joined(_unpacked(codes, 4), _unpacked(high_bits, 2), 4)
    return _centred(_group_factors(scale, group_scales), numbers, zero=32, groups=16)
