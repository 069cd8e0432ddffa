"""`treadle devices`."""

import pytest

from treadle.cli.main import main


@pytest.mark.parametrize(("name", "ending"), [([], "`treadle devices` lists them.\n"), (["cpu"], ", got CPU.\n")])
def test_a_check_needs_the_name_of_a_gpu(name, ending, capsys):
    assert main(["devices", *name, "--check"]) == 1
    error = capsys.readouterr().err
    assert "--check needs the name of a GPU" in error and error.endswith(ending)
