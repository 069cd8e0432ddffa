"""Every method against PyTorch, in value and gradient: once compiled, and in many variations on REF."""

import math

import numpy as np
import pytest
import torch
from tensor.composite_methods import COMPOSITE_CASES, EDGES
from tensor.method_names import METHOD_NAMES
from tensor.methods import BASIC_CASES
from tensor.oracle import assert_close, assert_same

from treadle import Tensor, TreadleError, dtypes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about empty and 0-d input.

ORDINARY = [*BASIC_CASES, *COMPOSITE_CASES]
CASES = [*ORDINARY, *EDGES]
TOLERANCES = {dtypes.float64: 1e-9, dtypes.float32: 1e-5, dtypes.float16: 2e-3, dtypes.bfloat16: 2e-2}
"""Two roundings for the 16-bit types."""


def each_of(cases, without=()):
    chosen = [case for case in cases if case.method not in without]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.method)


def _as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _is_float(array):
    return array.dtype.kind in "fV"


def _precise(array):
    """PyTorch computes in 64 bits, so that the tolerance covers our rounding alone."""
    if _is_float(array):
        return torch.from_numpy(array.astype(np.float64)).requires_grad_()
    return torch.from_numpy(array.astype(bool if array.dtype.kind == "b" else np.int64))


def _inputs(case):
    rng = np.random.default_rng(0)
    return [np.asarray(make(rng)) for make in case.inputs]


def _gradients(results, expected, tensors, leaves):
    """Both libraries' gradients of one random blend of the results. Its weights are exact in every float type."""
    rng = np.random.default_rng(1)
    pairs = [(result, wanted) for result, wanted in zip(results, expected) if wanted.requires_grad]
    if not pairs:
        return [], []
    weights = [
        np.asarray(rng.integers(1, 9, result.shape) * rng.choice([-1, 1], result.shape) / 8) for result, _ in pairs
    ]
    total = sum((wanted * torch.from_numpy(each)).sum() for (_, wanted), each in zip(pairs, weights))
    ours = sum((result * Tensor(each, result.device, result.dtype)).sum() for (result, _), each in zip(pairs, weights))
    floats = [(tensor, leaf) for tensor, leaf in zip(tensors, leaves) if leaf.requires_grad]
    found = torch.autograd.grad(total, [leaf for _, leaf in floats], allow_unused=True, create_graph=True)
    reached = [(tensor, wanted) for (tensor, _), wanted in zip(floats, found) if wanted is not None]
    return ours.gradient(*(tensor for tensor, _ in reached)), [wanted for _, wanted in reached]


def check(case, arrays, order=1):
    """Compares the results, and their derivatives up to `order`."""
    tensors, leaves = [Tensor(array) for array in arrays], [_precise(array) for array in arrays]
    for tensor in tensors:
        tensor.requires_grad = tensor.dtype.is_float or None  # Keeps the history where a case realizes.
    levels = [(_as_tuple(case.ours(*tensors)), _as_tuple(case.theirs(*leaves)))]
    for _ in range(order):
        levels.append(_gradients(*levels[-1], tensors, leaves))
    Tensor.realize(*(result for results, _ in levels for result in results))
    coarsest = max(TOLERANCES.get(tensor.dtype, 0) for tensor in [*tensors, *levels[0][0]])
    for level, (results, expected) in enumerate(levels):
        for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            name = f"derivative {level}, tensor {number}"
            assert result.dtype.is_float == wanted.is_floating_point(), name
            assert (result.dtype is dtypes.bool) == (wanted.dtype is torch.bool), name
            if not result.dtype.is_float:
                assert_same(result, wanted.numpy(), name)
                continue
            values = wanted.double().numpy(force=True)
            with np.errstate(over="ignore"):
                values = values.astype(result.dtype.numpy).astype(np.float64)
            # A gradient is a sum of terms, each rounded in proportion to its own size.
            scale = np.abs(values[np.isfinite(values)]).max(initial=1) if level else 1
            assert_close(result, values, coarsest, coarsest * scale, name)


def test_every_method_has_a_case_that_is_compiled():
    assert set(METHOD_NAMES) - {case.method for case in CASES if case.is_compiled} == set()


def test_every_method_has_a_docstring():
    assert [name for name in METHOD_NAMES if not getattr(Tensor, name).__doc__] == []


@each_of(case for case in CASES if case.is_compiled)
def test_compiled(case):
    check(case, _inputs(case))


@each_of(case for case in CASES if not case.is_compiled)
def test_variations(case, on_ref):
    check(case, _inputs(case))


def _takes_floats(case):
    return any(map(_is_float, _inputs(case)))


FLOAT_CASES = [case for case in ORDINARY if _takes_floats(case) and case.method != "bitcast"]
MAIN_CASES = [case for case in FLOAT_CASES if case.is_compiled]


def _as(dtype, case):
    return [array.astype(dtype.numpy) if _is_float(array) else array for array in _inputs(case)]


@each_of(MAIN_CASES)
def test_other_floats(case, on_ref):
    for dtype in (dtypes.float64, dtypes.float16, dtypes.bfloat16):
        check(case, _as(dtype, case))


CURVED = [
    "sin", "tanh", "sigmoid", "softplus", "gelu", "elu", "pow", "div", "logaddexp", "prod", "cumprod", "softmax",
    "log_softmax", "logsumexp", "logcumsumexp", "var", "layernorm", "normalize", "matmul", "conv2d", "cross_entropy",
    "binary_crossentropy", "binary_crossentropy_logits", "qr", "svd", "asin", "acos", "sinh", "cosh", "lerp",
    "log1p", "expm1", "erfc", "atan2", "hypot", "lgamma", "digamma", "erfinv", "norm",
]  # fmt: skip


@each_of(case for case in MAIN_CASES if case.method in CURVED)
def test_second_derivatives(case, on_ref):
    check(case, _as(dtypes.float64, case), order=2)


# PyTorch's formulas for these meet inf - inf or 0 * inf on the way to a result that has a limit.
NAN_ONLY = ["var_mean", "std_mean", "scaled_dot_product_attention", "binary_crossentropy_logits"]


def _is_attention_with_mask(case):
    """A bool mask hides NaN here, so that unused slots of a cache may hold anything. PyTorch adds -inf to it."""
    return case.method == "scaled_dot_product_attention" and _inputs(case)[-1].dtype == bool


# Casts to integers saturate, where PyTorch's are undefined. It refuses such input to svd and binary_crossentropy,
# and how far NaN spreads in qr depends on the LAPACK.
@each_of((case for case in MAIN_CASES if not _is_attention_with_mask(case)),
         without=["int", "long", "short", "qr", "svd", "binary_crossentropy"])  # fmt: skip
def test_nan_and_infinity(case, on_ref):
    for specials in [[math.nan]] if case.method in NAN_ONLY else [[math.nan], [math.inf, -math.inf]]:
        arrays = _inputs(case)
        next(filter(_is_float, arrays)).flat[2::11] = specials
        check(case, arrays, order=0)


def _pytorch_refuses(case, arrays):
    try:
        case.theirs(*map(_precise, arrays))
    except (RuntimeError, IndexError, ValueError, TypeError):
        return True
    return False


def _whole(case):
    """Integers in place of floats, rounded away from 0 so that they can divide."""
    return [np.asarray(np.copysign(np.ceil(abs(x)), x), np.int32) if _is_float(x) else x for x in _inputs(case)]


# Treadle gives floats for these, as it does for every average.
@each_of((case for case in FLOAT_CASES if case.is_compiled or case.method == "scatter_reduce"),
         without=["softmax", "avg_pool2d"])  # fmt: skip
def test_integers(case, on_ref):
    arrays = _whole(case)
    if not _pytorch_refuses(case, arrays):
        check(case, arrays, order=0)
        return
    try:
        results = _as_tuple(case.ours(*map(Tensor, arrays)))
    except TreadleError:
        return
    # Where Treadle takes integers and PyTorch does not, they count as the floats that they equal.
    floats = [whole.astype(array.dtype) for whole, array in zip(arrays, _inputs(case))]
    for result, wanted in zip(results, _as_tuple(case.theirs(*map(_precise, floats))), strict=True):
        assert_close(result, wanted.detach().numpy(), atol=1e-5 if result.dtype.is_float else 0.5)


# These have a meaning for some shapes that PyTorch refuses.
WIDER = ["pad", "repeat_interleave", "layernorm", "quantile"]


@each_of((case for case in MAIN_CASES if len(case.inputs) == 1 and _inputs(case)[0].size > 1), without=["shrink"])
def test_empty_and_0d(case, on_ref):
    (array,) = _inputs(case)
    for variant in (array[:0], array[..., :0], np.asarray(array.flat[0])):
        if not _pytorch_refuses(case, [variant]):
            check(case, [variant])
        elif case.method not in WIDER:
            with pytest.raises(TreadleError):
                case.ours(Tensor(variant))
