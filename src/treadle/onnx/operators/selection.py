"""Operators whose results have a size that depends on data."""

import math

import numpy as np

import treadle as td
from treadle import Index, Tensor
from treadle.onnx.operators.axes import positive, take
from treadle.onnx.registry import operator
from treadle.onnx.traversal import current_traversal
from treadle.onnx.values import OnnxValue


def _nonzero(x: OnnxValue) -> OnnxValue:
    if x.known is not None:
        return OnnxValue(known=np.argwhere(x.array()).T.astype(np.int64))
    return OnnxValue(x.tensor.nonzero().transpose().long())


@operator("NonZero", is_structural=True)
def nonzero(x: OnnxValue) -> OnnxValue:
    """PyTorch exports one for each use of a mask. They share a result, and so its size."""
    found = current_traversal().nonzeros
    if x not in found:
        found[x] = _nonzero(x)
    return found[x]


@operator("Compress")
def compress(x: Tensor, condition: OnnxValue, *, axis: int | None = None) -> Tensor:
    return take(x.flatten() if axis is None else x, axis or 0, _nonzero(condition).tensor.flatten())


def _firsts(groups: Tensor, positions: Tensor, count: Index) -> Tensor:
    """For each of `count` groups, the least of its members' `positions`."""
    return Tensor.full((count,), positions.numel(), "int64").scatter_reduce(0, groups, positions, "amin")


@operator("Unique", is_structural=True)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[OnnxValue, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, positive(axis, x.ndim))
    kept, inverse, counts = x.unique(return_inverse=True, return_counts=True, dim=axis if x.ndim > 1 else None)
    firsts = _firsts(inverse, Tensor.arange(x.shape[axis], dtype="int64"), kept.shape[axis])
    if not sorted:
        order = firsts.argsort()
        kept, firsts, inverse, counts = take(kept, axis, order), firsts[order], order.argsort()[inverse], counts[order]
    return OnnxValue(kept), *(OnnxValue(each.long()) for each in (firsts, inverse, counts))


def _overlaps(lows: Tensor, highs: Tensor, others: Tensor) -> Tensor:
    """The intersection over the union of each box with the one at its entry of `others`."""
    shared = (highs.minimum(highs[others]) - lows.maximum(lows[others])).maximum(0).prod(-1)
    areas = (highs - lows).prod(-1)
    union = areas[others] + areas - shared
    return shared / (union > 0).where(union, 1)


def _groups(rows: Tensor, scores: Tensor) -> Tensor:
    """One number for each pair of an image and a class, from `rows` of (image, class, box)."""
    return rows[:, 0] * scores.shape[1] + rows[:, 1]


def _corners(boxes: Tensor, is_centred: bool) -> tuple[Tensor, Tensor]:
    """The least and the greatest coordinates of boxes that are two opposite corners, or a centre and a size."""
    first, second = boxes.chunk(2, 1)
    if is_centred:
        first, second = first - second / 2, first + second / 2
    return first.minimum(second), first.maximum(second)


@operator("NonMaxSuppression", is_structural=True)
def suppress(
    boxes: Tensor, scores: Tensor, most: Tensor | None = None, overlap: Tensor | None = None,
    least_score: Tensor | None = None, *, center_point_box: int = 0,
) -> OnnxValue:  # fmt: skip
    """Candidates are sorted by image, class and falling score. A round keeps the best one left in each class."""
    rows = (scores > (-math.inf if least_score is None else least_score.reshape(()))).nonzero().long()
    if most is None or rows.shape[0] == 0:
        return OnnxValue(known=np.zeros((0, 3), np.int64))
    rows = rows[scores.detach()[rows[:, 0], rows[:, 1], rows[:, 2]].argsort(descending=True)]
    rows = rows[_groups(rows, scores).argsort()]
    groups, positions = _groups(rows, scores), Tensor.arange(rows.shape[0], dtype="int64")
    lows, highs = _corners(boxes.detach()[rows[:, 0], rows[:, 2]], bool(center_point_box))
    rounds, limit = most.reshape(()), 0 if overlap is None else overlap.detach().reshape(())

    def goes_on(state: list[Tensor]) -> Tensor:
        done, is_waiting, _ = state
        return (done < rounds) & is_waiting.any()

    def keep_best(state: list[Tensor]) -> list[Tensor]:
        done, is_waiting, is_kept = state
        last = rows.shape[0] - 1
        best = _firsts(groups, is_waiting.where(positions, last), scores.shape[0] * scores.shape[1])[groups]
        is_best = is_waiting & (positions == best)
        return [done + 1, is_waiting & ~is_best & (_overlaps(lows, highs, best) <= limit), is_kept | is_best]

    start = [rounds.zeros_like(), positions.ones_like("bool"), positions.zeros_like("bool")]
    _, _, is_kept = td.while_loop(goes_on, keep_best, start, rows.shape[0])
    return OnnxValue(rows[is_kept])
