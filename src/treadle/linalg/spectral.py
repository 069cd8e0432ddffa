"""Eigenvalues of symmetric matrices, and singular values."""

from __future__ import annotations

from typing import NamedTuple

from treadle.linalg.condensing import bidiagonalise, tridiagonalise
from treadle.linalg.dividing import decompose
from treadle.linalg.householder import reflect, triangularise
from treadle.linalg.operands import on_floats, require_choice, square_matrices, with_constant_sides, with_gradient
from treadle.linalg.steps import Tensors, algorithm, binary_scale, identity, padded, places, sides
from treadle.tensor.tensor import Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _ratio(x: Tensor, gaps: Tensor) -> Tensor:
    """`x / gaps` off the diagonal. That is not finite where values are tied, whose vectors have no derivative."""
    return x / (places(gaps, -2) == places(gaps, -1)).where(1, gaps)


def _skew(x: Tensor) -> Tensor:
    return (x - x.mT) / 2


def _with_diagonal(matrix: Tensor, values: Tensor) -> Tensor:
    return (places(matrix, -2) == places(matrix, -1)).where(values.unsqueeze(-2), matrix)


class _Scaled(NamedTuple):
    matrix: Tensor
    """Divided by `scale`, or all zeros if it was not finite."""
    scale: Tensor
    spoiled: Tensor
    """NaN if the matrix was not finite, and otherwise 0. It is added to the vectors."""


def _scaled(matrix: Tensor) -> _Scaled:
    scale = binary_scale(matrix, -2, -1)
    return _Scaled(scale.isinf().where(0, matrix / scale), scale.squeeze(-1), scale * 0)


@algorithm
def _eigenpairs(matrix: Tensor) -> Tensors:
    """The values and the vectors. Only the lower triangle is read."""
    if not sides(matrix)[0]:
        return matrix.sum(-1), matrix
    symmetric, scale, spoiled = _scaled((places(matrix, -2) >= places(matrix, -1)).where(matrix, matrix.mT))
    main, above, packed, taus = tridiagonalise(symmetric)
    values, vectors = decompose(main, above, is_singular=False)
    return values * scale, reflect(vectors[..., 0, :, :], packed, taus, is_reversed=True).mT + spoiled


def _eigh_gradient(gradients: Tensors, results: Tensors, _: Tensor) -> Tensor:
    (of_values, of_vectors), (values, vectors) = gradients, results
    turns = _ratio(_skew(vectors.mT @ of_vectors), values.unsqueeze(-2) - values.unsqueeze(-1))
    return vectors @ _with_diagonal(turns, of_values) @ vectors.mT


def _values_gradient(gradient: Tensor, values: Tensor, matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The values' own rule divides by no gap, so a loss on the values alone has a gradient at ties too."""
    return (left * gradient.unsqueeze(-2)) @ right


@on_floats("A")
def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """`(eigenvalues, eigenvectors)` of a symmetric matrix: ascending values, and orthonormal columns of any sign.

    Only the lower triangle is read, or the upper one if `UPLO` is "U".
    """
    A = square_matrices("eigh", A)
    require_choice("eigh", "UPLO", UPLO, "L", "U", "l", "u")
    values, vectors = with_gradient(_eigh_gradient, _eigenpairs(A if UPLO in "Ll" else A.mT), A)
    return Eigh(with_gradient(_values_gradient, values, A, vectors, vectors.mT), vectors)


@algorithm
def _singular_triples(matrix: Tensor, is_full: bool) -> Tensors:
    """U, S and Vh of a matrix that is not wide. A tall one is first reduced to the R of its QR factors."""
    rows, columns = sides(matrix)
    width = rows if is_full else columns
    if not columns:
        return identity(matrix, rows, width), matrix.sum(-2), identity(matrix, 0, 0)
    matrix, scale, spoiled = _scaled(matrix)
    if rows > columns:
        outer, outer_taus = triangularise(matrix)
        matrix = outer[..., :columns].mT.triu()
    main, above, packed, taus = bidiagonalise(matrix)
    values, vectors = decompose(main, above, is_singular=True)
    vectors = reflect(vectors.flip(-2), packed, taus, is_reversed=True)
    right, left = vectors[..., 0, :, :], vectors[..., 1, :, :]
    if rows > columns:
        left = padded(left, width, rows)
        left = (places(left, -2) < columns).where(left, identity(left, width, rows))
        left = reflect(left, outer, outer_taus, is_reversed=True)
    return left.mT + spoiled, values.flip(-1) * scale, right + spoiled


def _svd_gradient(gradients: Tensors, results: Tensors, _: Tensor) -> Tensor:
    """For the reduced factors of a matrix that is not wide."""
    (of_left, of_values, of_right), (left, values, right) = gradients, results
    across, down = values.unsqueeze(-2), values.unsqueeze(-1)
    within = left.mT @ of_left
    left_turns, right_turns = _skew(within), _skew(right @ of_right.mT)
    turns = _ratio(left_turns + right_turns, across - down) + _ratio(left_turns - right_turns, across + down)
    total = left @ _with_diagonal(turns, of_values)
    if sides(left)[0] > sides(left)[1]:
        total = total + (of_left - left @ within) / across
    return total @ right


@on_floats("A")
def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """`(U, S, Vh)`, where `S` descends and `U @ diag(S) @ Vh = A`. The signs of the vectors are arbitrary.

    `U` and `Vh` are square with `full_matrices`. The vectors that this adds have no gradient.
    """
    A = with_constant_sides("svd", A)
    rows, columns = sides(A)
    if rows < columns:
        right, values, left = svd(A.mT, full_matrices)
        return SVD(left.mT, values, right.mT)
    basis, values, right = _singular_triples(A, bool(full_matrices))
    reduced: Tensors = basis[..., :columns], values, right
    left, values, right = with_gradient(_svd_gradient, reduced, A)
    values = with_gradient(_values_gradient, values, A, left, right)
    if sides(basis)[1] > columns:
        left = left.cat(basis[..., columns:], dim=-1)
    return SVD(left, values, right)
