"""Element types, their promotion, and constants."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from treadle.ir.dimensions import fits_below
from treadle.ir.index import Index
from treadle.support.caching import cached_property
from treadle.support.errors import DTypeError
from treadle.support.interning import Interned
from treadle.support.origins import users_method

Number: TypeAlias = bool | int | float
_EXACT_IN_EVERY_FLOAT = 256
"""Integers up to this need no rounding, even in the 8 significant bits of bfloat16."""


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tensor's elements. There is one object for each, in `dtypes`."""

    name: str
    kind: Literal["bool", "unsigned", "signed", "float", "complex"]
    itemsize: int

    def __repr__(self) -> str:
        return f"dtypes.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return to_dtype, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name != "bfloat16":
            return np.dtype(self.name)
        import ml_dtypes  # Slow to import, and most programs never need it.

        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]

    @property
    def bits(self) -> int:
        """The width of one element."""
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        """Whether it is a float of any width."""
        return self.kind == "float"

    @cached_property
    def is_complex(self) -> bool:
        """Whether it is complex64 or complex128. Neither is a float."""
        return self.kind == "complex"

    @cached_property
    def is_inexact(self) -> bool:
        """Whether it is a float or complex, and so can have a gradient."""
        return self.is_float or self.is_complex

    @cached_property
    def real(self) -> DType:
        """The type of the two parts of a complex one. Any other is its own."""
        return to_dtype(f"float{self.bits // 2}") if self.is_complex else self

    @cached_property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer. bool is neither."""
        return self.kind in ("signed", "unsigned")

    @cached_property
    def min(self) -> Number:
        """The least value; minus infinity for floats."""
        require_real(self, "min")
        return {"bool": False, "unsigned": 0, "signed": -(1 << self.bits - 1), "float": -math.inf}[self.kind]

    @cached_property
    def max(self) -> Number:
        """The greatest value; infinity for floats."""
        require_real(self, "max")
        largest = (1 << self.bits) - 1
        return {"bool": True, "unsigned": largest, "signed": largest >> 1, "float": math.inf}[self.kind]

    @cached_property
    def arithmetic(self) -> DType:
        """The type that arithmetic on this one is carried out in: float32 for the 16-bit floats."""
        return dtypes.float32 if self.is_float and self.itemsize == 2 else self

    def convert(self, value: Number) -> Number:
        """The Python number that `value` becomes in this type: rounded for floats, wrapped for integers."""
        if self.is_complex:
            return self.real.convert(value)
        if self.kind == "bool":
            return bool(value)
        if self.is_integer:
            return (int(value) - int(self.min)) % (1 << self.bits) + int(self.min)
        if abs(value) <= _EXACT_IN_EVERY_FLOAT and value == int(value):
            return float(value)
        with np.errstate(over="ignore"):
            return float(self.numpy.type(float(value)))


class dtypes:
    """The element types. `dtypes.all` lists the real ones, and `dtypes.all_complex` the others."""

    bool = DType("bool", "bool", 1)
    int8 = DType("int8", "signed", 1)
    int16 = DType("int16", "signed", 2)
    int32 = DType("int32", "signed", 4)
    int64 = DType("int64", "signed", 8)
    uint8 = DType("uint8", "unsigned", 1)
    uint16 = DType("uint16", "unsigned", 2)
    uint32 = DType("uint32", "unsigned", 4)
    uint64 = DType("uint64", "unsigned", 8)
    float16 = DType("float16", "float", 2)
    bfloat16 = DType("bfloat16", "float", 2)
    float32 = DType("float32", "float", 4)
    float64 = DType("float64", "float", 8)
    all = (bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64)
    complex64 = DType("complex64", "complex", 8)
    complex128 = DType("complex128", "complex", 16)
    all_complex = (complex64, complex128)

    short = int16
    int = default_int = int32
    long = int64
    half = float16
    float = default_float = float32
    double = float64
    complex = cfloat = complex64
    cdouble = complex128

    @staticmethod
    def is_float(dtype: DType) -> builtins.bool:
        """The same as `dtype.is_float`."""
        return dtype.is_float

    @staticmethod
    def is_int(dtype: DType) -> builtins.bool:
        """The same as `dtype.is_integer`."""
        return dtype.is_integer


_BY_NAME = {name: value for name, value in vars(dtypes).items() if isinstance(value, DType)}
ALL_DTYPES = dtypes.all
DTypeLike: TypeAlias = DType | str | type | np.dtype[Any]


def to_dtype(dtype: DTypeLike) -> DType:
    """The dtype that a name, a Python type or a NumPy type stands for."""
    if isinstance(dtype, DType):
        return dtype
    name: object = dtype
    if isinstance(dtype, np.dtype):
        name = dtype.name
    elif isinstance(dtype, type):
        name = dtype.__name__
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        names = ", ".join(map(str, (*ALL_DTYPES, *dtypes.all_complex)))
        raise DTypeError(f"unsupported dtype {dtype!r}: expected one of {names}.")
    return _BY_NAME[name.lower()]


def require_real(dtype: DType, name: str) -> None:
    """Raises for a complex dtype. The error names the method that the user called, or else `name`."""
    if dtype.is_complex:
        raise DTypeError(
            f"{users_method() or name} needs real numbers, got {dtype}. Choose them with .real, .imag or .abs()."
        )


# JAX's lattice: each type, and the types directly above it.
_ABOVE = {
    dtypes.bool: (dtypes.uint8, dtypes.int8),
    dtypes.uint8: (dtypes.uint16, dtypes.int16),
    dtypes.uint16: (dtypes.uint32, dtypes.int32),
    dtypes.uint32: (dtypes.uint64, dtypes.int64),
    dtypes.uint64: (dtypes.float16, dtypes.bfloat16),
    dtypes.int8: (dtypes.int16,),
    dtypes.int16: (dtypes.int32,),
    dtypes.int32: (dtypes.int64,),
    dtypes.int64: (dtypes.float16, dtypes.bfloat16),
    dtypes.float16: (dtypes.float32,),
    dtypes.bfloat16: (dtypes.float32,),
    dtypes.float32: (dtypes.float64, dtypes.complex64),
    dtypes.float64: (dtypes.complex128,),
    dtypes.complex64: (dtypes.complex128,),
    dtypes.complex128: (),
}


@functools.cache
def _upper_bounds(dtype: DType) -> frozenset[DType]:
    return frozenset([dtype]).union(*map(_upper_bounds, _ABOVE[dtype]))


@functools.cache
def promote(first: DType, second: DType) -> DType:
    """The least type above both. uint64 and a signed integer meet at the default float."""
    common = _upper_bounds(first) & _upper_bounds(second)
    return next((dtype for dtype in common if _upper_bounds(dtype) == common), dtypes.default_float)


def complex_type(dtype: DType) -> DType:
    """The least complex type that holds the values of `dtype`."""
    return promote(dtype, dtypes.complex64)


def dtype_of_number(number: complex) -> DType:
    if isinstance(number, complex):
        return dtypes.complex64
    if isinstance(number, bool):
        return dtypes.bool
    return dtypes.default_int if isinstance(number, int) else dtypes.default_float


def index_dtype(largest: Index) -> DType:
    """Indices are int32 while they fit."""
    return dtypes.int32 if fits_below(largest, int(dtypes.int32.max)) else dtypes.int64


def unsigned_of(dtype: DType) -> DType:
    """The unsigned integer of the same width."""
    return to_dtype(f"uint{dtype.bits}")


_KIND_RANKS = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2, "complex": 3}


def kind_rank(dtype: DType) -> int:
    """Orders bool below integers below floats below complex numbers."""
    return _KIND_RANKS[dtype.kind]


@dataclass(frozen=True, eq=False)
class Constant(metaclass=Interned):
    """A number of some dtype, kept as text, which tells 0.0 from -0.0 and makes NaN equal to itself.

    A constant of a complex dtype lies on the real axis.
    """

    text: str
    dtype: DType

    @staticmethod
    def of(value: Number, dtype: DType) -> Constant:
        if type(value) in (int, float) and value != 0:  # The cache would take -0.0 for 0.0.
            return Constant._of_nonzero(value, dtype)
        return Constant(repr(dtype.convert(value)), dtype)

    @staticmethod
    @functools.lru_cache(1024, typed=True)
    def _of_nonzero(value: Number, dtype: DType) -> Constant:
        return Constant(repr(dtype.convert(value)), dtype)

    @cached_property
    def value(self) -> Number:
        if self.dtype.is_inexact:
            return float(self.text)
        return int(self.text) if self.dtype.is_integer else self.text == "True"

    def __repr__(self) -> str:
        return self.text
