"""Layers compute and start as PyTorch's do."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Tensor, nn


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (7, 4), {}),
        ("Linear", (7, 4), {"bias": False}),
        ("Embedding", (9, 4), {}),
        ("LayerNorm", (7,), {"eps": 0.1}),
        ("LayerNorm", ((5, 7),), {"elementwise_affine": False}),
        ("RMSNorm", (7,), {"eps": 0.1}),
    ],
)
def test_layer_matches_pytorch(name, arguments, options):
    torch.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments, **options) for module in (nn, torch.nn))
    state = {key: value.normal_() for key, value in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, {key: Tensor(value.numpy()) for key, value in state.items()})
    x = torch.randint(9, (3, 5)) if name == "Embedding" else torch.randn(3, 5, 7)
    np.testing.assert_allclose(ours(Tensor(x.numpy())).numpy(), theirs(x).detach().numpy(), rtol=1e-5, atol=1e-5)


def test_initial_values_are_distributed_as_in_pytorch():
    Tensor.manual_seed(0)
    linear, norm = nn.Linear(100, 400), nn.LayerNorm(3)
    for values in (linear.weight.numpy(), linear.bias.numpy()):
        assert -0.1 <= values.min() < -0.09 and 0.09 < values.max() <= 0.1
    assert nn.Embedding(100, 100).weight.numpy().std() == pytest.approx(1, abs=0.05)
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_rms_norm_of_large_halves_does_not_overflow():
    result = nn.RMSNorm(2, elementwise_affine=False)(Tensor([3000, -3000], dtype="float16"))
    assert (result.dtype, result.tolist()) == (td.dtypes.float16, [1, -1])


@pytest.mark.parametrize("layer", [nn.LayerNorm, nn.RMSNorm])
def test_norm_refuses_another_width(layer):
    with pytest.raises(td.ShapeError, match=r"ends in \(4,\), got \(4, 1\)"):
        layer(4)(Tensor.ones(4, 1))


@pytest.mark.parametrize("index", [-1, 3])
def test_embedding_refuses_an_index_outside_the_table(index):
    with pytest.raises(IndexError, match="out of range for an axis of size 3"):
        nn.Embedding(3, 2)(Tensor([0, index])).numpy()


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    ("name", "arguments"), [("LayerNorm", (6, 1e-5)), ("RMSNorm", (6, 1e-5)), ("GroupNorm", (2, 6))]
)
def test_norm_with_float32_weights_keeps_a_16_bit_input_in_16_bits(name, arguments):
    torch.manual_seed(0)
    ours, theirs = (getattr(module, name)(*arguments) for module in (nn, torch.nn))
    state = {key: value.normal_() for key, value in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, {key: Tensor(value.numpy()) for key, value in state.items()})
    x = torch.randn(4, 6).half()
    actual, expected = ours(Tensor(x.numpy())).numpy(), theirs(x).detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3, strict=True)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(2, 2),
        lambda: nn.Embedding(2, 2),
        lambda: nn.LSTMCell(2, 2),
        lambda: nn.Conv1d(2, 2, 1),
        lambda: nn.LayerNorm(2),
        lambda: nn.RMSNorm(2),
        lambda: nn.GroupNorm(1, 2),
    ],
)
def test_a_layer_says_that_it_needs_a_tensor(layer):
    with pytest.raises(TypeError, match="needs a Tensor, got ndarray"):
        layer()(Tensor.ones(2, 2).numpy())
