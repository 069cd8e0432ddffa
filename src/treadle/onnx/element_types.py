"""Internal: ONNX's element types, as Treadle's dtypes and as the 4-bit types that have none."""

from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import onnx

from treadle import DType, dtypes
from treadle.onnx.errors import UnsupportedError

DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype for dtype in dtypes.all}
"""By ONNX's number for each type."""
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def dtype_of(number: int) -> DType:
    if number not in DTYPES:
        is_named = number in onnx.TensorProto.DataType.values()
        raise UnsupportedError(f"the type {onnx.TensorProto.DataType.Name(number).lower() if is_named else number}")
    return DTYPES[number]


class FourBitType(NamedTuple):
    """No tensor has such a type, so its values are held as int32, and their `OnnxValue` remembers it."""

    numpy: Any
    min: int
    max: int


ElementType: TypeAlias = DType | FourBitType
FOUR_BIT_TYPES: dict[int, FourBitType] = {
    onnx.TensorProto.INT4: FourBitType(ml_dtypes.int4, -8, 7),
    onnx.TensorProto.UINT4: FourBitType(ml_dtypes.uint4, 0, 15),
}


def element_type_of(number: int) -> ElementType:
    return FOUR_BIT_TYPES.get(number) or dtype_of(number)


def four_bit_type_of(array: np.ndarray[Any, Any]) -> FourBitType | None:
    return next((kind for kind in FOUR_BIT_TYPES.values() if array.dtype == kind.numpy), None)
