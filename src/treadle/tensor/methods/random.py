"""Random tensors. Each element is a hash of the seed, the number of the draw and the element's position."""

from __future__ import annotations

import math
import secrets
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle.ir.dtype import DType, DTypeLike, dtypes
from treadle.ir.index import Index, Shape, product
from treadle.ir.ops import Op
from treadle.lazy.cell import active_trace
from treadle.lazy.trace import require
from treadle.lazy.transaction import bookkeeping
from treadle.lazy.value import Value
from treadle.support.errors import ArgumentError, DTypeError, ShapeError
from treadle.tensor.arguments import Sizes, dtype_or, to_index, to_integer, to_shape
from treadle.tensor.base import TensorBase
from treadle.tensor.data import value_from_data
from treadle.tensor.device import DeviceLike, resolve_device
from treadle.tensor.operands import require_fit

if TYPE_CHECKING:
    from treadle.tensor.tensor import Tensor

Words: TypeAlias = Any
"""A tensor or an array of uint64."""

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
"""SplitMix64's increment: 2^64 over the golden ratio (Steele, Lea and Flood, 2014)."""

_SIGNIFICANT_BITS = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def _state_value(seed: int, draws: int) -> Value:
    return value_from_data(np.array([seed, draws], np.uint64), None, "CPU")


seed_and_draws = TensorBase._of(_state_value(secrets.randbits(64), 0))
"""The seed and the number of draws so far. As a tensor, it is captured and advanced by jit like any other state."""


def set_state(seed: int, draws: int) -> None:
    if active_trace.get() is None:
        with bookkeeping:
            seed_and_draws._cell.set(_state_value(seed, draws))
    else:
        seed_and_draws._write(_state_value(seed, draws))


def _mixed(word: Words) -> Words:
    """SplitMix64's output function: a bijection of 64-bit words in which each bit affects every other."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


def _key(seed: Words, draws: Words) -> Words:
    return _mixed(_mixed(seed + GOLDEN_GAMMA) + draws * GOLDEN_GAMMA)


def _take_state() -> tuple[int, int]:
    """The seed and the number of one draw. The state advances on the host, so that no chain of pending work grows."""
    while True:
        state = seed_and_draws._value
        seed, draws = seed_and_draws._of(state).tolist()
        with bookkeeping:
            if seed_and_draws._value is state:  # Otherwise another thread has taken this draw.
                set_state(seed, draws + 1)
                return seed, draws


def _take_traced_state(device: str) -> Value:
    value = seed_and_draws._value
    seed_and_draws._write(value + Value.iota(2, dtypes.int32, value.device).cast(dtypes.uint64))  # Adds [0, 1].
    return value if value.device == device else value.apply(Op.COPY, arg=device)


def _float_dtype(name: str, dtype: DTypeLike | None) -> DType:
    element = dtype_or(dtypes.default_float, dtype)
    if not element.is_float:
        raise DTypeError(f"{name} needs a float dtype, got {element}.")
    return element


def _fans(name: str, shape: tuple[Sizes, ...]) -> tuple[int, int]:
    """The first size, and the product of the others: how many outputs and inputs a weight of this shape has."""
    if not (sizes := to_shape(name, shape)):
        raise ShapeError(f"{name} needs a shape of 1 or more axes, got ().")
    return max(int(sizes[0]), 1), max(int(product(sizes[1:])), 1)


class Random(TensorBase):
    __slots__ = ()

    @classmethod
    def _random_words(cls: type[Tensor], shape: Shape, device: DeviceLike | None, seed: Tensor | None = None) -> Tensor:
        if seed is None:
            device = resolve_device(device)
            key = cls._next_key(device)
        elif isinstance(seed, TensorBase) and seed.dtype.is_integer and not seed.ndim:
            device = seed._device if device is None else resolve_device(device)
            key = _key(seed.to(device)._as(dtypes.uint64), 0)
        else:
            raise DTypeError(f"a seed must be a 0-d tensor of integers, got {seed!r:.60}.")
        positions = cls._of(Value.iota(product(shape), dtypes.int64, device).reshape(shape).cast(dtypes.uint64))
        words: Tensor = _mixed(key + positions * GOLDEN_GAMMA)
        return words

    @classmethod
    def _next_key(cls: type[Tensor], device: str) -> Words:
        """What all the elements of one draw share. Outside a trace the host makes it, so it adds nothing to compile."""
        if active_trace.get() is None:
            seed, draws = np.array(_take_state(), np.uint64).reshape(2, 1)
            return cls._of(value_from_data(_key(seed, draws).reshape(()), None, device))
        return _key(*cls._of(_take_traced_state(device)))

    def _as_fraction(self: Tensor, dtype: DType) -> Tensor:
        """The top bits of these words as a float in [0, 1). No more are taken than `dtype` holds exactly."""
        bits = _SIGNIFICANT_BITS[dtype]
        whole = (self >> (64 - bits))._as(dtypes.int32 if bits < 32 else dtypes.int64)
        return whole._as(dtype.arithmetic) * 2.0**-bits

    @classmethod
    def _standard_normal(
        cls: type[Tensor], shape: Shape, dtype: DType, device: DeviceLike | None, seed: Tensor | None = None
    ) -> Tensor:
        """Normal values, by the Box-Muller transform. One word has enough bits for both of its float32 fractions."""
        words = cls._random_words(shape, device, seed)
        others = _mixed(words) if dtype is dtypes.float64 else words << _SIGNIFICANT_BITS[dtype]
        radius = (-2 * (1 - words._as_fraction(dtype)).log()).sqrt()
        return radius * (others._as_fraction(dtype) * math.tau).cos()

    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Restarts the random numbers. A seed gives the same ones on every device, jitted or not."""
        set_state(to_integer("manual_seed", seed) % 2**64, 0)

    @classmethod
    def rand(
        cls: type[Tensor],
        *shape: Sizes,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Uniform values from 0 up to but without 1, in each part if they are complex.

        With `seed`, a 0-d tensor of integers, they are the first draw from that seed, and no state advances.
        """
        element = dtype_or(dtypes.default_float, dtype)
        if element.is_complex:
            parts = cls.rand(*to_shape("rand", shape), 2, device=device, dtype=element.real, seed=seed)
            return cls._created(parts.view_as_complex()._value, requires_grad)
        element = _float_dtype("rand", dtype)
        fractions = cls._random_words(to_shape("rand", shape), device, seed)._as_fraction(element)
        return cls._created(fractions._value.cast(element), requires_grad)

    def rand_like(
        self: Tensor,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """`rand` in this tensor's shape, and by default with its dtype and device."""
        element = dtype_or(self.dtype, dtype)
        return self._beside(self.rand(self._shape, device=device or self._device, dtype=element), requires_grad)

    @classmethod
    def randn(
        cls: type[Tensor],
        *shape: Sizes,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Normal values of mean 0 and standard deviation 1. `seed` is as in `rand`.

        Each part of a complex one has half of that variance.
        """
        element = dtype_or(dtypes.default_float, dtype)
        if element.is_complex:
            parts = cls.randn(*to_shape("randn", shape), 2, device=device, dtype=element.real, seed=seed)
            return cls._created((parts * math.sqrt(0.5)).view_as_complex()._value, requires_grad)
        element = _float_dtype("randn", dtype)
        values = cls._standard_normal(to_shape("randn", shape), element.arithmetic, device, seed)
        return cls._created(values._value.cast(element), requires_grad)

    def randn_like(
        self: Tensor,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """`randn` in this tensor's shape, and by default with its dtype and device."""
        element = dtype_or(self.dtype, dtype)
        return self._beside(self.randn(self._shape, device=device or self._device, dtype=element), requires_grad)

    @classmethod
    def randint(
        cls: type[Tensor], *shape: Sizes, low: Index = 0, high: Index = 10, dtype: DTypeLike = dtypes.int32,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """Uniform integers from `low` up to but without `high`."""
        low, high, element = to_index("randint", low), to_index("randint", high), dtype_or(dtypes.int32, dtype)
        require(high - low - 1, lambda at: ArgumentError(f"randint needs low < high, got {at(low)} and {at(high)}."))
        exact = element if element.is_integer else dtypes.int64
        for end in (low, high - 1):
            require_fit("randint", end, exact)
        words = cls._random_words(to_shape("randint", shape), device)
        offsets = words if high - low == 2**64 else words % (high - low)
        values = offsets + low
        return cls._created(values._value.cast(exact).cast(element), requires_grad)

    @classmethod
    def normal(
        cls: type[Tensor], *shape: Sizes, mean: float = 0.0, std: float = 1.0, device: DeviceLike | None = None,
        dtype: DTypeLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """Normal values of the given mean and standard deviation."""
        if not std >= 0:
            raise ArgumentError(f"normal needs a std of 0 or more, got {std}.")
        element = _float_dtype("normal", dtype)
        values = cls._standard_normal(to_shape("normal", shape), element.arithmetic, device) * std + mean
        return cls._created(values._value.cast(element), requires_grad)

    @classmethod
    def uniform(
        cls: type[Tensor], *shape: Sizes, low: float = 0.0, high: float = 1.0, dtype: DTypeLike | None = None,
        device: DeviceLike | None = None, requires_grad: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """Uniform values from `low` up to but without `high`."""
        if not low <= high:
            raise ArgumentError(f"uniform needs low <= high, got {low} and {high}.")
        element = _float_dtype("uniform", dtype)
        fractions = cls._random_words(to_shape("uniform", shape), device)._as_fraction(element.arithmetic)
        values = (fractions * (high - low) + low)._as(element)
        return cls._created((values >= high).where(low, values)._value, requires_grad)  # Rounding may reach `high`.

    @classmethod
    def scaled_uniform(cls: type[Tensor], *shape: Sizes, **options: Any) -> Tensor:
        """Uniform values within one over the square root of the number of elements, either side of 0."""
        bound = max(int(product(to_shape("scaled_uniform", shape))), 1) ** -0.5
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def glorot_uniform(cls: type[Tensor], *shape: Sizes, **options: Any) -> Tensor:
        """Uniform weights within `sqrt(6 / (shape[0] + prod(shape[1:])))`, either side of 0."""
        bound = math.sqrt(6 / sum(_fans("glorot_uniform", shape)))
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_uniform(cls: type[Tensor], *shape: Sizes, a: float = 0.01, **options: Any) -> Tensor:
        """Uniform weights that keep the variance through a leaky ReLU of slope `a`."""
        bound = math.sqrt(6 / (1 + a * a) / _fans("kaiming_uniform", shape)[1])
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_normal(cls: type[Tensor], *shape: Sizes, a: float = 0.01, **options: Any) -> Tensor:
        """Normal weights that keep the variance through a leaky ReLU of slope `a`."""
        return cls.normal(*shape, std=math.sqrt(2 / (1 + a * a) / _fans("kaiming_normal", shape)[1]), **options)
