"""Errors, dtypes, transforms and the size of the compiled program."""

import numpy as np
import pytest

import treadle as td
from treadle import Tensor, linalg
from treadle.ir.ops import Failure
from treadle.runtime.program import Launch, Program, from_json, to_json

SINGULAR = [[1.0, 2.0], [2.0, 4.0]]
SOUND = [[2.0, 1.0], [1.0, 2.0]]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


FAILING = {
    "cholesky: the matrix is not positive definite: its leading minor of order 2": linalg.cholesky,
    "inv: the matrix is singular: pivot 2": linalg.inv,
    "solve: the matrix is singular: pivot 2": lambda a: linalg.solve(a, a[0]),
}


@pytest.mark.parametrize("message", FAILING)
def test_a_bad_matrix_raises_under_every_transform(message, on_ref):
    function = FAILING[message]
    with pytest.raises(linalg.LinAlgError, match=message):
        function(Tensor(SINGULAR))
    for transformed, given in [
        (td.jit(td.grad(lambda a: function(a).sum())), SINGULAR),
        (td.vmap(function), [SOUND, SINGULAR]),
        (lambda a: td.loop(2, lambda i: function(a[i])), [SOUND, SINGULAR]),
    ]:
        with pytest.raises(linalg.LinAlgError, match=message):
            transformed(Tensor(given)).numpy()


def test_a_compiled_failure_names_the_first_bad_matrix_and_changes_nothing():
    total = Tensor.zeros(3, 2, 2).contiguous().realize()
    step = td.jit(lambda a: total.assign(total + linalg.cholesky(a)))
    with pytest.raises(RuntimeError, match=r"matrix 1 of the batch is not positive definite.* order 2"):
        step(Tensor([SOUND, SINGULAR, [[-1.0, 0.0], [0.0, 1.0]]]))
    step(Tensor([SOUND] * 3))
    np.testing.assert_allclose(total.numpy(), np.linalg.cholesky([SOUND] * 3), 1e-6)


def test_a_failure_is_saved_with_its_program():
    launch = Launch("check", "CPU", (), (), 0, Failure("LinAlgError", "pivot {code}"))
    (restored,) = from_json(to_json(Program((launch,), (), (), (), (), (), (), 0))).steps
    assert restored == launch and isinstance(restored.check, Failure)


def test_the_forms_that_do_not_raise(on_ref):
    assert linalg.cholesky_ex(Tensor([SOUND, SINGULAR])).info.tolist() == [0, 2]
    assert linalg.det(Tensor(SINGULAR)).item() == 0
    assert [each.item() for each in linalg.slogdet(Tensor(SINGULAR))] == [0, -np.inf]


BAD_CALLS = {
    "2 or more axes": lambda: linalg.inv(Tensor.ones(3)),
    "square matrices": lambda: linalg.det(Tensor.ones(2, 3)),
    "as many rows": lambda: linalg.solve(Tensor.eye(3), Tensor.ones(2, 3)),
    "broadcast together": lambda: linalg.solve(Tensor.ones(2, 3, 3), Tensor.ones(4, 3, 1)),
    "to be a Tensor": lambda: linalg.svd([[1.0]]),
    "UPLO to be": lambda: linalg.eigh(Tensor.eye(2), "both"),
    "ord to be": lambda: linalg.norm(Tensor.eye(2), 3),
    "two different ones": lambda: linalg.norm(Tensor.ones(2, 2, 2), 2),
    "out of range": lambda: linalg.lu_solve(Tensor.eye(2), Tensor([3, 2]), Tensor.eye(2)),
    "no gradient": lambda: td.grad(lambda a: linalg.geqrf(a).tau.sum())(Tensor(SOUND)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_name_their_cause(message, on_ref):
    with pytest.raises(td.TreadleError, match=message):
        BAD_CALLS[message]()


def test_narrow_floats_and_integers_are_computed_in_float32(on_ref):
    for given, wanted in [("bfloat16", "bfloat16"), ("int32", "float32")]:
        inverse = linalg.inv(Tensor(SOUND).cast(given))
        assert inverse.tolist() == Tensor(np.linalg.inv(SOUND)).cast(wanted).tolist()


def test_autocast_rounds_nothing(on_ref):
    a, gradient = Tensor(normal(5, 5)), td.grad(lambda a: linalg.inv(a).sum())
    with td.autocast("bfloat16"):
        rounded = gradient(a)
    assert rounded.tolist() == gradient(a).tolist()


def test_one_trace_serves_batches_of_any_size(on_ref):
    traces = []
    inverse = td.jit(lambda a: traces.append(1) or linalg.inv(a), dynamic=True)
    for shape in [(4, 3, 3), (7, 3, 3), (4, 2, 2)]:
        np.testing.assert_allclose(inverse(Tensor(normal(*shape))).numpy(), np.linalg.inv(normal(*shape)), 1e-3, 1e-5)
    assert len(traces) == 2


def test_compiled_small_systems_with_a_gradient():
    a, b = normal(300, 5, 5) + 6 * np.eye(5, dtype=np.float32), normal(300, 5, 2)
    x, gradient = td.jit(lambda a, b: ((x := linalg.solve(a, b)), x.sum().gradient(b)[0]))(Tensor(a), Tensor(b))
    np.testing.assert_allclose(x.numpy(), np.linalg.solve(a, b), 0, 1e-5)
    np.testing.assert_allclose(gradient.numpy(), np.linalg.solve(a.transpose(0, 2, 1), np.ones_like(b)), 0, 1e-5)


def test_the_kernels_do_not_multiply_with_the_size():
    def kernels(calls):
        return sum(kernels(call.calls) if call.kind == "loop" else 1 for call in calls)

    def planned(size):
        return td.plan(td.vmap(linalg.cholesky)(Tensor.ones(2, size, size))).calls  # Plain code would run it at once.

    assert 4 < kernels(planned(4096)) <= kernels(planned(256)) + 3 < 20
