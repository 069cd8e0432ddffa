"""Jobs of several processes under mpiexec."""

import sys

import numpy as np
import pytest
from sharding.jobs import (
    EXAMPLE,
    TESTS,
    assert_ended_with_its_checkpoint,
    assert_fails_with,
    assert_finishes,
    launch,
    losses,
    run,
)

ON_GPUS = {"script": TESTS / "sharding/on_gpus.py", "TREADLE_DEV": ""}


@pytest.mark.long
def test_the_example_gives_the_losses_of_one_process():
    expected = losses(*run([sys.executable, EXAMPLE]))
    assert len(expected) == 5 and expected[-1] < 0.1
    for count in (2, 4):
        np.testing.assert_allclose(losses(*launch(count, script=EXAMPLE)), expected, 1e-3)


@pytest.mark.parametrize(("device", "count", "scenarios"), [("REF", 3, "reference"), ("CPU", 2, "compiled,searched")])
def test_ranks_compute_what_one_device_does(device, count, scenarios, tmp_path):
    assert_finishes(device, count, scenarios, tmp_path)


@pytest.mark.parametrize(
    ("how", "message"),
    [("exception", "ValueError: the data ran out"), ("exit", "the data ran out"), ("kill", "signal 9")],
)
def test_a_rank_that_fails_ends_the_job(how, message, tmp_path):
    status, printed = launch(2, "failing", tmp_path, how, DEV="REF")
    assert_ended_with_its_checkpoint(status, printed, tmp_path)
    assert message in printed
    assert how == "exit" or "has exited" not in printed


def test_a_read_on_one_rank_only_raises(tmp_path):
    assert_fails_with("rank 1 has exited, and rank 0 needs it", "REF", "lone_read", tmp_path)


def test_ranks_that_compute_different_things_raise(tmp_path):
    assert_fails_with("are about to compute different things", "REF", "out_of_step", tmp_path)


@pytest.mark.parametrize("scenario", ["own_gpus", "unknown_launcher"])
def test_each_rank_opens_only_its_own_gpu(scenario, tmp_path):
    assert_finishes("", 2, scenario, tmp_path, **ON_GPUS)


@pytest.mark.parametrize(
    "scenario", ["nccl", "nccl_is_wrong", pytest.param("nccl_does_not_start", marks=pytest.mark.long)]
)
def test_nccl_makes_the_sums_if_it_passes_its_check_on_every_rank(scenario, tmp_path):
    assert_finishes("", 2, scenario, tmp_path, **ON_GPUS)


@pytest.mark.parametrize("scenario", ["taken", "absent"])
def test_all_ranks_raise_if_one_cannot_use_its_gpu(scenario, tmp_path):
    assert_finishes("", 2, scenario, tmp_path, **ON_GPUS)
