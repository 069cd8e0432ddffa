"""ONNX's official node cases, run through `treadle.onnx.backend`.

    python tests/onnx_cases.py [--open] [PATTERN]

runs all whose names match, prints each that does not pass, and fails if one is wrong or under 90% pass. With
`--open`, every size of every input is declared as a name, so that the operators meet sizes that vary.
"""

import collections
import dataclasses
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx_models import with_open_sizes

from treadle.onnx import UnsupportedError, backend
from treadle.onnx.element_types import DTYPES


def has_our_types(case):
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.tensor_type.elem_type in DTYPES for port in ports)


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _causal_attention(q, k, v):
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5))
    return weights / weights.sum(-1, keepdims=True) @ v


def _inverse_transform(x, *_):
    y = np.fft.ifft(x @ [1, 1j], axis=1)
    return np.stack([y.real, y.imag], -1)


EXACT = {
    "test_attention_4d_causal_fp16": _causal_attention,
    "test_attention_4d_causal_fp16_expanded": _causal_attention,
    "test_dft_inverse": _inverse_transform,
    "test_dft_inverse_opset19": _inverse_transform,
}
"""Cases whose expected values hold rounding errors about as large as their tolerance, and their formulas in float64."""


def check(case, formula=None):
    """By the official runner's comparison, with the case's own tolerances."""
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        if formula:
            expected = [formula(*(np.asarray(each, np.float64) for each in inputs)).astype(expected[0].dtype)]
        Runner.assert_similar_outputs([*map(_array, expected)], prepared.run(inputs), rtol=case.rtol, atol=case.atol)


def verdict(case, formula=None):
    try:
        check(case, formula)
    except UnsupportedError as error:
        return "refused", str(error)
    except Exception as error:
        if case.name in EXACT and not formula:
            return verdict(case, EXACT[case.name])
        return "wrong", f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    return ("rounded", "it agrees with float64, and not with the expected values") if formula else ("passed", "")


def opened(case):
    return dataclasses.replace(case, model=with_open_sizes(case.model))


def main(*arguments):
    pattern = next((each for each in arguments if each != "--open"), "")
    counts = {True: collections.Counter(), False: collections.Counter()}
    for case in all_cases():
        if re.search(pattern, case.name):
            outcome, reason = verdict(opened(case) if "--open" in arguments else case)
            counts[has_our_types(case)][outcome] += 1
            if outcome == "wrong" or (outcome != "passed" and has_our_types(case)):
                print(f"{outcome} {case.name}: {reason}", flush=True)
    ours, others = counts[True], counts[False]
    print(f"onnx {onnx.__version__}. Cases of our types: {dict(ours)}. Other cases: {dict(others)}.")
    return ours["wrong"] or others["wrong"] or ours["passed"] < 0.9 * ours.total()


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
