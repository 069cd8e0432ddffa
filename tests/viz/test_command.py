"""`treadle viz` and VIZ=1, as a user runs them."""

import os
import subprocess
import sys

import pytest
from viz.pages import line_of, parts_of

from treadle.cli.main import main

SCRIPT = """
import sys, threading
from treadle import Tensor
from neighbour import FACTOR

worker = threading.Thread(target=lambda: (Tensor([1.0, 2.0]) * FACTOR).realize())
worker.start()
worker.join()
print(__name__, sys.argv[1:])
raise LookupError("the script's own")
"""


def run(folder, *arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def test_a_script_runs_as_python_would_run_it_and_a_failure_keeps_its_page(tmp_path):
    (folder := tmp_path / "my code").mkdir()
    (folder / "script.py").write_text(SCRIPT)
    (folder / "neighbour.py").write_text("import os\nos.chdir('my code')\nFACTOR = 3")
    done = run(
        tmp_path, "-m", "treadle", "viz", "--output", "out.html", "my code/script.py", "--output", "x", DEV="SIM"
    )
    assert (done.returncode, done.stdout) == (1, "__main__ ['--output', 'x']\n")
    assert "LookupError: the script's own" in done.stderr and "runpy" not in done.stderr
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "out.html"]
    index = parts_of((tmp_path / "out.html").read_text("utf-8"))["index"]
    assert index["title"] == "script.py" and "* FACTOR" in line_of(index, index["sites"][0]["places"][0])[0]


def test_the_setting_writes_a_page_with_measured_roofs_at_exit(tmp_path):
    done = run(tmp_path, "-c", "import treadle; print((treadle.Tensor([1.0]) + 1).item())", VIZ="1")
    assert (done.stdout, done.stderr) == ("2.0\n", f"treadle: wrote {tmp_path / 'treadle-viz.html'}\n")
    index = parts_of((tmp_path / "treadle-viz.html").read_text("utf-8"))["index"]
    assert len(index["plans"]) == 1 and all(value > 0 for value in index["roofs"]["CPU"].values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "missing.py"),
        (["-o", "nowhere/page.html", "script.py"], "nowhere/page.html"),
        (["-o", ".", "script.py"], "Is a directory"),
        (["-o", "script.py", "script.py"], "would overwrite the script"),
    ],
)
def test_bad_paths_are_refused_before_the_script_runs(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (script := tmp_path / "script.py").write_text("print('ran')")
    assert main(["viz", *arguments]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out
    assert list(tmp_path.iterdir()) == [script] and script.read_text() == "print('ran')"
