"""Internal: the constants of a transform, which are worked out in float64 and rounded once."""

from typing import Any, TypeAlias

import numpy as np

from treadle import Tensor

Array: TypeAlias = np.ndarray[Any, Any]


def roots(powers: Array, order: int) -> Array:
    """`exp(2j * pi * powers / order)`. Quarter turns are taken out as integers, so 1, i, -1 and -i are exact."""
    quarters, rest = np.divmod(4 * (powers % order), order)
    result: Array = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi / order * rest)
    return result


def table(values: Array, like: Tensor) -> Tensor:
    """`values` as a tensor, with the precision and on the device of `like`."""
    return Tensor(values, like.device, like.dtype if np.iscomplexobj(values) else like.dtype.real)


def planar_table(values: Array, like: Tensor) -> Tensor:
    """A complex table whose two parts are stored apart, so that a vector loads either without a shuffle."""
    real, imag = table(np.stack([values.real, values.imag]), like)
    return real.complex(imag)


def as_real_matrix(matrix: Array) -> Array:
    """At [j, p, q, k], what part p of element j adds to part q of element k, in a product with `matrix`."""
    return np.array([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]]).transpose(2, 0, 1, 3)
