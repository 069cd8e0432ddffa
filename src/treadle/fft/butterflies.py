"""Internal: short transforms of a list of complex tensors, element by element. Each becomes one kernel."""

import functools
import math
import operator

from treadle import Tensor


def _times(z: Tensor, factor: float) -> Tensor:
    return (z.real * factor).complex(z.imag * factor)


def _quarter_turn(z: Tensor, sign: int) -> Tensor:
    """`z` times i, or times -i."""
    return (-z.imag).complex(z.real) if sign > 0 else z.imag.complex(-z.real)


def _turned(z: Tensor, power: int, order: int, sign: int) -> Tensor:
    """`z * exp(sign * 2j * pi * power / order)`."""
    if power == 0:
        return z
    if 4 * power == order:
        return _quarter_turn(z, sign)
    angle = math.tau * power / order
    return z * complex(math.cos(angle), sign * math.sin(angle))


def _of_even_length(values: list[Tensor], sign: int) -> list[Tensor]:
    evens, odds = butterfly(values[::2], sign), butterfly(values[1::2], sign)
    odds = [_turned(each, power, len(values), sign) for power, each in enumerate(odds)]
    return [*map(operator.add, evens, odds), *map(operator.sub, evens, odds)]


def _of_odd_length(values: list[Tensor], sign: int) -> list[Tensor]:
    """Elements j and -j meet the same cosine and opposite sines, and so do results k and -k."""
    length, places = len(values), range(1, len(values) // 2 + 1)
    sums, differences = [values[j] + values[-j] for j in places], [values[j] - values[-j] for j in places]
    results = [sum(sums, values[0])] * length
    for k in places:
        angles = [math.tau * j * k / length for j in places]
        even = sum(map(_times, sums, map(math.cos, angles)), values[0])
        odd = _quarter_turn(functools.reduce(operator.add, map(_times, differences, map(math.sin, angles))), sign)
        results[k], results[-k] = even + odd, even - odd
    return results


def butterfly(values: list[Tensor], sign: int) -> list[Tensor]:
    """Result k is the sum of `values[j] * exp(sign * 2j * pi * j * k / len(values))`."""
    return _of_odd_length(values, sign) if len(values) % 2 else _of_even_length(values, sign)
