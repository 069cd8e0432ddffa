"""What the page says of loops, opts, roofs, size classes, matrix units and compilations."""

import pytest
from selenium.webdriver.common.keys import Keys
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.viz import document

A, B = normal(32, 48), normal(48, 64)
TIMES = "\N{MULTIPLICATION SIGN}"


def test_a_loop_s_node_leads_to_its_body_as_written(browser, viewing):
    x, w = Tensor(A).realize(), Tensor(A).realize()

    def step(_):
        x.assign(x * 1 + w.exp())

    with viewing("plan/0/0"):
        td.loop(3, step)
    browser.press(".node", "loop 3")
    browser.follow(".open-body")
    assert browser.one("h2").text.startswith(f"Loop {TIMES} 3: as written")
    assert {"mul", "constant 1", "exp"} <= set(browser.texts(".node .first"))
    browser.follow("#next")
    assert not {"mul", "exp"} & set(browser.texts(".node .first"))
    browser.follow(".choice button", "Before")
    assert {"mul", "constant 1", "exp"} <= set(browser.texts(".node.removed .first"))
    browser.follow(".pass", "calls")
    browser.follow(".inspector a", "In Plan 1")
    browser.follow(".pass", "fusion")
    browser.press(".node", "loop 3")
    browser.follow(".open-body")
    assert browser.one("h2").text.startswith(f"Loop {TIMES} 3: calls")


@pytest.mark.parametrize(("starts", "title"), [([1], "4"), ([1, 4], "6 in 2 runs"), ([16], "0")])
def test_a_while_loop_is_titled_by_the_iterations_that_ran(browser, viewing, starts, title):
    with viewing("plan/0/calls"):
        for start in starts:
            assert td.while_loop(lambda x: x.sum() < 16, lambda x: x * 2, Tensor([start * 1.0]), 2000).item() == 16
    assert browser.texts(".node.kind-loop .first") == [f"loop {TIMES} {title}"]
    browser.follow(".list .nested")
    assert browser.one("h2").text.startswith(f"Loop {TIMES} {title}: calls")
    assert "at most 2,000" in browser.one(".inspector").text


def test_a_swap_marks_the_loops_that_it_moved(browser, viewing):
    with viewing("kernel/0"):
        td.plan((Tensor.empty(4, 6, 8) + Tensor.empty(4, 1, 8)).contiguous(opts=[Opt(OptOps.SWAP, 0, 1)]))
    assert browser.one(".opt.current").text.startswith("SWAP")
    assert [line.split("< ")[1].strip(":") for line in browser.texts(".code .changed")] == ["6", "4"]
    browser.one("body").send_keys(Keys.LEFT)
    assert not browser.all(".code .changed")


def test_a_fused_kernel_s_opts_name_the_tensor_that_takes_them(browser, viewing):
    def program(finish):
        product = Tensor(A) @ Tensor(B)
        return finish(product.relu().sum(1))

    with viewing(), Context(PCONTIG=2):
        program(lambda result: result).realize()
    browser.follow("tr.clickable", "product = ")
    advice = browser.one(".pasting").text
    assert "float32[32] that sum makes" in advice and "product.relu().sum(1)" in advice and ".contiguous(" in advice
    text, axes = browser.one(".opts").text, browser.texts(".axis")
    opts = eval(text.removeprefix("opts="), {"Opt": Opt, "OptOps": OptOps, "AxisType": AxisType})
    with viewing(), Context(PCONTIG=2):
        assert_close(program(lambda result: result.contiguous(opts=opts)), (A @ B).clip(0).sum(1))
    browser.follow("tr.clickable", "product = ")
    assert opts and browser.texts(".axis") == axes
    assert browser.one(".pasting").text.startswith("They were given to contiguous at")


def test_opts_that_no_tensor_takes_say_so(browser, viewing):
    with viewing("kernel/0"):
        (x := Tensor(A)).sin().sum().gradient(x)[0].realize()
    assert "computes a gradient" in browser.one(".obstacle").text and ".contiguous(" not in browser.one(".pasting").text


def test_a_small_copy_is_in_cache_rather_than_over_the_roof(browser, viewing, monkeypatch):
    x = Tensor(A).realize()
    for memory, label, value in ((1e-9, "Memory roof", "In cache"), (1e9, "Of the memory roof", "0%")):
        monkeypatch.setattr(document, "roofs", lambda *_: {"compute": 1e12, "memory": memory})  # noqa: B023
        with viewing("kernel/0"):
            x.to("CPU:1").realize()
        assert browser.tile("roof")[:2] == [label, value]


def test_each_class_of_sizes_has_its_plan(browser, viewing):
    doubled = td.jit(lambda x: x * 2, dynamic=True)
    with viewing("compiling"):
        for rows in (3, 5, 20):
            doubled(Tensor(A[:rows]))
    (first, *_), (second, *_) = browser.rows(".compilations")
    assert "from 2 to 16" in first and "new classes" in second and "from 17 to 64" in second
    browser.follow("td a", "Plan 1")
    assert "from 2 to 16" in browser.one(".list .current").text
    assert "from 2 to 16" in browser.one(".size-class").text and "It ran with 3; 5." in browser.one(".size-class").text
    browser.press(".node.kind-kernel")
    browser.follow(".open-kernel")
    assert "from 2 to 16" in browser.one(".facts").text


@pytest.mark.parametrize(
    ("target", "dtype", "unit"),
    [("sm_80", td.dtypes.float16, "mma_16x8x16_f16"), ("amx", td.dtypes.bfloat16, "tdpbf16ps")],
)
def test_a_kernel_shows_its_matrix_unit(browser, viewing, target, dtype, unit):
    with viewing("kernel/0"), Context(DEV="SIM", TARGET=target):
        td.plan(Tensor.empty(128, 128, dtype=dtype) @ Tensor.empty(128, 128, dtype=dtype))
    browser.search(unit)
    browser.follow("#results a")
    assert browser.texts(".facts .unit") == [unit]


def test_each_compilation_has_its_reason_and_its_line(browser, viewing):
    @td.jit
    def step(x, rate):
        return x * rate

    x = Tensor(A).realize()
    with viewing():
        x.cos().realize()  # once
        for rate in (0.25, 0.5, 0.75):
            step(x, rate)  # again
    reasons = [event["args"]["reason"] for event in browser.exported_events() if event.get("cat") == "compile"]
    assert len(reasons) == 4 and "argument 'rate' changed from 0.25 to 0.5" in reasons[2]
    browser.follow(".tile a", "Why?")
    assert "1 compilation," in browser.labelled(".compilations", "# once").text
    again = browser.labelled(".compilations", "# again").text
    assert "3 compilations," in again and "argument 'rate' changed from 0.5 to 0.75" in again
    browser.follow("td a", "Plan 4")
    assert "changed from 0.5 to 0.75" in browser.one(".inspector .reason").text
