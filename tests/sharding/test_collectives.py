"""What a reduction over devices plans and moves."""

import itertools

import numpy as np
import pytest
from fuzz.shardings import ALGORITHMS, group
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import Context, Tensor, Variable, dtypes
from treadle.planner.collectives import chunk_bounds

TWO, THREE, FOUR = (group("CPU", count) for count in (2, 3, 4))


def whole(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def rows(data, devices):
    return Tensor(data).shard(devices, 0).realize()


def kinds(*tensors):
    return [call.kind for call in td.plan(*tensors).calls]


def allreduces(*tensors):
    return [call for call in td.plan(*tensors).calls if call.kind == "allreduce"]


def transfers(*tensors):
    td.counters.reset()
    Tensor.realize(*tensors)
    return td.counters.transfers


def replicas(tensor):
    return [tensor.realize().to(device).numpy() for device in tensor.device]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("count", "size"), [(2, 100), (3, 100), (4, 1)])
def test_every_algorithm_reduces_alike_on_every_device(algorithm, count, size):
    data = -1 - np.abs(normal(count, size))
    x = rows(data, group("CPU", count))
    with Context(ALLREDUCE=algorithm):
        for name in ("sum", "max", "prod"):
            result = getattr(x, name)(0)
            assert [call.algorithm for call in allreduces(result)] == [algorithm]
            assert_close(result, getattr(data, name)(0))
            assert len({each.tobytes() for each in replicas(result)}) == 1


def test_a_device_without_elements_gives_the_identity():
    x = Tensor([-3.0, -2.0]).shard(FOUR, 0)
    assert x.placement == (0, (1, 1, 0, 0))
    assert [x.sum().item(), x.max().item(), x.prod().item(), x.argmax().item()] == [-5, -2, 6, 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_16_bit_partial_sums_travel_as_float32(algorithm):
    with Context(ALLREDUCE=algorithm):
        for devices in (TWO, FOUR):
            total = rows(np.float16([60000, 60000, -60000, -60000]), devices).sum()
            assert (total.dtype, total.item()) == (dtypes.float16, 0)


def test_16_bit_partial_sums_are_rounded_on_request():
    with Context(ALLREDUCE_16_BIT=1):
        assert np.isnan(rows(np.float16([60000, 60000, -60000, -60000]), TWO).sum().item())
        assert rows(np.float16([1, 2, 3, 4]), TWO).sum().item() == 10


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_transfers_and_links(algorithm, count):
    x, pairs = rows(data := whole(count, 192), group("CPU", count)), count * (count - 1)
    with Context(ALLREDUCE=algorithm):
        (call,) = allreduces(total := x.sum(0))
        links = {(step.origin, step.device) for step in call.calls if step.kind == "copy"}
        assert transfers(total) == (pairs if algorithm == "naive" else 2 * pairs)
    assert len(links) == (count if algorithm == "ring" else pairs)
    assert str(call).count("copy") == td.counters.transfers
    assert_same(total, data.sum(0))


def test_the_algorithm_follows_size_and_device_count():
    def chosen(devices, size):
        return allreduces(rows(np.zeros((len(devices), size), np.float32), devices).sum(0))[0].algorithm

    assert [chosen(THREE, size) for size in (100, 100_000, 3_000_000)] == ["naive", "all2all", "ring"]
    assert chosen(TWO, 100_000) == "ring"


def test_chunks_are_aligned_and_cover_the_data():
    for size, count, dtype in itertools.product([0, 1, 15, 16, 17, 1000], [1, 2, 3, 7], [dtypes.int8, dtypes.float64]):
        bounds = chunk_bounds(size, count, dtype)
        assert (len(bounds), bounds[0], bounds[-1], bounds) == (count + 1, 0, size, sorted(bounds))
        assert all(bound == size or bound * dtype.itemsize % 64 == 0 for bound in bounds)


def test_nothing_fuses_through_an_allreduce():
    x = rows(data := whole(4, 8), TWO)
    result = (x * x).sum(0).relu() + 1
    assert kinds(result) == ["kernel", "kernel", "allreduce", "kernel", "kernel"]
    assert_same(result, (data * data).sum(0) + 1)


def test_a_dense_input_is_not_copied():
    assert kinds(rows(whole(2, 4, 6), TWO).sum(0)) == ["allreduce"]


@pytest.mark.parametrize(
    ("view", "oracle"),
    [
        (lambda x: x[:, 1:3, ::2], lambda a: a[:, 1:3, ::2]),
        (lambda x: x[:, :1].expand(2, 5, 6), lambda a: np.broadcast_to(a[:, :1], (2, 5, 6))),
        (lambda x: x.pad((1, 2)), lambda a: np.pad(a, [(0, 0), (0, 0), (1, 2)])),
        (lambda x: x.permute(0, 2, 1), lambda a: a.transpose(0, 2, 1)),
        (lambda x: x.flip(1), lambda a: a[:, ::-1]),
    ],
    ids=["slice", "broadcast", "pad", "permute", "flip"],
)
def test_any_other_view_is_made_dense_first(view, oracle):
    total = view(rows(data := whole(2, 4, 6), TWO)).sum(0)
    assert kinds(total) == ["kernel", "kernel", "allreduce"]
    assert_same(total, oracle(data).sum(0))


@Context(ALLREDUCE="ring")
def test_assigned_to_a_buffer_it_writes_there():
    x, target = rows(data := whole(2, 192), TWO), Tensor(whole(192)).shard(TWO).realize()
    view = target[5:9]
    plan = td.plan(target.assign(x.sum(0)))
    assert [call.kind for call in plan.calls] == ["allreduce"]
    assert plan.scratch_bytes == 0
    assert_same(target, data.sum(0))
    assert_same(view, data.sum(0)[5:9])
    steps = rows(whole(2, 3, 192), TWO)
    (loop,) = td.plan(td.scan(lambda _, step: (step.sum(0), None), target, steps.transpose(0, 1))[0]).calls[-1:]
    assert loop.calls[-1].kind == "allreduce", "a carry is written in place, with no copy after"


@Context(ALLREDUCE="ring")
def test_assigned_to_a_view_it_goes_through_a_temporary():
    x, base = rows(data := whole(2, 192), TWO), Tensor(expected := whole(192, 2)).shard(TWO).realize()
    view = base[:, 1].assign(x.sum(0))
    assert kinds(base) == ["allreduce", "kernel", "kernel"]
    expected[:, 1] = data.sum(0)
    assert_same(view, data.sum(0))
    assert_same(base, expected)


@Context(ALLREDUCE="ring")
def test_it_may_be_assigned_to_its_own_input():
    x = rows(data := whole(2, 192), TWO)
    assert_same(x.assign(x.sum(0).expand(2, 192)), [data.sum(0)] * 2)


@pytest.mark.parametrize(("name", "expected"), [("sum", -6), ("max", -2), ("prod", -8)])
def test_on_a_constant_it_folds(name, expected):
    result = getattr(Tensor.full((3, 5), -2.0).shard(THREE, 0), name)(0)
    assert set(kinds(result)) <= {"kernel"}
    assert transfers(result) == 0
    assert_same(result, [expected] * 5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_variable_sizes_compile_once(algorithm):
    x, step = rows(data := whole(3, 2, 50), THREE), td.jit(lambda x, size: x[:, :, :size].sum(0))
    with Context(ALLREDUCE=algorithm):
        for size in (50, 0, 17):
            td.counters.reset()
            assert_same(step(x, Variable("size", 0, 50).bind(size)), data[:, :, :size].sum(0))
            assert size == 50 or td.counters.compiled == 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_scratch_does_not_grow_with_layers(algorithm):
    def planned(layers):
        x = Tensor(whole(8, 32)).shard(TWO).realize()
        for _ in range(layers):
            up, down = (Tensor(whole(32, 32)).shard(TWO, axis).realize() for axis in (1, 0))
            x = ((x @ up).relu() @ down).tanh().contiguous()
        with Context(ALLREDUCE=algorithm):
            return td.plan(x)

    few, many = planned(2), planned(20)
    calls = [call for call in many.calls if call.kind == "allreduce"]
    assert len(calls) == 20 and len({id(call._call.expansion) for call in calls}) == 1
    assert few.scratch_bytes == many.scratch_bytes


def test_reducing_to_one_device():
    total = rows(data := whole(3, 100), THREE).sum(0).to("CPU:1")
    assert kinds(total) == ["allreduce"] and transfers(total) == 2 and total.device == "CPU:1"
    assert_same(total, data.sum(0))


def test_reduce_scatter():
    total = rows(data := whole(3, 4, 10), THREE).sum(0).shard(THREE, 1)
    assert [call.name for call in allreduces(total)] == ["reduce_scatter_add_40"]
    assert transfers(total) == 6 and total.placement == (1, (4, 3, 3))
    assert_same(total, data.sum(0))


def test_all_gather():
    gathered = rows(data := whole(7, 5), THREE).shard(THREE)
    assert transfers(gathered) == 6 and gathered.placement == (None, ())
    assert all(np.array_equal(each, data) for each in replicas(gathered))


def test_small_allreduces_share_a_call():
    arrays = [whole(2, size) for size in (3, 50, 7, 300_000)]
    totals = [rows(array, TWO).sum(0) for array in arrays]
    assert sorted(call.name for call in allreduces(*totals)) == ["allreduce_add_300000", "allreduce_add_60"]
    Tensor.realize(*totals)
    for total, array in zip(totals, arrays):
        assert_same(total, array.sum(0))


def test_work_along_other_axes_moves_nothing():
    x, weight = rows(data := whole(5, 6), TWO), Tensor(matrix := whole(6, 3)).shard(TWO).realize()
    result = (x @ weight).cumsum(1).T
    assert transfers(result) == 0 and result.placement == (1, (3, 2))
    assert_same(result, (data @ matrix).cumsum(1).T)


@pytest.mark.parametrize("devices", [("SIM", "SIM:1"), ("CPU", "SIM", "CPU:1"), ("CL", "CPU")], ids="+".join)
@Context(ALLREDUCE="ring")
def test_other_back_ends(devices):
    x = rows(data := whole(len(devices), 192), devices)
    assert_same(x.assign(x - x.sum(0)), data - data.sum(0))
    assert_same(td.loop(2, lambda i: x.sum(0) * i)[1], (data - data.sum(0)).sum(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.shard("CPU"), td.DeviceError, "needs a tuple of devices"),
        (lambda x: x.shard(()), td.DeviceError, "one or more devices"),
        (lambda x: x.shard(("CPU", "CPU:0")), td.DeviceError, "each once"),
        (lambda x: x.shard(("CPU", "TPU")), td.DeviceError, "TPU"),
        (lambda x: x.shard(("CPU@0", "CPU@1")), td.DeviceError, "td.distributed.init"),
        (lambda x: x.shard(TWO, 2), IndexError, "shard"),
        (lambda x: x.sum().shard(TWO, 0), td.ShapeError, "an axis to split"),
        (lambda x: x[: Variable("n", 1, 4).bind(2)].shard(TWO, 0, (2, 1)), td.ShapeError, "add up to 2"),
        (lambda x: x.shard(TWO, 0, (1, 1)), td.ShapeError, "add up to 4"),
        (lambda x: x.shard(TWO, sizes=(2, 2)), td.ShapeError, "an axis to go with sizes"),
        (lambda x: x.shard(TWO) + x, td.DeviceError, r"\(CPU, CPU:1\)"),
        (lambda x: x.shard(TWO) + x.shard(THREE), td.DeviceError, "CPU:2"),
        (lambda x: x.shard(TWO, 0)[Tensor([0, 4]).shard(TWO, 0)].numpy(), IndexError, "4"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(whole(4, 3)))
