"""Internal: divide and conquer, for the eigenvalues of a tridiagonal matrix and singular values of a bidiagonal one.

The matrix is cut into blocks of one column. Then neighbouring blocks are merged in pairs, level by level, and each
merge is a change of rank one (`secular.py`). All the merges of a level are done together under a mask, so one loop
serves every level. The first levels work on small tiles along the diagonal, outside which the mask would be false.

For singular values, a block leaves out its last row, which is what joins it to the next. So every block but the last
has a null vector, marked by the value NULL, and the left vector in its place is that of the row that was left out.
"""

from __future__ import annotations

import functools

from treadle.ir.dtype import DType, dtypes
from treadle.ir.index import Index
from treadle.linalg.secular import NUDGE, Poles, Roots, roots
from treadle.linalg.steps import Tensors, binary_scale, epsilon, identity, iterate, places, sides, taken
from treadle.tensor.tensor import Tensor

TILE_LEVELS = 5
TILE = 1 << TILE_LEVELS
FEWEST_TILES = 3
"""With fewer, the tiles save less than their kernels take to compile."""
NULL = -1.0
"""Marks a null vector. It is below every singular value, so it is sorted first."""
PADDING = 16.0
"""What the diagonal is padded with. It is above every value of a scaled matrix, so it is sorted last."""
NEGLIGIBLE = NUDGE * 2.0**20
"""More than all nudges together. A smaller value was 0 before them."""


def _ascending(values: Tensor, is_in_block: Tensor, starts: Tensor) -> Tensor:
    """A column of the positions that sort each block, by counting. Equal values keep their order."""
    row, column = places(is_in_block, -2), places(is_in_block, -1)
    own = values.mT
    goes_before = is_in_block & ((values < own) | ((values == own) & (column < row)))
    ranks = (starts + goes_before.cast(dtypes.int32).sum(-1, keepdim=True)).contiguous()
    return (ranks.mT == row).where(column, 0).max(-1, keepdim=True).contiguous()


def _left_vectors(found: Roots, poles: Poles, positions: Tensor, is_in_block: Tensor, stays_null: Tensor) -> Tensor:
    """The merged block times its right vectors. The first null vector's place holds the row that joins the halves."""
    columns = positions.mT
    vectors = (columns == 0).where(-found.shifts, found.vectors * (poles.values + poles.offsets))
    # The second null vector's place holds the last row, which passes to the null vector that remains.
    is_passed = stays_null | (stays_null.mT.roll(1, -1) & (columns == 1))
    return is_in_block.where(is_passed.where((stays_null & (columns == 1)).cast(vectors.dtype), vectors), 0)


def _merge(joints: Tensors, first: int, level: Index, values: Tensor, vectors: Tensor) -> Tensors:
    """Merges blocks of `first << level` columns. `values` is a row, and `vectors` has rows for each of its sides.

    The joint after column i is the vector with the two `joints`[i] at i and i + 1.
    """
    size, is_singular = int(values.shape[-1]), vectors.shape[-3] == 2
    row = places(values.expand(*values.shape[:-2], size, size), -2).cast(dtypes.int32)
    half = row.full_like(first) << level
    starts = (row & -(2 * half)).contiguous()
    positions, is_in_block = row - starts, starts == starts.mT
    is_last, has_partner = (positions == 2 * half - 1) | (row == size - 1), starts + half < size

    order = _ascending(values, is_in_block, starts)
    values = taken(values, -1, order.mT).contiguous()
    vectors = taken(vectors, -2, order.unsqueeze(-3)).contiguous()
    middle, right = (starts + half).minimum(size - 1), vectors[..., 0, :, :]
    before, after = (taken(each, -2, middle - 1) for each in joints)
    z = before * taken(right, -1, middle - 1).double() + after * taken(right, -1, middle).double()
    z = has_partner.where(z, 0).mT

    offsets = positions.mT.double() * NUDGE
    if is_singular:
        is_null = values == NULL
        stays_null = (is_null.roll(-1, -1).mT & (positions == 0) & has_partner).contiguous()
        # Two null vectors stay so close that the root between them is null to any precision.
        values, offsets = is_null.where(0, values), is_null.where(offsets * NUDGE**3, offsets)
    poles = Poles(values.contiguous(), offsets.contiguous(), is_singular)
    found = roots(poles, z, is_in_block, is_last, max(epsilon(vectors) / 2, 4 * epsilon(values)))

    origins, changes = found.origins, [found.vectors]
    if is_singular:
        values = stays_null.where(NULL, ((origins.values + origins.offsets).square() + found.shifts).sqrt())
        changes.append(_left_vectors(found, poles, positions, is_in_block, stays_null))
    else:
        values = origins.values + (origins.offsets + found.shifts)
    unchanged, least = identity(right, size, size), epsilon(vectors) ** 2
    mixtures = [
        has_partner.where(_flushed(each * each.square().sum(-1, keepdim=True).rsqrt(), least, right.dtype), unchanged)
        for each in changes
    ]
    return values.mT, _flushed(Tensor.stack(*mixtures, dim=-3).contiguous() @ vectors, least, right.dtype)


def _flushed(x: Tensor, least: float, dtype: DType) -> Tensor:
    """`x` as `dtype`, with 0 for what is smaller than `least`. Products of those would be subnormal, which is slow."""
    return (x.abs() < least).where(0, x).cast(dtype)


def _decomposed(leaves: Tensor, signs: Tensor, before: Tensor, after: Tensor, dtype: DType) -> Tensors:
    """Merges blocks of one column, whose values are `leaves`, into one block.

    `signs` has their vectors, in a row for each side. `before` and `after` are the joints, as vectors like `leaves`.
    """
    batch, (count, size) = signs.shape[:-2], sides(signs)
    first = 1
    if size >= FEWEST_TILES * TILE:
        tiles, first = size // TILE, TILE
        values = leaves.reshape(*batch, tiles, 1, TILE)
        joints = tuple(each.reshape(*batch, tiles, TILE, 1) for each in (before, after))
        columns = signs.reshape(*batch, count, tiles, 1, TILE).transpose(-3, -4).cast(dtype)
        merge = functools.partial(_merge, joints, 1)
        leaves, tiled = iterate(TILE_LEVELS, merge, values, identity(columns, TILE, TILE) * columns)
        rows = tiled.transpose(-3, -4).unsqueeze(-2).expand(*batch, count, tiles, TILE, tiles, TILE)
        vectors = (places(rows, -4) == places(rows, -2)).where(rows, 0).reshape(*batch, count, size, size)
    else:
        columns = signs.unsqueeze(-2).cast(dtype)
        vectors = identity(columns, size, size) * columns
    merge = functools.partial(_merge, (before.unsqueeze(-1), after.unsqueeze(-1)), first)
    return iterate(((size - 1) // first).bit_length(), merge, leaves.reshape(*batch, 1, size), vectors)


def decompose(main: Tensor, above: Tensor, is_singular: bool) -> Tensors:
    """The ascending values of the matrix with these diagonals, and its vectors as rows.

    Those have a third axis from the end: for eigenvectors of size 1, and otherwise for the right and the left ones.
    """
    dtype, size = main.dtype, int(main.shape[-1])
    spare = -size % TILE if size > (FEWEST_TILES - 1) * TILE else 0
    above = above.pad((0, 1)).double()
    scale = binary_scale(main.double().abs().maximum(above.abs()), -1)
    main, above = (main.double() / scale).pad((0, spare), value=PADDING), (above / scale).pad((0, spare))
    main, above = main.contiguous(), above.contiguous()
    if is_singular:
        is_end = places(main, -1) == size + spare - 1
        signs = main.ones_like().stack((is_end & (main < 0)).where(-1, main.ones_like()), dim=-2)
        values, vectors = _decomposed(is_end.where(main.abs(), NULL), signs, main, above, dtype)
    else:
        leaves, before = main - above.abs() - above.abs().roll(1, -1), above.abs().sqrt()
        values, vectors = _decomposed(leaves, main.ones_like().unsqueeze(-2), before, before.copysign(above), dtype)
    values = values[..., 0, :size]
    return (_flushed(values, NEGLIGIBLE, values.dtype) * scale).cast(dtype), vectors[..., :size, :size]
