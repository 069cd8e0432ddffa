"""Operators whose results have a size that depends on data. What to keep is chosen on the host."""

import numpy as np

from treadle import Tensor
from treadle.onnx.operators.axes import take
from treadle.onnx.registry import operator
from treadle.onnx.values import Array, Number, OnnxValue


@operator("NonZero")
def nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@operator("Compress")
def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    return take(x.flatten() if axis is None else x, axis or 0, np.flatnonzero(condition))


@operator("Unique")
def unique(x: OnnxValue, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Array, Array, Array]:
    values = x.array().astype(x.dtype.arithmetic.numpy)
    _, firsts, inverse, counts = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True, axis=axis
    )
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    kept = take(x.tensor.flatten() if axis is None else x.tensor, axis or 0, firsts[order])
    return kept, firsts[order], np.argsort(order)[inverse.ravel()], counts[order]


def _overlaps(lows: Array, highs: Array, best: int, others: Array) -> Array:
    """The intersection over the union of one box with each of `others`."""
    shared = (np.minimum(highs[best], highs[others]) - np.maximum(lows[best], lows[others])).clip(0).prod(-1)
    union = (highs[best] - lows[best]).prod() + (highs[others] - lows[others]).prod(-1) - shared
    return np.asarray(shared / np.where(union > 0, union, 1))


@operator("NonMaxSuppression")
def suppress(
    boxes: Array, scores: Array, most: int = 0, overlap: Number = 0, least_score: Number = -np.inf, *,
    center_point_box: int = 0,
) -> Array:  # fmt: skip
    first, second = boxes[..., :2], boxes[..., 2:]
    first, second = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    chosen: list[tuple[int, int, int]] = []
    for image, kind in np.ndindex(scores.shape[:2]):
        waiting = np.argsort(-scores[image, kind], kind="stable")
        waiting, limit = waiting[scores[image, kind, waiting] > least_score], len(chosen) + most
        while waiting.size and len(chosen) < limit:
            best, waiting = waiting[0], waiting[1:]
            chosen.append((image, kind, best))
            waiting = waiting[_overlaps(lows[image], highs[image], best, waiting) <= overlap]
    return np.array(chosen, np.int64).reshape(-1, 3)
