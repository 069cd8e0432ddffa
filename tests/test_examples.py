"""The scripts in examples/ run, and do what they say."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from treadle import Context
from treadle.models import HubUnreachableError

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    def printed_by(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except HubUnreachableError as error:
            pytest.skip(str(error))
        return capsys.readouterr().out

    return printed_by


@pytest.mark.long
def test_classify_image_names_what_is_in_the_photographs(run, tmp_path):
    assert re.search("palace|monastery|stupa|bell cote|lakeside", run("classify_image.py").splitlines()[0])
    Image.fromarray(load_sample_image("flower.jpg")).convert("RGBA").save(tmp_path / "flower.png")
    assert "daisy" in run("classify_image.py", tmp_path / "flower.png")


@pytest.mark.parametrize("flags", [(), ("--autocast", "bfloat16")], ids=["float32", "bfloat16"])
def test_train_digits_reaches_97_percent(run, flags):
    assert float(re.search(r"held-out digits: ([\d.]+)%", run("train_digits.py", *flags))[1]) >= 97


def test_gaussian_process_finds_the_noise_and_the_feature_that_matters(run):
    found = re.search(r"lengths (\S+) and (\S+), noise (\S+)\nheld-out error (\S+),", run("gaussian_process.py"))
    first, second, noise, error = map(float, found.groups())
    assert second > 5 * first and 0.08 < noise < 0.12 and error < 0.05


@pytest.mark.long
def test_fourier_operator_carries_over_to_a_finer_grid(run):
    assert float(re.search(r"as fine: ([\d.]+)%", run("fourier_operator.py"))[1]) < 3


@pytest.mark.long
def test_finetune_lora_learns_its_answers_on_quantised_weights(run):
    printed = run("finetune_lora.py", "--quantize", "q8_0")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 10
    assert "Treadle is a tensor compiler" in printed and "It is written in Python" in printed


@Context(THREADS=2)  # Each thread has scratch of its own.
def test_attention_variants_are_one_kernel_each(run):
    rows = re.findall(
        r"kernels (\d+), scratch (\S+) MB;.* scratch (\S+) MB; difference (\S+)", run("attention_variants.py")
    )
    assert len(rows) == 5
    for kernels, scratch, unfused_scratch, difference in (map(float, row) for row in rows):
        assert kernels == 1 and scratch < 1 and unfused_scratch > 64 and difference < 1e-4
