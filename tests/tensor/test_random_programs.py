import pytest
from fuzz.program_generator import Program
from fuzz.programs import check, failure

from treadle import Context


@pytest.mark.parametrize("seed", range(50))
def test_small_program_matches_numpy(seed):
    assert not (report := failure(seed)), report


@pytest.mark.parametrize("seed", range(100, 112))
def test_program_on_threads_matches_numpy(seed):
    with Context(THREADS=3):
        assert not (report := failure(seed, steps=8, large=True)), report


@pytest.mark.parametrize("seed", range(200, 220))
def test_jitted_program_matches_plain_execution(seed):
    assert not (report := failure(seed, steps=10, jit=True)), report


def test_one_wrong_element_is_noticed():
    program = Program(0)
    _, values, error = program.expected[0]
    values.flat[-1] = values.flat[-1] == 0 if not error else values.flat[-1] + 3 * error
    with pytest.raises(AssertionError, match="Mismatched elements: 1 "):
        check(program)
