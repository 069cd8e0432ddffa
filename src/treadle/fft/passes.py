"""Internal: Cooley and Tukey's splitting, in Stockham's order, which needs no permutation at the end.

Between passes, the state has the axes (before, count, part, length, after). It holds the spectra, each of `length`, of
the `count` signals `x[start::count]`. A pass of radix r joins r of them into each longer one, until one is left.
Neighbouring frequencies lie side by side, and the two parts apart, so every pass works on whole vectors.
"""

from collections.abc import Sequence

import numpy as np

from treadle import Tensor
from treadle.fft.butterflies import butterfly
from treadle.fft.tables import as_real_matrix, planar_table, roots, table

LARGEST_BUTTERFLY = 8
"""Its 16 parts fill the vector registers. A pass of a larger radix is a matrix product."""


def _complex(state: Tensor) -> Tensor:
    return state[..., 0, :, :].complex(state[..., 1, :, :])


def _product_pass(terms: Tensor, sign: int, scale: float = 1) -> Tensor:
    """The next state, from terms with the axes (before, radix, count, part, length, after)."""
    (before, *_, after), (radix, count, _, length) = terms.shape, map(int, terms.shape[1:-1])
    places = np.arange(radix)
    matrix = as_real_matrix(scale * roots(sign * np.outer(places, places), radix))
    # Not `matmul`, whose factors autocast would round.
    products = terms.permute(0, 2, 1, 3, 4, 5).unsqueeze(4) * table(matrix.reshape(radix, 2, 2 * radix, 1, 1), terms)
    return products.sum((2, 3)).reshape(before, count, 2, radix * length, after)


def _later_pass(state: Tensor, radix: int, sign: int) -> Tensor:
    (before, *_, after), (count, _, length) = state.shape, map(int, state.shape[1:-1])
    groups = state.reshape(before, radix, count // radix, 2, length, after)
    powers = sign * np.outer(np.arange(radix), np.arange(length)).reshape(radix, 1, length, 1)
    terms, twiddles = _complex(groups), planar_table(roots(powers, radix * length), state)
    if radix > LARGEST_BUTTERFLY:
        terms = terms * twiddles
        return _product_pass(terms.real.stack(terms.imag, dim=3), sign)
    results = butterfly([terms[:, 0], *(terms[:, j] * twiddles[j] for j in range(1, radix))], sign)
    parts = [each.real for each in results] + [each.imag for each in results]
    return Tensor.stack(*parts, dim=2).reshape(before, count // radix, 2, radix * length, after)


def by_passes(z: Tensor, radices: Sequence[int], sign: int, scale: float) -> Tensor:
    """The transform along the middle of three axes, whose length is the product of `radices`.

    The first pass has spectra of length 1, which fill no vector. It is a product, whose vectors run along its matrix.
    """
    (before, length, after), (first, *others) = z.shape, radices
    terms = z.view_as_real().transpose(2, 3).reshape(before, first, length // first, 2, 1, after)
    state = _product_pass(terms, sign, scale)
    for radix in others:
        state = _later_pass(state.contiguous(), radix, sign)
    return _complex(state.contiguous()[:, 0])
