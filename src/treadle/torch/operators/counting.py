"""Distinct values and histograms."""

import math
from collections.abc import Sequence

from treadle import Tensor
from treadle.torch.operators.operands import widened
from treadle.torch.registry import Size, operator


def _as_asked(found: Sequence[Tensor], has_inverse: bool, has_counts: bool, dim: int | None = None) -> list[Tensor]:
    """As in PyTorch, an inverse or counts that were not asked for are empty, except along an axis on a CPU."""
    values, inverse, counts = found
    if dim is not None and not str(values.device).startswith("CUDA"):
        return [values, inverse, counts]
    return [values, inverse if has_inverse else counts[:0], counts if has_counts else counts[:0]]


@operator("_unique2")
def unique(x: Tensor, sort: bool = True, has_inverse: bool = False, has_counts: bool = False) -> list[Tensor]:
    return _as_asked(x.unique(return_inverse=True, return_counts=True), has_inverse, has_counts)


operator("_unique")(lambda *arguments: unique(*arguments)[:2])


@operator("unique_dim")
def unique_slices(
    x: Tensor, dim: int, sort: bool = True, has_inverse: bool = False, has_counts: bool = False
) -> list[Tensor]:
    return _as_asked(x.unique(return_inverse=True, return_counts=True, dim=dim), has_inverse, has_counts, dim)


# PyTorch traces a result of the wrong rank for a negative `dim`.
@operator("unique_consecutive", when=lambda x, inverse=False, counts=False, dim=None: dim is None or dim >= 0)
def unique_consecutive(
    x: Tensor, has_inverse: bool = False, has_counts: bool = False, dim: int | None = None
) -> list[Tensor]:
    source, axis = (x.flatten(), 0) if dim is None else (x, dim)
    rows = source.transpose(0, axis)
    differs = (rows != rows.roll(1, 0)).any(tuple(range(1, rows.ndim)))
    is_first = differs | ~Tensor.arange(rows.shape[0], device=x.device).bool()
    firsts, runs = is_first.nonzero()[:, 0], is_first.cumsum() - 1
    counts = firsts.zeros_like().index_add(0, runs, runs.ones_like())
    found = source.index_select(axis, firsts), runs.reshape(x.shape) if dim is None else runs, counts
    return _as_asked(found, has_inverse, has_counts, dim)


operator("bincount")(Tensor.bincount)


def _range(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The range of a histogram: the `given` one, or else that of the data. A single point gets a margin."""
    if given is None and x.numel() != 0:
        low, high = x.min(), x.max()
    else:
        low, high = (Tensor.full((), each, x.dtype, x.device) for each in given or (0, 1))
    return (low == high).where(low - margin, low), (low == high).where(high + margin, high)


def _tally(
    bins: Tensor, is_counted: Tensor, count: Size, weights: Tensor | None, is_valid: Tensor | None = None
) -> Tensor:
    """A spare bin takes what is not counted. Where PyTorch would refuse the range, the bin is an index out of range."""
    places = is_counted.where(bins.minimum(count - 1), count).flatten()
    if is_valid is not None:
        places = is_valid.where(places, count + 1)
    terms = places.ones_like() if weights is None else widened(weights).flatten()
    return Tensor.zeros(count + 1, dtype=terms.dtype, device=terms.device).index_add(0, places, terms)[:count]


@operator("histc")
def even_histogram(x: Tensor, bins: int = 100, least: float = 0, most: float = 0) -> Tensor:
    x = widened(x) if x.dtype.is_float else x.double()
    low, high = _range(x, None if least == most and x.numel() != 0 else (least, most), 1)
    places = ((x - low) * bins / (high - low)).long()
    return _tally(places, (x >= low) & (x <= high), bins, None, low.isfinite() & high.isfinite() & (low < high))


@operator("_histogramdd_from_bin_tensors")
def joint_histogram(
    points: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    counts = [each.shape[0] - 1 for each in edges]
    bins, is_inside, volumes = (Tensor.full((), each, device=points.device) for each in (0, True, 1))
    for x, own, count in zip(points.unbind(-1), edges, counts):
        bins = bins.long() * count + (own.searchsorted(x, right=True) - 1).minimum(count - 1)
        is_inside = is_inside & (x >= own[0]) & (x <= own[-1])
        volumes = volumes.unsqueeze(-1) * (own[1:] - own[:-1])
    totals = _tally(bins, is_inside, math.prod(counts), weight).reshape(counts).cast(points.dtype.arithmetic)
    return totals / totals.sum() / volumes if density else totals


@operator("histogram.bins_tensor")
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    return joint_histogram(x.unsqueeze(-1), [edges], weight=weight, density=density), edges


def _even_edges(x: Tensor, count: int, given: Sequence[float] | None) -> Tensor:
    """Edges that are not finite, which PyTorch refuses, are an index out of range."""
    low, high = _range(x, given, 0.5)
    numbers = Tensor.arange(count + 1, device=x.device)
    step = (high - low) / count
    edges = (numbers < (count + 1) // 2).where(low + step * numbers, high - step * (count - numbers))
    return edges[step.isfinite().where(numbers, count + 1)]


@operator("histogram.bin_ct")
def histogram_of_count(
    x: Tensor, bins: int = 100, *, range: Sequence[float] | None = None, weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return histogram(x, _even_edges(x, bins, range), weight=weight, density=density)


@operator("_histogramdd_bin_edges")
def joint_edges(
    points: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: object
) -> list[Tensor]:
    return [
        _even_edges(points[..., axis], count, range and range[2 * axis : 2 * axis + 2])
        for axis, count in enumerate(bins)
    ]


@operator("_histogramdd_from_bin_cts")
def joint_histogram_of_counts(
    points: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:  # fmt: skip
    return joint_histogram(points, joint_edges(points, bins, range=range), weight=weight, density=density)
