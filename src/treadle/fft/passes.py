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
"""The 16 real and imaginary parts of such a butterfly fill the vector registers. A larger radix is a matrix product."""


def _product_pass(terms: Tensor, sign: int, scale: float) -> Tensor:
    before, radix, count, length, after = terms.shape
    places = np.arange(int(radix))
    transform = scale * roots(sign * np.outer(places, places), len(places))
    matrix = as_real_matrix(transform).reshape(len(places), 2, -1, 1, 1)
    # Not `matmul`, whose factors autocast would round.
    products = terms.view_as_real().permute(0, 2, 1, 5, 3, 4).unsqueeze(4) * table(matrix, terms)
    return products.sum((2, 3)).reshape(before, count, 2, radix * length, after)


def _butterfly_pass(terms: Sequence[Tensor], sign: int, scale: float) -> Tensor:
    before, count, length, after = terms[0].shape
    results = butterfly([*terms], sign)
    parts = [each.real for each in results] + [each.imag for each in results]
    stacked = Tensor.stack(*(each * scale for each in parts), dim=2)
    return stacked.reshape(before, count, 2, len(terms) * length, after)


def _pass(spectra: Tensor, radix: int, sign: int, scale: float) -> Tensor:
    """From complex spectra with the axes (before, count, length, after) to the next state."""
    before, count, length, after = spectra.shape
    terms = spectra.reshape(before, radix, count // radix, length, after)
    powers = sign * np.outer(np.arange(radix), np.arange(int(length)))
    twiddles = planar_table(roots(powers, powers.size).reshape(radix, 1, -1, 1), spectra)
    if radix > LARGEST_BUTTERFLY or radix == count * length:
        return _product_pass(terms * twiddles if length != 1 else terms, sign, scale)
    turned = [terms[:, j] * twiddles[j] if j and length != 1 else terms[:, j] for j in range(radix)]
    return _butterfly_pass(turned, sign, scale)


def by_passes(z: Tensor, radices: Sequence[int], sign: int, scale: float) -> Tensor:
    """The transform along the middle of three axes, whose length is the product of `radices`."""
    spectra = z.unsqueeze(2)
    for radix in radices:
        state = _pass(spectra, radix, sign, scale).contiguous()
        scale = 1  # The first pass has applied it.
        spectra = state[:, :, 0].complex(state[:, :, 1])
    return spectra[:, 0]
