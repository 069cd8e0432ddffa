"""LSTM, GRU and MultiheadAttention load PyTorch's weights, and give its values and gradients."""

import numpy as np
import pytest
import torch
from tensor.oracle import assert_close, normal
from torch.nn.utils import rnn

import treadle as td
from treadle import Tensor, nn
from treadle.support.tree import flatten_tree, unflatten_tree

pytestmark = pytest.mark.usefixtures("on_ref")


def both(name, *arguments, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments, **options) for module in (nn, torch.nn))
    state = {key: value.normal_(std=0.5) for key, value in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, {key: Tensor(value.numpy()) for key, value in state.items()})
    return ours, theirs


def outcome(convert, call, weights, inputs):
    """The results, and the gradients of the inputs and the weights."""
    structure = flatten_tree(inputs, leaves := [])
    leaves = [convert(each) if isinstance(each, np.ndarray) else each for each in leaves]
    marked = [each for each in leaves if hasattr(each, "grad") and each.is_floating_point()]
    marked = [each.requires_grad_() for each in (*marked, *(weights[name] for name in sorted(weights)))]
    args, options = unflatten_tree(structure, iter(leaves))
    flatten_tree(call(*args, **options), results := [])
    results = [each for each in results if each is not None]
    sum((each * convert(normal(*map(int, each.shape)))).sum() for each in results).backward()
    found = [*results, *(each.grad for each in marked)]
    for each in marked:
        each.grad = None
    return found


def check(ours, theirs, *args, our_call=None, their_call=None, **options):
    found = outcome(Tensor, our_call or ours, nn.state.get_state_dict(ours), (args, options))
    expected = outcome(torch.tensor, their_call or theirs, dict(theirs.named_parameters()), (args, options))
    for own, other in zip(found, expected, strict=True):
        assert_close(own, other.detach().numpy(), 1e-4, 1e-4)


DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {}),
        ("LSTM", DEEP),
        ("LSTM", {**DEEP, "proj_size": 2, "bias": False}),
        ("GRU", {"bias": False}),
        ("GRU", DEEP),
    ],
)
@pytest.mark.parametrize("batch", [(), (5,)])
def test_recurrent_layers(name, options, batch):
    ours, theirs = both(name, 3, 4, **options)
    x, count = normal(5, *batch, 3), 4 if "num_layers" in options else 1
    hidden = normal(count, *batch, options.get("proj_size", 4))
    state = (hidden, normal(count, *batch, 4, seed=1)) if name == "LSTM" else hidden
    check(ours, theirs, x, None if "bias" in options else state)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_lengths_give_what_a_packed_sequence_does(name):
    ours, theirs = both(name, 3, 4, **DEEP)

    def packed(x, lengths):
        output, state = theirs(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, batch_first=True)[0], state

    x = normal(3, 5, 3)
    x[0, 2:] = np.nan
    check(ours, theirs, x, lengths=np.array([2, 5, 1]), their_call=packed)
    for wrong in ([2, 6, 1], [-1, 1, 1]):
        with pytest.raises(IndexError):
            ours(Tensor(x), lengths=Tensor(wrong))[0].realize()


def test_one_program_serves_every_length():
    with td.Context(DEV="CPU"):
        ours, theirs = both("LSTM", 3, 4)
        check(ours, theirs, normal(5, 2, 3))
        short, long = (td.plan(ours(Tensor(normal(length, 2, 3)))[0]) for length in (8, 800))
        assert len(str(short).splitlines()) == len(str(long).splitlines())
    ours, theirs = both("GRU", 3, 4, **DEEP)
    traces = []
    jitted = td.jit(lambda x: traces.append(x) or ours(x), dynamic=True)
    for shape in [(2, 5, 3), (4, 9, 3)]:
        check(ours, theirs, normal(*shape), our_call=jitted)
    assert len(traces) == 1


def test_dropout_falls_between_layers_in_training():
    for layers, is_changed in [(1, False), (2, True)]:
        layer, x = nn.GRU(3, 8, layers, dropout=0.5), Tensor(normal(4, 3))
        with Tensor.train():
            trained = layer(x)[0].numpy()
        assert np.array_equal(trained, layer(x)[0].numpy()) != is_changed


def hidden(*shape):
    mask = normal(*shape) > 0.3
    mask[..., 0] = False
    return mask


@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 3, "vdim": 5, "batch_first": True}, {"bias": False, "add_bias_kv": True, "add_zero_attn": True}],
)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_attention(options, batch):
    ours, theirs = both("MultiheadAttention", 8, 2, **options)
    sizes = [(4, 8), (6, options.get("kdim", 8)), (6, options.get("vdim", 8))]
    shapes = [(*batch, rows, width) if "batch_first" in options else (rows, *batch, width) for rows, width in sizes]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    heads = 6 if batch else 2
    check(ours, theirs, *inputs, hidden(*batch, 6), attn_mask=hidden(4, 6), average_attn_weights=False)
    check(ours, theirs, *inputs, normal(*batch, 6), need_weights=False, attn_mask=normal(heads, 4, 6))


def test_attention_without_a_mask_and_causal_at_any_size():
    ours, theirs = both("MultiheadAttention", 8, 2)
    inputs = [normal(rows, 3, 8, seed=seed) for seed, rows in enumerate((4, 6, 6))]
    check(ours, theirs, *inputs)
    causal = td.jit(lambda *inputs, attn_mask: ours(*inputs, is_causal=True), dynamic=True)
    check(ours, theirs, *inputs, attn_mask=np.triu(np.ones((4, 6), bool), 1), our_call=causal)


def test_initial_values_are_distributed_as_in_pytorch():
    for name, *arguments in [("LSTM", 50, 400), ("MultiheadAttention", 400, 2, 0.0, True, True)]:
        ours, theirs = (getattr(module, name)(*arguments) for module in (nn, torch.nn))
        for key, value in theirs.state_dict().items():
            assert nn.state.get_state_dict(ours)[key].numpy().std() == pytest.approx(value.std().item(), rel=0.25), key


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.LSTM(4, 2)(x), "ends in 4"),
        (lambda x: nn.LSTM(6, 2)(x, x), "as a pair"),
        (lambda x: nn.GRU(6, 2)(x, x), r"state of shape \(1, 3, 2\)"),
        (lambda x: nn.GRU(6, 2)(x, lengths=Tensor([1])), r"lengths of shape \(3,\)"),
        (lambda x: nn.LSTM(6, 2, proj_size=2), "proj_size"),
        (lambda x: nn.MultiheadAttention(6, 4), "multiple of num_heads"),
        (lambda x: nn.MultiheadAttention(6, 2)(x, x, x[1:]), "as many keys as values"),
        (lambda x: nn.MultiheadAttention(6, 2)(x, x, x, x[..., 0]), r"key_padding_mask of shape \(3, 5\)"),
        (lambda x: nn.MultiheadAttention(6, 2)(x, x, x, attn_mask=x.int()), "bools or floats"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(td.TreadleError, match=message):
        call(Tensor.ones(5, 3, 6))
