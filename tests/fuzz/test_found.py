"""Programs that the fuzzers found faults with."""

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, normal

import treadle as td
from fuzz import chains, kernels, opts
from treadle import AxisType, Opt, OptOps, Tensor, Variable
from treadle.backends.llvm.compiler import assembly
from treadle.targets.target import target_for


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int16"])
def test_a_masked_load_keeps_its_mask_on_avx512(dtype):
    row, left, right = (Tensor(np.full(shape, 2), dtype=dtype) for shape in [(1, 14), (1, 1, 1), (1, 1, 1)])
    padded = ((left @ right).relu() @ row).pad((1, 2))
    with td.Context(TARGET="avx512"):
        (call,) = td.plan(padded).calls
    lines = assembly(call.source, target_for("avx512", 1)).splitlines()
    loads = [line for line in lines if "vmov" in line and "), %" in line and "rip" not in line]
    vectors = [line for line in loads if line.split()[0] not in ("vmovss", "vmovsd", "vmovd", "vmovq")]
    assert vectors and all("{%k" in line for line in vectors)
    assert padded.tolist() == [[[0, *[8] * 14, 0, 0]]]


@pytest.mark.parametrize(
    "place", [lambda i: i // 2, lambda i: 2 - i // 2, lambda i: (5 - i) // 2, lambda i: (i // 2 + i) // 3]
)
def test_a_quotient_of_the_index_is_checked_against_the_count_that_is_bound(place):
    values = [1, 10, 100]
    total = td.jit(lambda t, count: td.loop(count, lambda i: t[place(i)], reduce="sum"))
    assert total(Tensor(values), Variable("n", 1, 20).bind(6)).item() == sum(values[place(i)] for i in range(6))
    with pytest.raises(IndexError):
        total(Tensor(values), Variable("n", 1, 20).bind(20))


def test_threads_that_sum_an_element_into_itself_wait_for_each_iteration():
    program = [(True, [("s", "0", [("s", "0")], "t")])]
    assert kernels.Case(program, ("LOOP", "LOCAL", "LOCAL", "GLOBAL"), "SIM").check()


def test_a_strided_masked_load_of_doubles_compiles_for_avx2():
    arrays = [normal(1, 1, *shape).astype(np.float64) for shape in [(1, 49), (3, 3), (2, 2)]]

    def program(conv, x, first, second):
        hidden = conv(x, first, stride=2, dilation=(1, 2), padding=1).relu()
        return conv(hidden, second.transpose(-1, -2), stride=2, padding=1)

    result = program(Tensor.conv2d, *map(Tensor, arrays))
    with td.Context(TARGET="avx2"):
        assert all(assembly(call.source, target_for("avx2", 1)) for call in td.plan(result).calls)
    assert_close(result, program(torch.conv2d, *map(torch.tensor, arrays)))


def test_a_store_that_fills_a_buffer_over_a_loop_hides_no_other_store_in_that_loop():
    program = [(True, [("s", "0", [("x", "i")], "t"), ("s", "2 * n + t", [("x", "b + 1")], None)])]
    assert kernels.Case(program, ("LOOP", "LOOP", "LOOP", "GLOBAL"), "CPU").check()


@pytest.mark.parametrize("name", ["max", "min"])
def test_equal_extremes_of_a_loop_share_its_gradient_evenly(name):
    values = np.random.default_rng(0).integers(-1, 2, (9, 20)).astype(np.float32)
    values[:, 0], values[3, 1], values[4, 2] = np.arange(9), np.inf, -np.inf
    ours, theirs = Tensor(values), torch.tensor(values, requires_grad=True)
    expected = getattr(theirs, f"a{name}")(0)
    expected.sum().backward()
    found, _ = td.loop(9, lambda i: (ours[i], ours[i] * 2), reduce=name)
    assert_close(found.sum().gradient(ours)[0], theirs.grad)
    assert_close(found, expected.detach())


def test_a_padded_thread_does_not_write_into_its_neighbours_place_in_shared_memory():
    into_threads = [Opt(OptOps.SPLIT, "i0", (2, AxisType.LOOP)), Opt(OptOps.STAGE, "i3", "in2")]
    into_threads += [Opt(OptOps.SPLIT, "i0", (0, AxisType.LOCAL)), Opt(OptOps.PADTO, "i05", 3)]
    assert opts.Case("attention", 775496197, "gpu", into_threads).check()


def test_a_stage_that_stores_a_constant_across_its_lanes_is_scheduled():
    steps = ("s.tanh()", "s + column", "(s @ v @ v.transpose(-1, -2)).tanh() @ k")
    chains.check(chains.Chain(0, (2, 3), (2, 701, 8, 13), 0, steps, ("result", "k", "column", "q"), None), "cpu")


def test_an_infinite_gradient_of_a_single_window_stays_in_its_place():
    values, scales = normal(3, 4), normal(3, 1, 4)
    scales[1, 0, 2] = -np.inf
    ours, theirs = Tensor(values), torch.tensor(values, requires_grad=True)
    (theirs.unfold(1, 4, 1) * torch.tensor(scales)).sum().backward()
    assert_close((ours.unfold(1, 4, 1) * Tensor(scales)).sum().gradient(ours)[0], theirs.grad)


@pytest.mark.parametrize("computed", [td.jit(Tensor.sin), lambda x: x.sin().realize()])
def test_an_inner_grad_keeps_the_history_of_the_one_around_it(computed):
    inner, x = td.grad(lambda y: (y * y).sum()), np.array([0.5, 1.0], np.float32)
    found = td.grad(lambda y: computed(inner(y)).sum())(Tensor(x))
    np.testing.assert_allclose(found.numpy(), 2 * np.cos(2 * x), rtol=1e-6)
