"""Training and the transforms give on several devices what they give on one."""

import copy
import functools
import pickle

import numpy as np
import pytest
from fuzz.shardings import group
from sharding.training import Plain, Rich, Training, assert_trained_alike, parameter_axis
from tensor.oracle import assert_close, assert_same, normal

import treadle as td
from treadle import AxisType, Context, Tensor, nn

STYLES, TWO, REFS = ["data", "tensor", "parameters"], group("CPU", 2), group("REF", 3)


@functools.cache
@Context(DEV="REF")
def on_one_device(model, optimiser):
    return Training(model, optimiser, "REF").run("plain")


@pytest.mark.parametrize(("mode", "optimiser"), [("plain", "sgd"), ("jit", "adam"), ("loop", "adam")])
@pytest.mark.parametrize("style", STYLES)
@Context(DEV="REF")
def test_training_matches_one_device(style, mode, optimiser):
    training = Training(Rich, optimiser, REFS, style)
    assert_trained_alike(training.run(mode), on_one_device(Rich, optimiser))
    for name, tensor in nn.state.get_state_dict(training.model).items():
        assert tensor.placement.axis == parameter_axis(style, name, tensor), name
    for tensors in filter(None, training.optimiser._state()):
        assert [each.placement for each in tensors] == [each.placement for each in training.optimiser.params]


def test_compiled_training_matches_one_device():
    assert_trained_alike(Training(Plain, "sgd", TWO, "parameters").run("loop"), on_one_device(Plain, "sgd"))


@pytest.mark.parametrize(("style", "most"), [("data", 2), ("tensor", 1)])
def test_the_gradients_of_a_step_share_their_calls(style, most):
    training = Training(Plain, "sgd", TWO, style)
    Tensor.realize(training.tokens, training.labels, *training.state().values())
    loss = training.model(training.tokens[0]).cross_entropy(training.labels[0]).backward()
    calls = td.plan(loss, *training.optimiser.schedule_step()).calls
    assert 1 <= [call.kind for call in calls].count("allreduce") <= most


@Context(DEV="REF")
def test_a_checkpoint_loads_into_another_placement(tmp_path):
    first, second = Training(Rich, "adam", REFS, "tensor"), Training(Rich, "adam", REFS[:2], "parameters")
    saved, placements = first.run("jit"), [each.placement for each in second.state().values()]
    nn.state.save_checkpoint(tmp_path / "state.safetensors", model=first.model, optimiser=first.optimiser)
    expected = first.run("jit")
    nn.state.load_checkpoint(tmp_path / "state.safetensors", model=second.model, optimiser=second.optimiser)
    assert [each.placement for each in second.state().values()] == placements
    for name, tensor in second.state().items():
        assert_same(tensor, saved[name], name)
    assert_trained_alike(second.run("jit"), expected)


@pytest.mark.parametrize("axis", [None, 0, 1])
@Context(DEV="REF")
def test_vmap_and_scan_gradients(axis):
    def results(weight, xs):
        def total(weight, xs):
            last, ys = td.scan(lambda h, x: ((h @ weight + x).tanh(), h.sum()), xs[0] * 0, xs)
            return last.square().sum() + ys.sum()

        each = td.vmap(td.grad(lambda weight, x: (x @ weight).sin().sum()), in_axes=(None, 0))(weight, xs)
        moved = td.vmap(lambda x: x.shard(REFS, 0).softmax(0).to(x.device), in_axes=1)(xs)
        return [*td.grad(total, (0, 1))(weight, xs), each, moved]

    tensors = Tensor(normal(4, 4)), Tensor(normal(5, 4))
    for result, expected in zip(results(*(each.shard(REFS, axis) for each in tensors)), results(*tensors)):
        assert_close(result, expected.numpy())


def test_a_custom_kernel_gets_whole_tensors():
    @td.custom_kernel
    def mirrored(k, x):
        out, place = k.output(x.shape), k.axis(x.shape[0], AxisType.LOOP, "place")
        out[place] = x[x.shape[0] - 1 - place] * 2
        return out

    assert_same(mirrored(Tensor(normal(5)).shard(TWO, 0)), normal(5)[::-1] * 2)


@Context(DEV="REF")
def test_one_trace_serves_every_placement():
    step = td.jit(lambda x: x.assign(x + x.sum(0)).max(1))
    for axis in (0, 1, None):
        x, expected = Tensor(normal(4, 5)).shard(REFS, axis), normal(4, 5) + normal(4, 5).sum(0)
        assert_close(step(x), expected.max(1))
        assert_close(x, expected)
        assert x.placement.axis == axis


@Context(DEV="REF")
def test_random_numbers_and_copies_are_those_of_one_device():
    x = Tensor(normal(4, 5)).shard(REFS, 1, (0, 4, 1))
    Tensor.manual_seed(1)
    drawn = x.rand_like()
    Tensor.manual_seed(1)
    assert_same(drawn, Tensor.rand(4, 5).numpy())
    assert drawn.placement == x.zeros_like().placement == copy.deepcopy(x).placement == (1, (0, 4, 1))
    assert_same(restored := pickle.loads(pickle.dumps(x)), normal(4, 5))
    assert restored.placement == x.placement
    assert_same(x.shard(REFS[1:], 0), normal(4, 5))


MOVES = {
    "split": lambda tensor: tensor.shard_(REFS, 0),
    "replicated": lambda tensor: tensor.shard_(REFS),
    "to": lambda tensor: tensor.to_("REF:1"),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t.T, lambda t: t[1:]], ids=["whole", "transpose", "slice"])
@Context(DEV="REF")
def test_a_gradient_moves_with_its_tensor(move, part):
    weight = part(Tensor(normal(5, 4))).requires_grad_()
    weight.square().sum().backward()
    MOVES[move](weight).square().sum().backward()
    assert weight.grad.device == weight.device != "REF"
    assert_close(weight.grad, 4 * part(normal(5, 4)))


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("order", [1, -1])
@Context(DEV="REF")
def test_moving_each_tensor_of_a_model_keeps_its_ties(move, order):
    weight = Tensor(normal(5, 4), requires_grad=True)
    head, rows = weight.T, weight[:]
    for tensor in [weight, head][::order]:
        assert MOVES[move](tensor).placement.axis == (0 if move == "split" else None)
    MOVES[move](weight), MOVES[move](rows)
    (head.sum() + rows.sum()).backward()
    weight.assign(weight + 1)
    assert_same(weight.grad, np.full((5, 4), 2))
    assert_same(head, normal(5, 4).T + 1)
    assert_same(rows, normal(5, 4) + 1)


@Context(DEV="REF")
def test_an_optimiser_that_was_made_before_sharding_says_so():
    weight = Tensor(normal(5, 4))
    optimiser = nn.optim.Adam([weight])
    weight.shard_(REFS, 0).sum().backward()
    with pytest.raises(td.DeviceError, match="shard the parameters before making their optimiser"):
        optimiser.step()
    assert_same(weight, normal(5, 4))


def test_a_group_can_be_waited_for_but_is_not_a_count():
    assert td.Device[TWO].synchronize() is None
    with pytest.raises(td.DeviceError, match="needs a tuple of devices, got 2"):
        Tensor([1, 2]).shard(2)
