"""Linear algebra, as in `torch.linalg`. The last two axes of a tensor are a matrix, and any others are a batch.

The names here are public, and the modules are internal.
"""

from treadle.linalg.exponential import matrix_exp
from treadle.linalg.least_squares import lstsq, pinv
from treadle.linalg.norms import norm
from treadle.linalg.orthogonal import geqrf, householder_product, ormqr, qr
from treadle.linalg.positive_definite import cholesky, cholesky_ex
from treadle.linalg.spectral import eigh, svd
from treadle.linalg.systems import det, inv, lu_factor_ex, lu_solve, lu_unpack, slogdet, solve
from treadle.linalg.triangular import solve_triangular
from treadle.support.errors import LinAlgError
from treadle.tensor.methods.linear_algebra import FACTORISATIONS as _FACTORISATIONS

_FACTORISATIONS.update(qr=qr, svd=svd)

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "det", "eigh", "geqrf", "householder_product", "inv", "lstsq",
    "lu_factor_ex", "lu_solve", "lu_unpack", "matrix_exp", "norm", "ormqr", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd",
]  # fmt: skip
