"""An exported DLL, called from a Windows program under Wine. `make test-wine` runs this."""

from pathlib import Path

import pytest
from exporting.hosts import Refused, assert_all_close, cross_compile, run, sample, through_driver

import treadle as td
from treadle.exporting.linking import find_tools


def test_results_are_treadles_own_and_faults_are_statuses(tmp_path, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(Path(__file__).parents[2] / "build/wine/prefix"))
    (folder := tmp_path / "données").mkdir()
    zig, (function, calls, expected) = find_tools() / "zig", sample()
    td.export(function, *calls[0], path=folder / "model.dll", dynamic=True)
    cross_compile(folder, "x86_64-pc-windows-msvc")
    (folder / "c.def").write_text("LIBRARY ucrtbase.dll\nEXPORTS\nfopen\nfread\nfwrite\nfclose\nmalloc\n")
    run(folder, zig, "dlltool", "-m", "i386:x86-64", "-d", "c.def", "-l", "c.lib")
    run(folder, zig, "lld-link", "/entry:main", "/subsystem:console", "driver.o", "model.lib", "c.lib")
    assert_all_close(through_driver(folder, calls, "wine", "driver.exe"), expected)
    with pytest.raises(Refused, match="BAD_INDEX"):
        through_driver(folder, [(calls[0][0] + 1200, calls[0][1])], "wine", "driver.exe")
    (folder / "model.dll.weights").unlink()
    with pytest.raises(Refused, match=r"BAD_WEIGHTS.*données"):
        through_driver(folder, calls, "wine", "driver.exe")
