"""ResNet computes what the same weights do in PyTorch."""

import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_sample_image
from torch.nn import functional

import treadle as td
from treadle import Tensor, models, nn


def oracle(weights, x):
    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, index in np.ndindex(5, 36):
        if f"{(block := f'layer{stage}.{index}')}.conv1.weight" not in weights:
            continue
        stride = 2 if stage > 1 and index == 0 else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        branch = x
        for number, each in enumerate(strides, 1):
            branch = layer(
                branch if number == 1 else branch.relu(), f"{block}.conv{number}", f"{block}.bn{number}", each
            )
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + branch).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def test_logits_match_pytorch_on_the_real_weights(monkeypatch):
    name = "timm/resnet18.a1_in1k"
    try:
        model = models.load_resnet(name)
    except models.HubUnreachableError as error:
        pytest.skip(str(error))
    weights = safetensors.torch.load_file(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"))
    photograph = load_sample_image("china.jpg")[100:324, 100:324].transpose(2, 0, 1)[None]
    images = np.ascontiguousarray(photograph / 58 - 2, np.float32)
    np.testing.assert_allclose(td.jit(model)(Tensor(images)).numpy(), oracle(weights, torch.tensor(images)), 0, 1e-3)

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: pytest.fail("a cached model needs no hub"))
    models.load_resnet(name)


def test_bottleneck_model_loads_from_a_folder_of_weights_alone(tmp_path):
    torch.manual_seed(0)
    with nn.skip_init():
        shapes = {name: tensor.shape for name, tensor in nn.state.get_state_dict(models.ResNet(50, 7)).items()}
    weights = {
        name: torch.rand(shape) + 0.5 if len(shape) == 1 else torch.randn(shape) / np.prod(shape[1:]) ** 0.5
        for name, shape in shapes.items()
        if shape
    }
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    images = torch.randn(1, 3, 35, 33)
    with td.Context(DEV="REF"):
        logits = models.load_resnet(tmp_path)(Tensor(images.numpy())).numpy()
    expected = oracle(weights, images)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("depth", "count"), [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)]
)
def test_each_depth_has_the_published_number_of_parameters(depth, count):
    with nn.skip_init():
        tensors = nn.state.get_parameters(models.ResNet(depth))
    assert sum(tensor.numel() for tensor in tensors if tensor.requires_grad is not False) == count


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18"}, "unsupported architecture 'resnetblur18'"),
        ({"model_type": "resnet"}, "transformers' format"),
        ({}, "does not hold a ResNet"),
    ],
)
def test_another_model_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(models.ModelError, match=message):
        models.load_resnet(tmp_path)


def test_wrong_depth_and_channels_last_images_are_refused():
    with pytest.raises(td.ArgumentError, match="got 20"):
        models.ResNet(20)
    with nn.skip_init(), pytest.raises(td.ShapeError, match=r"\(batch, 3, height, width\), got \(1, 32, 32, 3\)"):
        models.ResNet()(Tensor.zeros(1, 32, 32, 3))
