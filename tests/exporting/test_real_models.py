"""Whole models, called from C."""

import sys
from pathlib import Path

import numpy as np
import pytest
from exporting.hosts import Refused, assert_all_close, from_c, run
from huggingface_hub import hf_hub_download

import treadle as td
from treadle import Tensor, models, nn
from treadle.cli.main import main

pytestmark = pytest.mark.long
EXAMPLE = Path(__file__).parents[2] / "examples/embed"


def test_minilm_at_varying_sizes(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert main(["export", path, "--output", str(tmp_path / "model.so")]) == 0
    model, generator = td.onnx.load(path), np.random.default_rng(0)
    texts = [generator.integers(0, 30522, shape) for shape in ((1, 1), (1, 7), (3, 1), (2, 16), (1, 300), (17, 20))]
    calls = [(ids, (ids > 3000) * 1, ids % 2) for ids in texts]
    expected = [model(dict(zip(model.inputs, call)))["last_hidden_state"].numpy() for call in calls]
    assert_all_close(from_c(tmp_path, calls), expected)
    with pytest.raises(Refused, match=r"BAD_SIZE.*512"):
        from_c(tmp_path, [[np.ones((1, 513), np.int64)] * 3])


def test_resnet_and_a_step_of_its_training(tmp_path):
    model, generator = models.ResNet(18, 10), np.random.default_rng(0)
    images = generator.standard_normal((2, 3, 224, 224), np.float32)
    td.export(model, images, path=tmp_path / "model.so")
    assert_all_close(from_c(tmp_path, [[images]]), [td.jit(model)(Tensor(images)).numpy()])

    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=0.001, momentum=0.9)

    @Tensor.train()
    def step(images, labels):
        optimizer.zero_grad()
        loss = model(images).cross_entropy(labels).backward()
        optimizer.step()
        return loss

    calls = [(generator.standard_normal((8, 3, 64, 64), np.float32), np.arange(8)) for _ in range(3)]
    td.export(step, *calls[0], path=tmp_path / "model.so")
    jitted = td.jit(step)
    assert_all_close(from_c(tmp_path, calls), [jitted(*map(Tensor, call)).numpy() for call in calls], 1e-3)


def test_the_example_finds_the_like_sentence(tmp_path):
    run(tmp_path, sys.executable, EXAMPLE / "export_minilm.py")
    run(
        tmp_path,
        "gcc",
        "-Wall",
        "-Werror",
        "-I.",
        EXAMPLE / "embed.c",
        "./minilm.so",
        "-Wl,-rpath,$ORIGIN",
        "-o",
        "embed",
    )
    lines = run(tmp_path, "./embed", "A cat sat on the mat.", "A kitten is on a rug.", "Prices rose in March.")
    same, like, unlike = (float(line.split()[0]) for line in lines.splitlines())
    assert same == 1 and like > 0.5 and unlike < 0.1
