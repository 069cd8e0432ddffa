"""Constants, ranges and random numbers."""

import numpy as np

from treadle import ArgumentError, DType, Tensor, dtypes
from treadle.onnx.errors import UnsupportedError
from treadle.onnx.operators.axes import along, positive
from treadle.onnx.registry import operator
from treadle.onnx.sizes import Size, Sizes, are_fixed, is_whole, whole
from treadle.onnx.values import Ints, Number, OnnxValue, size_in


@operator("Constant", is_structural=True)
def constant(
    *, value: OnnxValue | None = None, sparse_value: OnnxValue | None = None, value_int: int | None = None,
    value_ints: Ints | None = None, value_float: float | None = None, value_floats: list[float] | None = None,
) -> OnnxValue:  # fmt: skip
    if value is not None:
        return value
    plain = [(value_int, np.int64), (value_ints, np.int64), (value_float, np.float32), (value_floats, np.float32)]
    numbers = [OnnxValue(known=np.array(each, dtype)) for each, dtype in plain if each is not None]
    (given,) = filter(None, [sparse_value, *numbers])
    return given


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: OnnxValue | None = None) -> Tensor:
    return Tensor.zeros(shape) if value is None else Tensor.full(shape, value.array().item(), value.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (Tensor.arange(rows).unsqueeze(1) + k == Tensor.arange(columns)).cast(dtype or x.dtype)


@operator("Range")
def progression(start: OnnxValue, limit: OnnxValue, delta: OnnxValue, *, stash_type: int = 1) -> Tensor:
    bounds, dtype = (start, limit, delta), start.dtype
    if not (dtype.is_float and any(each.is_data for each in bounds)):
        first, end, step = (each.read().objects.item() for each in bounds)
        if are_fixed(first, end, step):
            return Tensor.arange(first, end, step, dtype=dtype)
        if all(map(is_whole, (first, end, step))):
            return Tensor.arange(whole(first), whole(end), int(step), dtype="int64").cast(dtype)
    first, end, step = (each.tensor.reshape(()).double() for each in bounds)
    steps = ((end - first) / step).ceil()
    count = size_in(steps.isfinite().where(steps.maximum(0), -1).long())
    if count < 0:
        raise ArgumentError("it needs finite bounds, and a step that is not 0.")
    return (Tensor.arange(count, dtype="int64").double() * step + first).cast(dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Size, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, classes = positive(axis, indices.ndim + 1), indices.long()
    classes = (classes < 0).where(classes + depth, classes).unsqueeze(axis)
    return (classes == along(Tensor.arange(depth), axis, classes.ndim)).where(values[1], values[0])


@operator("RandomUniform", is_random=True)
def uniform(*, shape: Ints, dtype: DType = dtypes.float32, low: float = 0.0, high: float = 1.0) -> Tensor:
    return Tensor.uniform(shape, low=low, high=high, dtype=dtype)


@operator("RandomUniformLike", is_random=True)
def uniform_like(x: Tensor, *, dtype: DType | None = None, low: float = 0.0, high: float = 1.0) -> Tensor:
    return Tensor.uniform(x.shape, low=low, high=high, dtype=dtype or x.dtype)


@operator("RandomNormal", is_random=True)
def normal(*, shape: Ints, dtype: DType = dtypes.float32, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return Tensor.normal(shape, mean=mean, std=scale, dtype=dtype)


@operator("RandomNormalLike", is_random=True)
def normal_like(x: Tensor, *, dtype: DType | None = None, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return Tensor.normal(x.shape, mean=mean, std=scale, dtype=dtype or x.dtype)


@operator("Multinomial", is_random=True)
def multinomial(logits: Tensor, *, dtype: DType = dtypes.int32, sample_size: int = 1) -> Tensor:
    return logits.softmax(-1).multinomial(sample_size, replacement=True).cast(dtype)


@operator("Dropout", is_random=True)
def dropout(
    x: Tensor, ratio: Number = 0.5, training_mode: int = 0, *, seed: int | None = None, opset: int
) -> tuple[Tensor, ...]:
    if not (training_mode and ratio):
        return x, x.ones_like(dtypes.bool if opset >= 10 else x.dtype)
    if seed is not None:
        raise UnsupportedError("a seed of the node's own is not supported. Remove it, and call Tensor.manual_seed.")
    is_kept = Tensor.rand(x.shape) >= ratio
    return is_kept.where(x / (1 - ratio), 0), is_kept
