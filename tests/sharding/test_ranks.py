"""Jobs of several processes under mpiexec."""

import sys

import numpy as np
import pytest
from sharding.jobs import EXAMPLE, assert_ended_with_its_checkpoint, launch, losses, run


def test_the_example_gives_the_losses_of_one_process():
    expected = losses(*run([sys.executable, EXAMPLE]))
    assert len(expected) == 5 and expected[-1] < 0.1
    for count in (2, 4):
        np.testing.assert_allclose(losses(*launch(count, script=EXAMPLE)), expected, 1e-3)


@pytest.mark.parametrize(
    ("device", "count", "scenarios"), [("REF", 3, "reference"), ("CPU", 2, "compiled,searched"), ("SIM", 2, "compiled")]
)
def test_ranks_compute_what_one_device_does(device, count, scenarios, tmp_path):
    status, printed = launch(count, scenarios, tmp_path, DEV=device)
    assert (status, printed.count("finished")) == (0, count), printed


@pytest.mark.parametrize(
    ("how", "message"),
    [("exception", "ValueError: the data ran out"), ("exit", "the data ran out"), ("kill", "signal 9")],
)
def test_a_rank_that_fails_ends_the_job(how, message, tmp_path):
    status, printed = launch(2, "failing", tmp_path, how, DEV="REF")
    assert_ended_with_its_checkpoint(status, printed, tmp_path)
    assert message in printed


@pytest.mark.parametrize(
    ("scenario", "device", "message"),
    [
        ("lone_read", "REF", "rank 1 has exited, and rank 0 needs it"),
        ("out_of_step", "REF", "are about to compute different things"),
        ("late", "REF", "rank 0 waited 0.2 seconds"),
        ("stray_index", "CPU", "index 9 is out of range"),
    ],
)
def test_ranks_raise_instead_of_hanging(scenario, device, message, tmp_path):
    status, printed = launch(2, scenario, tmp_path, DEV=device, seconds=60)
    assert status != 0 and message in printed and "wrong:" not in printed.replace('"wrong:"', ""), printed
