"""Quantised layers, against the gguf package's rounding and NumPy's or PyTorch's products."""

import copy
import gc
import operator
import pickle

import gguf
import numpy as np
import pytest
import torch
from gguf_blocks import FORMATS, decoded, ggml_type, random_blocks, rounded

import treadle as td
from treadle import Tensor, nn


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5 * np.abs(expected).max())


class Model:
    def __init__(self, width=256):
        self.embedding, self.norm = nn.Embedding(48, width), nn.RMSNorm(width)
        self.layers, self.head = [nn.Linear(width, width)], nn.Linear(width, 48, bias=False)
        self.head.weight = self.embedding.weight

    def __call__(self, tokens):
        return self.head(self.norm(self.layers[0](self.embedding(tokens))))


def quantized(format, seed=0):
    Tensor.manual_seed(seed)
    nn.quantize(model := Model(), format)
    return model


def layer_with(kind, format, rows, width):
    """A layer with random blocks, and their floats."""
    data = random_blocks(format, rows, width)
    with nn.skip_init():
        layer = nn.Linear(width, rows, bias=False) if kind is nn.Linear else nn.Embedding(rows, width)
    layer.weight = nn.Blocks(format, data)
    return layer, decoded(format, data)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_rounding_gives_the_very_bytes_of_gguf(format):
    weights = normal(300, 256) * np.logspace(-9, 4, 300, dtype=np.float32)[:, None]
    weights[0], weights[1] = 0, np.tile([3, -3], 128)
    weights[2:4, :32] = [[127, *np.arange(-15, 16) + 0.5], [-8, *np.arange(-15, 16) / 2]]  # Ties.
    blocks = nn.Blocks.quantize(Tensor(weights), format)
    np.testing.assert_array_equal(blocks.data(), gguf.quants.quantize(weights, ggml_type(format)), strict=True)


@pytest.mark.parametrize(
    ("format", "scale", "error"),
    [("q8_0", 1, 0.0054), ("q4_0", 1, 0.086), ("q4_k", 1, 0.071), ("q4_k", 1e-4, 0.071), ("q4_k", 1e4, 0.071)],
)
def test_errors_are_as_documented(format, scale, error):
    weights = normal(256, 1024) * np.float32(scale)
    errors = decoded(format, nn.Blocks.quantize(Tensor(weights), format).data()) - weights
    assert np.linalg.norm(errors) / np.linalg.norm(weights) == pytest.approx(error, rel=0.02)


def test_q4_k_holds_flat_and_one_sided_rows():
    spread = np.random.default_rng(0).uniform(1, 2, 256)
    weights = np.array([0 * spread, 0 * spread + 3, 0 * spread - 3, spread, -spread, np.eye(256)[7]], np.float32)
    errors = np.abs(decoded("q4_k", nn.Blocks.quantize(Tensor(weights), "q4_k").data()) - weights).max(1)
    assert (errors <= [0, 0.01, 0.01, 0.1, 0.1, 0.01]).all(), errors


def test_a_model_computes_with_the_rounded_weights(on_ref):
    model, tokens = Model(), np.array([3, 47, 0])
    table, weight = (rounded("q4_0", each.weight.numpy()) for each in (model.embedding, model.layers[0]))
    nn.quantize(model, "q4_0")
    np.testing.assert_array_equal(model.head.weight.numpy(), table, strict=True)
    hidden = table[tokens] @ weight.T + model.layers[0].bias.numpy()
    assert_close(model(Tensor(tokens)), hidden / np.sqrt(np.square(hidden).mean(1, keepdims=True) + 1e-6) @ table.T)
    nn.quantize(model, "q8_0")
    np.testing.assert_array_equal(model.head.weight.numpy(), rounded("q8_0", table))
    assert model.head.weight.quantized is model.embedding.weight.quantized


def test_the_floats_are_freed_and_tied_blocks_are_stored_once(on_ref):
    gc.collect()
    before, model = td.counters.live_bytes, Model()
    Tensor.realize(*nn.state.get_parameters(model))
    nn.quantize([model, model.layers[0]], "q4_0")
    nbytes = (48 + 256) * 256 // 32 * 18 + 2 * 256 * 4
    assert sum(each.nbytes() for each in nn.state.get_parameters(model)) == nbytes
    assert td.counters.live_bytes - before < 1.1 * nbytes
    model.other_head = nn.Linear(256, 48, bias=False)
    model.other_head.weight = model.embedding.weight
    assert sum(each.nbytes() for each in nn.state.get_parameters(model)) == nbytes


def test_a_layer_of_ones_own_may_be_transposed(on_ref):
    class Dense:
        kernel = nn.Quantizable(transposed=True)

        def __init__(self):
            self.kernel = Tensor(normal(64, 5))

    nn.quantize(layer := Dense(), "q8_0")
    assert list(nn.state.get_state_dict(layer)) == ["kernel.scale", "kernel.codes"]
    np.testing.assert_array_equal(layer.kernel.numpy(), rounded("q8_0", normal(64, 5).T).T)


@pytest.mark.parametrize(
    ("spoil", "format", "error", "message"),
    [
        (lambda model: model.layers.append(nn.Linear(96, 4)), "q4_k", td.ShapeError, r"layers\.1\.weight .* 256 .* 96"),
        (lambda model: None, "q6_k", td.ArgumentError, "q8_0, q4_0, q4_k, got 'q6_k'"),
        (lambda model: setattr(model, "table", model.head.weight), "q8_0", td.ArgumentError, "tied to table"),
        (lambda model: setattr(model, "turned", model.head.weight.T), "q8_0", td.ArgumentError, "tied to turned"),
        *(
            (
                lambda model, bad=bad: model.layers[0].weight[9, 9].assign(bad),
                format,
                td.ArgumentError,
                r"layers\.0\.weight .* NaN",
            )
            for bad in (np.nan, np.inf, -np.inf, 1e30, -1e30)
            for format in ("q8_0", "q4_0", "q4_k")
        ),
    ],
)
def test_a_refusal_names_the_weight_and_changes_nothing(on_ref, spoil, format, error, message):
    spoil(model := Model())
    before = nn.state.get_state_dict(model)
    with pytest.raises(error, match=message):
        nn.quantize(model, format)
    after = nn.state.get_state_dict(model)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)


def test_bad_arguments_are_explained():
    with pytest.raises(td.ArgumentError, match="no Linear or Embedding layer in the RMSNorm"):
        nn.quantize(nn.RMSNorm(32), "q8_0")
    with pytest.raises(td.ArgumentError, match="q6_k, got 'q7'"):
        nn.Blocks("q7", np.zeros((1, 34), np.uint8))
    with pytest.raises(td.DTypeError, match="array of uint8"):
        nn.Blocks("q8_0", np.zeros((1, 34), np.float32))
    with pytest.raises(td.ShapeError, match=r"blocks of 34 bytes, got shape \(2, 17\)"):
        nn.Blocks("q8_0", np.zeros((2, 17), np.uint8))


def test_a_write_to_the_floats_is_refused_and_not_lost(on_ref):
    layer, weight = layer_with(nn.Linear, "q8_0", 32, 32)
    in_place = [
        getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
    ]
    others = [
        lambda w, x: w.assign(x),
        lambda w, x: w.T.replace(x),
        lambda w, x: w.__setitem__(0, 1),
        lambda w, x: w.to_("CPU"),
    ]
    for write in [*in_place, *others]:
        with pytest.raises(td.WriteError, match="quantised weight"):
            write(layer.weight, Tensor.ones(32, 32))
    with pytest.raises(td.ArgumentError, match="of a quantised weight: kept"):
        nn.state.load_state_dict({"kept": layer.weight}, {"kept": Tensor.ones(32, 32)})
    assert layer.weight.requires_grad is False
    assert type(layer.weight.zeros_like()) is type(layer.weight * 2) is type(copy.copy(layer.weight)) is Tensor
    layer.weight = layer.weight + 1
    layer.weight += 1
    np.testing.assert_array_equal(nn.state.get_state_dict(layer)["weight"].numpy(), weight + 1 + 1)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k"])
def test_models_are_saved_loaded_and_copied(tmp_path, on_ref, format):
    model, tokens = quantized(format), Tensor([1, 40])
    nn.state.safe_save(nn.state.get_state_dict(model), tmp_path / "weights")
    nn.state.save_checkpoint(tmp_path / "checkpoint", model=model)
    assert "model.head.weight.codes" not in nn.state.safe_load(tmp_path / "checkpoint")
    with nn.skip_init():
        loaded, resumed = quantized(format), quantized(format)
    traced = td.jit(loaded.__call__)
    assert not traced(tokens).numpy().any()
    nn.state.load_state_dict(loaded, nn.state.safe_load(tmp_path / "weights"))
    nn.state.load_checkpoint(tmp_path / "checkpoint", model=resumed)
    assert_close(traced(tokens), expected := model(tokens).numpy())
    for other in (loaded, resumed, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        np.testing.assert_array_equal(other(tokens).numpy(), expected)
        assert other.head.weight.quantized is other.embedding.weight.quantized is not model.head.weight.quantized
        assert len(nn.optim.SGD(nn.state.get_parameters(other), lr=0.1).params) == 2  # The bias and the norm.
    with pytest.raises(td.ArgumentError, match=r"missing: embedding\.weight\.scale"):
        nn.state.load_state_dict(model, nn.state.get_state_dict(Model()))


def test_the_blocks_move_with_the_parameters(on_ref):
    layer, weight = layer_with(nn.Linear, "q4_k", 32, 256)
    for parameter in nn.state.get_parameters(layer):
        parameter.to_("REF:1")
    assert_close(layer(Tensor(normal(2, 256), "REF:1")), normal(2, 256) @ weight.T)


def test_an_adapter_trains_as_in_pytorch():
    (first, first_weight), (last, last_weight) = (layer_with(nn.Linear, "q4_0", rows, 64) for rows in (64, 16))
    x, target, start = normal(8, 64), normal(8, 16), [normal(64, 2) / 8, normal(2, 64) / 8]
    ours, theirs = [Tensor(each) for each in start], [torch.tensor(each, requires_grad=True) for each in start]
    optimiser = nn.optim.SGD(nn.state.get_parameters([first, ours, last]), lr=2)

    @td.jit
    def step(x, target):
        optimiser.zero_grad()
        loss = (last((first(x) + x @ ours[0] @ ours[1]).tanh()) - target).square().mean().backward()
        optimiser.step()
        return loss

    losses = [step(Tensor(x), Tensor(target)).item() for _ in range(10)]
    for loss in losses:
        hidden = (torch.tensor(x @ first_weight.T) + torch.tensor(x) @ theirs[0] @ theirs[1]).tanh()
        expected = (hidden @ torch.tensor(last_weight.T) - torch.tensor(target)).square().mean()
        theirs = [each - 2 * gradient for each, gradient in zip(theirs, torch.autograd.grad(expected, theirs))]
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert losses[-1] < 0.95 * losses[0]
    np.testing.assert_array_equal(last.weight.numpy(), last_weight)


def assert_makes_no_floats(function, argument, expected, floats):
    """Beyond the result, neither plain code nor `jit` takes a quarter of the memory of the weight's `floats`."""
    argument = Tensor(argument).realize()
    assert td.plan(function(argument)).scratch_bytes < floats.nbytes / 4
    for call in (function, td.jit(function)):
        td.counters.reset()
        before = td.counters.live_bytes
        result = call(argument).realize()
        assert td.counters.peak_bytes - before - expected.nbytes < floats.nbytes / 4
        assert_close(result, expected)


@pytest.mark.parametrize(("format", "rows"), [*((format, 1) for format in FORMATS), ("q8_0", 500), ("q4_k", 500)])
def test_a_product_makes_no_float_copy(format, rows):
    layer, weight = layer_with(nn.Linear, format, 1024, 2048)
    assert_makes_no_floats(layer.__call__, x := normal(rows, 2048), x @ weight.T, weight)


@pytest.mark.parametrize(("format", "rows"), [("q4_0", 1), ("q4_k", 500)])
def test_the_gradient_of_the_input_makes_no_float_copy(format, rows):
    layer, weight = layer_with(nn.Linear, format, 1024, 2048)
    x = Tensor(normal(rows, 2048))

    def backward(outer):
        return (layer(x) * outer).sum().gradient(x)[0]

    assert_makes_no_floats(backward, outer := normal(rows, 1024), outer @ weight, weight)


@pytest.mark.parametrize(("format", "count"), [("q6_k", 1), ("q4_k", 500)])
def test_a_lookup_makes_no_float_copy(format, count):
    layer, table = layer_with(nn.Embedding, format, 2048, 256)
    tokens = np.random.default_rng(0).integers(0, 2048, count)
    assert_makes_no_floats(layer.__call__, tokens, table[tokens], table)


def test_loading_says_which_side_is_quantised():
    floats, blocks = nn.Linear(32, 4), nn.Linear(32, 4)
    nn.quantize(blocks, "q8_0")
    with pytest.raises(td.ArgumentError, match=r"weight was saved quantised, so call nn\.quantize"):
        nn.state.load_state_dict(floats, nn.state.get_state_dict(blocks))
    with pytest.raises(td.ArgumentError, match="The model's weight is quantised"):
        nn.state.load_state_dict(blocks, nn.state.get_state_dict(floats))


def test_only_a_tensor_is_rounded_to_blocks():
    with pytest.raises(td.DTypeError, match="needs a Tensor, got ndarray"):
        nn.Blocks.quantize(normal(2, 32), "q4_0")
