"""Which line the page gives the time to, and that its totals count everything."""

import inspect
import re

import pytest
from tensor.oracle import normal
from viz.pages import parts_of

import treadle as td
from treadle import Context, Tensor
from treadle.support import recorder as recording
from treadle.viz import page

A, B = normal(12, 20), normal(20, 20)


def calls_by_mark(browser):
    """The calls of each ranked line that ends in a comment."""
    return {line.rpartition("# ")[2]: int(calls) for line, _, _, calls, _ in browser.rows(".ranking") if "# " in line}


def test_time_belongs_to_the_line_that_ran_when_a_plan_is_shared(browser, viewing):
    x, w = Tensor(A).realize(), Tensor(B).realize()
    with viewing("time?by=line"):
        print((x @ w).relu().sum(1).numpy())  # before
        for _ in range(90):
            (x @ w).relu().sum(1).numpy()  # inside
    calls = calls_by_mark(browser)
    assert calls["inside"] == 90 * calls["before"]
    browser.follow("tr.clickable", "# inside")
    assert "# inside" in browser.one(".inspector").text and "# before" not in browser.one(".inspector").text
    browser.press(".back")
    assert len(browser.texts(".list .item")) == 1 and len(browser.texts(".use")) == 2
    browser.follow(".use", "# before")
    browser.reload()
    browser.press(".node.kind-kernel")
    assert "# before" in browser.one(".inspector").text and "# inside" not in browser.one(".inspector").text


def equal_jitted_functions(x):
    first = td.jit(lambda x: x.exp())  # first
    second = td.jit(lambda x: x.exp())  # second
    first(x), second(x), second(x), second(x)


def one_family(x):
    for rows in (2, 3, 4):
        x[:rows].exp().realize()  # first
    for rows in range(3, 12):
        x[:rows].exp().realize()  # second


def equal_loops(x):
    td.loop(2, lambda i: x[i].exp()).realize()  # first
    for _ in range(3):
        td.loop(2, lambda i: x[i].exp()).realize()  # second


def equal_sharded_graphs(x):
    x = x.shard(("CPU", "CPU:1"), axis=0).realize()
    x.exp().realize()  # first
    for _ in range(3):
        x.exp().realize()  # second


@pytest.mark.parametrize("program", [equal_jitted_functions, one_family, equal_loops, equal_sharded_graphs])
def test_each_way_of_sharing_a_plan_keeps_the_lines_apart(browser, viewing, program):
    x = Tensor(A).realize()
    with viewing("time?by=line"):
        program(x)
    calls = calls_by_mark(browser)
    assert calls["second"] == 3 * calls["first"] > 0


@pytest.mark.parametrize("wrap", [lambda function: function, td.jit], ids=["plain", "jitted"])
def test_a_function_s_time_is_divided_among_its_callers(browser, viewing, wrap):
    x, loss = Tensor(A).realize(), wrap(lambda x: x.exp())
    with viewing("time?by=caller"):
        loss(x).realize()  # before
        for _ in range(9):
            loss(x).realize()  # inside
    assert calls_by_mark(browser) == {"before": 1, "inside": 9}


def test_debug_names_the_line_that_ran_too(capsys):
    x = Tensor(A).realize()
    with Context(DEBUG=2):
        (x * 3).realize()
        (x * 3).realize()
    here = inspect.currentframe().f_lineno
    assert re.findall(r"test_blame.py:(\d+)", capsys.readouterr().err) == [f"{here - 2}", f"{here - 1}"]


@pytest.mark.parametrize("room", [5, pytest.param(recording.MOST_LAPS, marks=pytest.mark.long)])
def test_compiling_counts_on_when_the_timeline_is_full_and_the_cut_is_marked(
    browser, viewing, monkeypatch, tmp_path, room
):
    monkeypatch.setattr(page, "Profile", lambda: recording.Profile(room=room))
    x = Tensor(A).realize()

    def negate(_):
        x.assign(-x)

    with viewing():
        td.loop(room + 2, negate)
        x.sin().realize()  # late
    index = parts_of((tmp_path / "page.html").read_text())["index"]
    assert len(index["compilations"]) == 2
    seconds, unit = browser.tile("Compiling")[1].split()
    spent = sum(each["end"] - each["start"] for each in index["compilations"])
    assert float(seconds) * {"µs": 1e3, "ms": 1e6, "s": 1e9}[unit] == pytest.approx(spent, rel=0.01)
    notice = f"Only the first {room:,} of {sum(kernel['count'] for kernel in index['kernels']):,} calls"
    assert notice in browser.one("#view").text

    slices = [event for event in browser.exported_events() if event["ph"] == "X"]
    (cut,) = (each for each in slices if each["cat"] == "cut")
    calls = [each for each in slices if each["cat"] in ("kernel", "copy")]
    late = [each for each in slices if each["cat"] == "compile"][-1]
    assert notice in cut["name"] and len(calls) == room and "# late" in late["args"]["source"]
    assert calls[-1]["ts"] <= cut["ts"] < late["ts"] + late["dur"] < cut["ts"] + cut["dur"]


@pytest.mark.long
def test_a_language_model_s_kernels_have_the_user_s_script(browser, viewing, tmp_path):
    from tiny_models import save_model  # It imports transformers, which is slow.

    from treadle import models

    save_model(tmp_path / "model")
    model = models.load(tmp_path / "model")
    with viewing():
        list(model.generate("One", max_tokens=3))  # first
        list(model.generate("Two", max_tokens=9))  # second
    lines = [row[0] for row in browser.rows(".ranking")]
    assert any("llama.py:" in line for line in lines) and all("test_blame.py:" in line for line in lines)
    assert len(browser.in_sight(".ranking .brief .line-number")) >= 3
    browser.press(".choice button", "By caller")
    calls = calls_by_mark(browser)
    assert calls["second"] > calls["first"] > 0
    browser.search("silu")
    browser.follow("#results a")
    assert "llama.py" in browser.one(".stack").text and "model.generate(" in browser.one(".stack").text
