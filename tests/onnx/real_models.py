"""Real models give what ONNX Runtime gives, to 1e-3. `make onnx-models` runs this, which downloads about 700 MB."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx_models import normal, oracle

import treadle as td


def assert_agrees(path, feeds):
    model, expected = td.onnx.load(path), oracle(path)
    for feed in feeds:
        ours = model(feed)
        error = max(np.abs(ours[name].numpy() - array).max() for name, array in expected(feed).items())
        kernels = len(td.plan(*model.lazy(feed).values()).calls)
        print(f"\n{path.name} at {next(iter(feed.values())).shape}: {kernels} kernels, error {error:.1e}", end="")
        assert error < 1e-3


def tokens(batch, length):
    generator = np.random.default_rng(length)
    mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
    ids, kinds = (generator.integers(0, count, (batch, length)) for count in (30522, 2))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": kinds}


def test_minilm():
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert_agrees(path, [tokens(*sizes) for sizes in [(1, 1), (1, 7), (3, 33), (1, 128), (8, 128), (2, 512)]])


class FirstOutput(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


def resnet18():
    """With random weights, and batch norms whose statistics are not the initial ones."""
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    torch.manual_seed(0)
    network = transformers.ResNetForImageClassification(config).train()
    network(torch.randn(4, 3, 64, 64))
    return network


NETWORKS = {
    "resnet18": (resnet18, (3, 224, 224)),
    "vit": (
        lambda: transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        (3, 224, 224),
    ),
    "whisper": (lambda: transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, (80, 3000)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NETWORKS)
def test_exported_from_pytorch(name, exporter, tmp_path):
    (make, shape), path = NETWORKS[name], tmp_path / f"{name}-{exporter}.onnx"
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": ({0: "batch"},)}
    else:  # This opset has neither LayerNormalization nor Gelu, so they come as plain operators.
        options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 14}
    torch.onnx.export(
        FirstOutput(make()).eval(), (torch.zeros(2, *shape),), path, input_names=["x"], verbose=False, **options
    )
    assert_agrees(path, [{"x": normal(batch, *shape)} for batch in (1, 3)])
