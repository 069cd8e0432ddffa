"""Each rule of the opts, and each refusal. Random combinations are in test_random_opts.py."""

import numpy as np
import pytest
from fuzz.opts import MACHINES
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, KernelOptError, Opt, OptOps, Tensor, Variable, dtypes
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Reduce, Space, Storage, load
from treadle.kernel.ir.stages import Axis, Kernel, Stage, Store
from treadle.kernel.opts import apply as opts_module
from treadle.targets.target import target_for

GLOBAL, THREAD, LOCAL, GROUP = AxisType.GLOBAL, AxisType.THREAD, AxisType.LOCAL, AxisType.GROUP_REDUCE
LOOP, REDUCE, UPCAST, UNROLL, VECTOR = (AxisType[name] for name in ("LOOP", "REDUCE", "UPCAST", "UNROLL", "VECTOR"))
LEFT, RIGHT = normal(12, 20), normal(20, 18)


@pytest.fixture(params=["cpu", "gpu"])
def machine(request):
    with td.Context(**MACHINES[request.param]):
        yield request.param


@pytest.fixture
def gpu():
    with td.Context(**MACHINES["gpu"]):
        yield


def split(axis, *arg):
    return Opt(OptOps.SPLIT, axis, arg)


def pad(axis, multiple):
    return Opt(OptOps.PADTO, axis, multiple)


def swap(axis, other):
    return Opt(OptOps.SWAP, axis, other)


def stage(axis, operand):
    return Opt(OptOps.STAGE, axis, operand)


def product(rows=12, terms=20, columns=18):
    return Tensor(normal(rows, terms)) @ Tensor(normal(terms, columns))


def planned(tensor, *opts):
    return td.plan(tensor.contiguous(opts=opts)).calls[-1]


def axes_of(tensor, *opts):
    return [(axis.name, axis.extent, axis.type) for axis in planned(tensor, *opts).axes]


def assert_refused(reason, tensor, *opts):
    with pytest.raises(KernelOptError, match=reason):
        planned(tensor, *opts)


@pytest.mark.parametrize("settings", [{}, {"NOOPT": 1}, {"BEAM": 2}])
@pytest.mark.parametrize("opts", [[], [split("i1", 2, VECTOR)]])
def test_an_explicit_list_wins(settings, opts):
    with td.Context(**settings):
        assert planned(product(), *opts).opts == opts


def test_the_heuristics_choose_unless_noopt(machine):
    assert td.plan(product(64, 64, 64)).calls[0].opts
    with td.Context(NOOPT=1):
        assert td.plan(product(64, 64, 64)).calls[0].opts == []


@pytest.mark.parametrize("make", [lambda: product(67, 131, 45), lambda: Tensor(normal(37, 301)).softmax(1)])
def test_recorded_opts_replay_to_the_same_kernel(machine, make):
    (chosen,) = td.plan(make()).calls
    replayed = planned(make(), *chosen.opts)
    assert (str(replayed), replayed.nest, replayed.opts) == (str(chosen), chosen.nest, chosen.opts)


def test_opts_on_a_stored_tensor_are_not_ignored():
    stored = Tensor(LEFT).realize()
    assert planned(stored, split(0, 4, VECTOR)).opts == [split(0, 4, VECTOR)]
    assert_refused("does not divide", stored, split(0, 7, VECTOR))
    assert_refused("does not divide", product().contiguous(opts=[split(0, 7, VECTOR)]))


def test_axes_keep_their_names_and_the_kernel_shows_their_extents():
    opts = split("i0", 3, UPCAST), split("r0", 5, UNROLL), split("i1", 2, THREAD)
    assert axes_of(product(), *opts) == [
        ("i1t", 2, THREAD), ("i0", 4, LOOP), ("i1", 9, LOOP), ("r0", 4, REDUCE), ("r0u", 5, UNROLL), ("i0u", 3, UPCAST),
    ]  # fmt: skip
    assert "matmul[2x4x9x4x5x3]" in repr(planned(product(), *opts))


def test_a_position_counts_after_the_opts_before_it():
    first = split("i1", 2, THREAD)
    assert axes_of(product(), first, split(1, 3, UPCAST)) == axes_of(product(), first, split("i0", 3, UPCAST))


def test_amount_zero_takes_the_whole_axis():
    assert axes_of(product(), split("r0", 0, UNROLL)) == [("i0", 12, LOOP), ("i1", 18, LOOP), ("r0", 20, UNROLL)]


@pytest.mark.parametrize(("top", "address"), [(False, "4*i0 + i0u"), (True, "i0 + 3*i0u")])
def test_the_piece_moves_fast_unless_it_is_the_top(top, address):
    assert f"out0[{address}]" in str(planned(Tensor(normal(12)) + 1, split("i0", 4, UPCAST, top)))


def test_a_symbolic_extent_must_provably_divide(machine):
    n = Variable("n", 1, 3).bind(2)
    assert_refused("4 does not divide its extent", Tensor(normal(12))[: 2 * n] + 1, split(0, 4, UPCAST))
    assert_refused("needs a constant extent", Tensor(normal(12))[:n] + 1, split(0, 0, UPCAST))
    assert_same((Tensor(normal(12))[: 4 * n] + 1).contiguous(opts=[split(0, 4, UPCAST)]), normal(12)[:8] + 1)
    padded = (Tensor(normal(12))[: 3 * n] + 1).contiguous(opts=[pad(0, 4), split(0, 4, UPCAST)])
    assert_same(padded, normal(12)[:6] + 1)


@pytest.mark.parametrize("role", AxisType)
@pytest.mark.parametrize("axis", ["i1", "r0"])
def test_which_role_comes_from_which_axis(machine, axis, role):
    allowed = {
        ("cpu", "i1"): [UPCAST, VECTOR, LOOP, THREAD], ("cpu", "r0"): [UNROLL, VECTOR, REDUCE],
        ("gpu", "i1"): [UPCAST, VECTOR, LOOP, LOCAL], ("gpu", "r0"): [UNROLL, VECTOR, REDUCE, GROUP],
    }  # fmt: skip
    if role not in allowed[machine, axis]:
        return assert_refused("cannot come from|work groups|LOCAL, not THREAD", product(), split(axis, 2, role))
    assert (2, role) in [each[1:] for each in axes_of(product(), split(axis, 2, role))]
    assert_close(product().contiguous(opts=[split(axis, 2, role)]), LEFT @ RIGHT)


@pytest.mark.parametrize(("axis", "role"), [("i0", UPCAST), ("i0", VECTOR), ("r0", UNROLL)])
def test_copies_and_lanes_are_neither_split_nor_padded(axis, role):
    assert_refused("cannot come from", product(), split(axis, 0, role), split(axis, 2, role))
    assert_refused("cannot be padded", product(), split(axis, 0, role), pad(axis, 7))


@pytest.mark.parametrize(("axis", "role", "most"), [("i0", UPCAST, 16), ("r0", UNROLL, 32)])
def test_limit_on_one_piece(axis, role, most):
    assert planned(product(most, most), split(axis, 0, role)).opts
    assert_refused(f"at most {most} long", product(most + 1, most + 1), split(axis, 0, role))
    assert_refused(f"at most {most} long", product(4 * most, 4 * most), split(axis, 2 * most, role))


def test_limit_on_all_copies():
    opts = split("i0", 0, UPCAST), split("i1", 0, UPCAST)
    assert planned(product(16, 2, 16), *opts).opts
    assert_refused("512 copies", product(16, 2, 16), *opts, split("r0", 0, UNROLL))


def test_limit_on_the_block(gpu):
    opts = split("i0", 32, LOCAL), split("i1", 32, LOCAL)
    assert planned(product(64, 4, 64), *opts).opts
    assert_refused("2,048 threads in a block", product(64, 4, 64), *opts, split("r0", 2, GROUP))


def test_shared_memory_counts_every_buffer(gpu):
    large, left, right = product(2, 20_750, 2), stage("i1", "in0"), stage("i1", "in1")
    assert planned(large, left, right).opts
    assert planned(large, split("r0", 250, GROUP), left).opts
    assert_refused("bytes of shared memory", large, split("r0", 250, GROUP), left, right)
    assert_refused("bytes of shared memory", large, left, right, split("i1", 0, LOCAL), split("i0", 0, LOCAL))


def test_no_grouped_reduction_inside_another():
    outer, inner = Axis("r0", 6, REDUCE), Axis("r1", 8, REDUCE)
    out, source = Storage("out0", dtypes.float32, 1, Space.GLOBAL), Storage("in0", dtypes.float32, 48, Space.GLOBAL)
    largest, element = Storage("local0", dtypes.float32, 1, Space.LOCAL), load(source, 8 * outer.index + inner.index)
    maxima = Stage((outer, inner), (Store(largest, 0, Reduce(Op.MAX, element)),), frozenset(["r1"]))
    total = Stage((outer,), (Store(out, 0, Reduce(Op.ADD, load(largest, 0))),), frozenset(["r0"]))
    kernel, target = Kernel((maxima, total), (out, source)), target_for("sm_80", 1)
    assert opts_module.apply_opts(kernel, [split("r0", 2, GROUP)], target).opts
    with pytest.raises(KernelOptError, match="inside another reduction"):
        opts_module.apply_opts(kernel, [split("r1", 2, GROUP)], target)


PADDED = {
    "maximum of negatives": (lambda x: (-abs(x) - 1).max(1), None),
    "sum of exp": (lambda x: x.exp().sum(1), lambda x: np.exp(x).sum(1)),
    "product": (lambda x: (x + 2).prod(1), None),
    "integer division": (
        lambda x: (100 // (abs(x) * 9 + 1).int()).sum(1),
        lambda x: (100 // (abs(x) * 9 + 1).astype(int)).sum(1),
    ),
}


@pytest.mark.parametrize("name", PADDED)
def test_padding_has_no_effect(machine, name):
    (function, oracle), values = PADDED[name], normal(5, 11)
    opts = [pad("i0", 4), split("i0", 4, UPCAST), pad("r0", 8), split("r0", 8, VECTOR if machine == "cpu" else GROUP)]
    assert_close(function(Tensor(values)).contiguous(opts=opts), (oracle or function)(values))


def test_padding_stops_short_of_quadrupling_the_work():
    assert axes_of(product(), pad("i0", 47))[0] == ("i0", 47, LOOP)
    assert_refused("quadruple", product(), pad("i0", 48))


def test_swap_exchanges_reduction_loops_too():
    assert [name for name, _, _ in axes_of(product(), swap("i0", "r0"))] == ["r0", "i1", "i0"]
    assert_close(product().contiguous(opts=[swap("i0", "r0")]), LEFT @ RIGHT)


def test_a_staged_buffer_is_indexed_by_the_inner_loops_that_it_uses():
    assert "packed0: float32[20]" in str(planned(product(), stage("i0", "in0")))
    assert "packed0: float32[360]" in str(planned(product(), stage("i0", "in1")))
    assert_close(product().contiguous(opts=[stage("i0", "in0"), stage("i1", "in1")]), LEFT @ RIGHT)


@pytest.mark.parametrize("role", [UNROLL, VECTOR])
def test_inside_a_reduction_only_its_terms_are_staged(machine, role):
    rows, scale = normal(5, 12), normal(5, 1)
    x, y = Tensor(rows), Tensor(scale)
    assert_refused("can be staged", x.sum(1, keepdim=True) + y, stage("r0", "in1"))
    for operand in ("in0", "in1"):
        both = ((x + y).max(1, keepdim=True) * y).contiguous(opts=[stage("r0", operand), split("r0", 4, role)])
        assert_close(both, (rows + scale).max(1, keepdims=True) * scale)


def test_an_operand_of_the_epilogue_is_staged_even_if_the_sum_is_empty(machine):
    rows, n = normal(5, 4), Variable("n", 0, 3).bind(0)
    result = Tensor(normal(5, 3))[:, :n].sum(1) + Tensor(rows)[:, n]
    assert_same(result.contiguous(opts=[pad("r0", 2), stage("i0", "in1")]), rows[:, 0])


def test_a_running_sum_keeps_its_order():
    running = Tensor(normal(4, 6)).cumsum(1)
    kernel, _, target = td.plan(running).calls[0]._request
    (ordered,) = (axis.name for axis in kernel.axes if axis.ordered)
    with pytest.raises(KernelOptError, match="depends on the one before"):
        opts_module.apply_opt(kernel, split(ordered, 2, THREAD), target)
    unrolled = opts_module.apply_opt(kernel, split(ordered, 2, AxisType.UPCAST), target)
    with pytest.raises(KernelOptError, match="beside other copies"):
        opts_module.apply_opt(unrolled, split("i0", 2, AxisType.UPCAST), target)


def test_loops_of_different_stages_are_not_swapped_or_threaded():
    rows = Tensor(normal(4, 6)).softmax(1)
    assert_refused("same stages", rows, swap("i0", "r0"))
    assert_refused("around every stage", rows, split("i1", 2, THREAD))


REFUSED = [
    *(("not the name or position", [split(axis, 2, UPCAST)]) for axis in (None, True, False, -1, 3, "k", 0.0, (0,))),
    *(("not the name or position", [swap("i0", axis)]) for axis in (None, True, -1, 3, "k")),
    *(
        ("the argument must be", [Opt(OptOps.SPLIT, "i0", arg)])
        for arg in (None, 2, (2,), (UPCAST, 2), (2.0, UPCAST), (True, UPCAST), (2, "UPCAST"), (2, UPCAST, 1), {2: 1})
    ),
    *(("must be 0, for the whole axis, or above 1", [split("i0", amount, UPCAST)]) for amount in (1, -2)),
    *(("an integer above 1", [pad("i0", multiple)]) for multiple in (None, True, 1, 0, -8, 8.0, "8", (8,))),
    *(("is not an operand", [stage("i0", name)]) for name in (None, 0, "in2", "out0")),
    ("not one of OptOps", [Opt("SPLIT", "i0", (2, UPCAST))]),
    ("5 does not divide its extent 12. Apply PADTO i0 5 first", [split("i0", 5, UPCAST)]),
    ("a LOOP axis already", [split("i0", 0, LOOP)]),
    ("a multiple of 4 already", [pad("i0", 4)]),
    ("with itself", [swap("i0", 0)]),
    ("one VECTOR axis at most", [split("i0", 2, VECTOR), split("i1", 2, VECTOR)]),
    ("cannot change places", [split("i0", 2, UPCAST), swap("i0", "i0u")]),
    ("not a loop that a stage can stand in", [split("i0", 2, UPCAST), stage("i0u", "in0")]),
    ("inside all THREAD", [split("i0", 0, THREAD), split("i1", 0, THREAD), stage("i0", "in0")]),
]


@pytest.mark.parametrize(("reason", "opts"), REFUSED, ids=[str(opts) for _, opts in REFUSED])
def test_refusal_gives_its_reason_and_changes_nothing(reason, opts):
    result = product()
    before = str(planned(result))
    assert_refused(reason, result, *opts)
    assert str(planned(result)) == before
    assert_close(result, LEFT @ RIGHT)


def test_no_other_exception_becomes_a_refusal(monkeypatch):
    def broken(*arguments):
        raise ValueError("a fault in the compiler")

    monkeypatch.setattr(opts_module, "padded", broken)
    with pytest.raises(ValueError, match="a fault in the compiler"):
        planned(product(), pad("i0", 11))


def test_splitting_off_a_whole_axis_leaves_a_place_to_stage_all_of_it():
    left, right = (np.random.default_rng(seed).standard_normal((8, 8), np.float32) for seed in range(2))
    opts = [split("i0", 8, LOOP), Opt(OptOps.STAGE, "i0", "in1")]
    result = (Tensor(left) @ Tensor(right)).contiguous(opts=opts)
    assert td.plan(result).calls[0].axes[0].extent == 1
    np.testing.assert_allclose(result.numpy(), left @ right, atol=1e-5)


@pytest.mark.parametrize(("dtype", "lanes", "copies"), [(np.float32, 16, 11), (np.float64, 8, 8), (np.int16, 16, 16)])
def test_tiles_wider_than_a_shuffle_are_transposed_on_loading_and_on_storing(dtype, lanes, copies):
    values = np.random.default_rng(0).integers(1000, size=(2 * lanes, 2 * copies)).astype(dtype)
    for source, lane, copied in [(values, "i1", "i0"), (values.T.copy(), "i0", "i1")]:
        opts = [Opt(OptOps.SPLIT, lane, (lanes, AxisType.VECTOR)), Opt(OptOps.SPLIT, copied, (copies, AxisType.UPCAST))]
        np.testing.assert_array_equal(Tensor(source).T.contiguous(opts=opts).numpy(), source.T)
