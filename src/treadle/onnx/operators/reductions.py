"""Reductions, and running totals."""

from collections.abc import Callable

from treadle import Tensor
from treadle.onnx.operators.axes import positive, take
from treadle.onnx.operators.integers import truncated_mean
from treadle.onnx.operators.widening import widened
from treadle.onnx.registry import operator
from treadle.onnx.sizes import sizes_of
from treadle.onnx.values import Ints

Reducer = Callable[[Tensor, Ints], Tensor]


def _extreme(x: Tensor, axes: Ints, is_maximum: bool) -> Tensor:
    """The maximum or minimum. That of no elements is the type's limit."""
    if any(x.shape[axis] == 0 for axis in axes):
        return x.sum(axes, True).full_like(x.dtype.min if is_maximum else x.dtype.max, x.dtype)
    return x.max(axes, True) if is_maximum else x.min(axes, True)


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_float else x.double()


def log_of_sum(terms: Tensor, axes: Ints) -> Tensor:
    """Terms of 1 are counted apart, so that a sum just above 1, as a confident softmax has, keeps its small terms."""
    is_one = terms == 1
    ones, rest = is_one.sum(axes, True), is_one.where(terms - 1, terms).sum(axes, True)
    return (ones == 1).where(rest.log1p(), (ones + rest).log())


REDUCERS: dict[str, Reducer] = {
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes, True),
    "ReduceMean": lambda x, axes: x.mean(axes, True) if x.dtype.is_float else truncated_mean(x, axes),
    "ReduceMax": lambda x, axes: _extreme(x, axes, is_maximum=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, is_maximum=False),
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: _real(x).square().sum(axes, True).sqrt(),
    "ReduceSumSquare": lambda x, axes: widened(x).square().sum(axes, True),
    "ReduceLogSum": lambda x, axes: log_of_sum(_real(x), axes),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, True),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes:
            axes = [] if noop_with_empty_axes else list(range(x.ndim))
        chosen = sorted({positive(axis, x.ndim) for axis in axes})
        result = reducer(x, chosen).cast(x.dtype)
        return result if keepdims else result.reshape([size for at, size in enumerate(x.shape) if at not in chosen])

    return reduce


for _name, _reducer in REDUCERS.items():
    operator(_name)(_reduction(_reducer))


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def search(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return sizes_of(x)[axis] - 1 - find(x.flip(axis), axis, bool(keepdims)).long()
        return find(x, axis, bool(keepdims)).long()

    return search


operator("ArgMax")(_position(Tensor.argmax))
operator("ArgMin")(_position(Tensor.argmin))


def _running(total: Callable[[Tensor, int], Tensor], identity: int) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = positive(axis, x.ndim)
        terms = x.flip(axis) if reverse else x
        if exclusive:
            widths = [(1, 0) if each == axis else (0, 0) for each in range(x.ndim)]
            terms = take(terms.pad(widths, value=identity), axis, slice(-1))
        totals = total(terms, axis).cast(x.dtype)
        return totals.flip(axis) if reverse else totals

    return accumulate


operator("CumSum")(_running(Tensor.cumsum, 0))
operator("CumProd")(_running(Tensor.cumprod, 1))


@operator("LogCumSumExp")
def log_running_sum(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)
