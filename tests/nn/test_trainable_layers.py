"""Convolutions, norms and cells have PyTorch's names, values, gradients and running statistics."""

import numpy as np
import pytest
import torch

import treadle as td
from treadle import Tensor, nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def on_the_reference_device():
    torch.manual_seed(0)
    with td.Context(DEV="REF"):
        yield


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=1e-4)


def with_the_same_weights(ours, theirs):
    for parameter in theirs.parameters():
        parameter.data.normal_()
    nn.state.load_state_dict(ours, {key: Tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    for name, _ in theirs.named_parameters():
        getattr(ours, name).requires_grad = True
    return ours, theirs


def pair(name, *arguments, **options):
    return with_the_same_weights(*(getattr(module, name)(*arguments, **options) for module in (nn, torch.nn)))


def assert_same_function(ours, theirs, shape):
    x = (torch.randn(shape) * 2 + 1).requires_grad_()
    own = Tensor(x.detach().numpy(), requires_grad=True)
    result, expected = ours(own), theirs(x)
    assert_close(result, expected)
    slope = torch.randn(expected.shape)
    expected.backward(slope)
    result.backward(Tensor(slope.numpy()))
    assert_close(own.grad, x.grad)
    for name, parameter in theirs.named_parameters():
        assert_close(getattr(ours, name).grad, parameter.grad)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Conv1d", (4, 6, 3, 2, 1), {}, (2, 4, 9)),
        ("Conv1d", (4, 6, 4), {"padding": "same", "dilation": 3}, (4, 9)),
        ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, False), {}, (2, 4, 7, 8)),
        ("Conv2d", (4, 6, (2, 5)), {"padding": "same"}, (2, 4, 7, 8)),
        ("Conv2d", (4, 4, 3), {"padding": "valid", "groups": 4}, (4, 7, 8)),
        ("Conv2d", (2, 3, 3), {"padding": (1, 2), "padding_mode": "reflect"}, (2, 2, 5, 6)),
        ("Conv2d", (2, 3, (2, 3)), {"padding": "same", "padding_mode": "circular"}, (2, 2, 5, 6)),
        ("Conv3d", (2, 3, 2), {"padding": (1, 0, 2), "padding_mode": "replicate"}, (2, 2, 3, 4, 5)),
        ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), {}, (2, 4, 5)),
        ("ConvTranspose2d", (4, 6, (3, 2), (2, 3), (1, 0), (0, 2)), {"groups": 2, "dilation": 2}, (2, 4, 3, 4)),
        ("ConvTranspose3d", (2, 3, 2, 2), {"bias": False}, (2, 2, 3, 2)),
        ("GroupNorm", (2, 6), {}, (3, 6, 4, 5)),
        ("GroupNorm", (2, 6, 0.1, False), {}, (3, 6)),
        ("BatchNorm1d", (4,), {"momentum": None}, (5, 4)),
        ("BatchNorm2d", (4, 0.1), {"momentum": 0.3}, (3, 4, 2, 5)),
        ("BatchNorm2d", (4,), {"track_running_stats": False}, (3, 4, 2, 5)),
        ("BatchNorm3d", (4,), {"affine": False}, (1, 4, 2, 3, 2)),
    ],
)
def test_layer_follows_pytorch_in_both_modes(name, arguments, options, shape):
    ours, theirs = pair(name, *arguments, **options)
    for is_training in (True, True, False):
        with Tensor.train(is_training):
            assert_same_function(ours, theirs.train(is_training), shape)
    for key, buffer in theirs.named_buffers():
        assert_close(getattr(ours, key), buffer)
        assert getattr(ours, key).requires_grad is False


def test_instance_norm_matches_pytorch():
    assert_same_function(
        *with_the_same_weights(nn.InstanceNorm(3), torch.nn.InstanceNorm2d(3, affine=True)), (2, 3, 4, 5)
    )


def test_layer_norm_2d_normalises_the_channels():
    ours, theirs = with_the_same_weights(nn.LayerNorm2d(3), torch.nn.LayerNorm(3))
    x = torch.randn(2, 3, 4, 5)
    assert_close(ours(Tensor(x.numpy())), theirs(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_lstm_cell_matches_pytorch_over_several_steps(batch):
    ours, theirs = pair("LSTMCell", 3, 4)
    own = state = None
    for x in torch.randn(3, *batch, 3):
        own, state = ours(Tensor(x.numpy()), own), theirs(x, state)
    (own[0] * own[1]).sum().backward()
    (state[0] * state[1]).sum().backward()
    for result, expected in [*zip(own, state), (ours.weight_hh.grad, theirs.weight_hh.grad)]:
        assert_close(result, expected)


def test_padding_row_of_an_embedding_is_zero_and_gets_no_gradient():
    layer = nn.Embedding(num_embeddings=3, embedding_dim=2, padding_idx=-1)
    assert layer.weight[2].tolist() == [0, 0]
    assert layer(Tensor([0, 2, 0, 1])).sum().gradient(layer.weight)[0].tolist() == [[2, 2], [1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [("Conv2d", (8, 400, 3), {"groups": 2}), ("ConvTranspose1d", (8, 400, 3), {}), ("LSTMCell", (9, 100), {})],
)
def test_initial_values_span_pytorchs_range(name, arguments, options):
    Tensor.manual_seed(0)
    ours = getattr(nn, name)(*arguments, **options)
    for key, value in getattr(torch.nn, name)(*arguments, **options).state_dict().items():
        own = getattr(ours, key).numpy()
        np.testing.assert_allclose([own.min(), own.max()], [value.min(), value.max()], rtol=0.05)


def test_batch_norm_of_large_halves_does_not_overflow():
    with Tensor.train():
        result = nn.BatchNorm(sz=1)(Tensor([[3000], [-3000]], dtype="float16"))
    assert (result.dtype, result.tolist()) == (td.dtypes.float16, [[1], [-1]])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups to divide"),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), "stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), "'same' or 'valid'"),
        (lambda: nn.Conv2d(3, 4, 3, stride=(1, 1, 1)), "stride to be 1 or 2 integers"),
        (lambda: nn.Conv2d(3, 4, 3)(Tensor.ones(3, 3)), "needs 4 axes"),
        (lambda: nn.GroupNorm(4, 6), "divide 6 channels"),
        (lambda: nn.BatchNorm(1)(Tensor.ones(2, 3)), r"needs \(batch, 1, ...\)"),
        (lambda: nn.BatchNorm(3)(Tensor.ones(1, 3)), "more than one value"),
        (lambda: nn.InstanceNorm(3)(Tensor.ones(2, 3, 1)), "more than one value"),
        (lambda: nn.LSTMCell(2, 3)(Tensor.ones(4, 2), (Tensor.ones(4, 3), Tensor.ones(1, 3))), "h and c of shape"),
    ],
)
def test_bad_arguments_are_refused(fault, message):
    with Tensor.train(), pytest.raises(ValueError, match=message):
        fault()
