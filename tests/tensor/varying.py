"""Calling one function at several sizes under `jit(dynamic=True)`, and comparing it with plain code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import treadle as td
from treadle import Tensor, TreadleError


class Varying(NamedTuple):
    function: Callable
    calls: list
    """For each call, a shape for each argument."""
    traces: int = 1
    """Those that succeed. A call that raises is traced too."""


def vectors(*sizes):
    return [[(size,)] for size in sizes]


def singles(*shapes):
    return [[shape] for shape in shapes]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _blend(results):
    """A scalar in which each element of each tracked result has another weight."""
    tracked = [each.flatten() for each in results if each.requires_grad]
    return sum((each * Tensor.arange(each.shape[0]).cos()).sum() for each in tracked) if tracked else None


def _gradients(results, arguments):
    total = _blend(results)
    if total is None:
        return []
    return (total + sum(each.sum() for each in arguments)).gradient(*arguments)


def assert_alike(actual, expected, name):
    assert len(actual) == len(expected), name
    for number, (ours, plain) in enumerate(zip(actual, expected)):
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype), f"{name}, tensor {number}"
        values = plain.numpy().astype(np.float64)
        scale = np.abs(values[np.isfinite(values)]).max(initial=1) if plain.dtype.is_float else 0
        np.testing.assert_allclose(
            ours.numpy().astype(np.float64), values, rtol=0, atol=1e-5 * scale, err_msg=f"{name}, tensor {number}"
        )


def check(case):
    """Results, gradients inside the jit and through it, and errors are all those of plain code."""
    traces = []

    def with_gradients(*arguments):
        results = listed(case.function(*arguments))
        return results, _gradients(results, arguments)

    @td.jit(dynamic=True)
    def jitted(*arguments):
        found = with_gradients(*arguments)
        traces.append(None)
        return found

    for seed, shapes in enumerate(case.calls):
        rng = np.random.default_rng(seed)
        arguments = [Tensor(rng.standard_normal(shape).astype(np.float32), requires_grad=True) for shape in shapes]
        Tensor.manual_seed(seed)
        try:
            expected, gradients = with_gradients(*arguments)
            Tensor.realize(*expected)
        except TreadleError as error:
            with pytest.raises(type(error)) as raised:
                jitted(*arguments)
            assert str(raised.value) == str(error)
            continue
        Tensor.manual_seed(seed)
        results, inside = jitted(*arguments)
        assert_alike(results, expected, f"results at {shapes}")
        assert_alike(inside, gradients, f"gradients inside at {shapes}")
        assert_alike(_gradients(results, arguments), gradients, f"gradients through at {shapes}")
    assert len(traces) == case.traces
