"""What takes too long for every run of the tests: make test-sharding-long"""

import pytest
from fuzz.shardings import group
from sharding.jobs import assert_fails_with, assert_finishes
from sharding.test_models import shard_by_heads
from sharding.training import Rich, Training, assert_trained_alike

from treadle import models


@pytest.mark.parametrize("count", [2, 3])
def test_tensor_parallel_smollm2_gives_the_same_tokens(count):
    model, prompt = models.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=512), "Explain why the sky is blue."
    expected = "".join(model.generate(prompt, 32))
    shard_by_heads(model.session.decoder, group("CPU", count))
    assert "".join(model.generate(prompt, 32)) == expected


@pytest.mark.parametrize(("style", "mode"), [("data", "loop"), ("tensor", "plain"), ("parameters", "jit")])
def test_compiled_training_matches_one_device(style, mode):
    expected = Training(Rich, "adam", "REF").run("plain")
    assert_trained_alike(Training(Rich, "adam", group("CPU", 3), style).run(mode), expected)


@pytest.mark.parametrize(("device", "count", "seeds"), [("REF", 4, 200), ("CPU", 2, 30)])
def test_ranks_compute_what_one_device_does(device, count, seeds, tmp_path):
    assert_finishes(device, count, "thorough", tmp_path, seeds, seconds=1200)


@pytest.mark.parametrize("device", ["SIM", "CL"])
def test_ranks_on_other_back_ends(device, tmp_path):
    assert_finishes(device, 2, "compiled", tmp_path, POCL_DEVICES="pthread pthread")


@pytest.mark.parametrize(
    ("scenario", "device", "message"),
    [
        ("early", "REF", "ValueError: there is no data"),
        ("late", "REF", "rank 0 waited 0.2 seconds"),
        ("stray_index", "CPU", "index 9 is out of range"),
    ],
)
def test_ranks_raise_instead_of_hanging(scenario, device, message, tmp_path):
    assert_fails_with(message, device, scenario, tmp_path)


def test_waiting_for_a_rank_that_never_joins_has_a_limit(tmp_path):
    assert_fails_with("Timeout", "REF", "early", tmp_path, "exit", TREADLE_TIMEOUT="1")
