"""The page, driven in headless Chromium."""

import runpy

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from tensor.oracle import normal
from viz.pages import parts_of

import treadle as td
from treadle import Tensor, viz

MARKUP = "</script><img src=x onerror=console.error(1)><!-- $script ${1} é"
SCRIPT = f"""
import treadle as td
from treadle import Tensor

x, w = Tensor.ones(8, 16).contiguous().realize(), Tensor.ones(16, 16).contiguous().realize()
raised = (x * 1).exp()
hidden = raised @ w  # {MARKUP}
hidden.realize()


def shrink(_):
    x.assign(x * 0.5)


td.loop(5, shrink)
x.shard(("CPU", "CPU:1"), axis=0).sum(0).realize()

deep = x
for _ in range(30):
    deep = (deep @ w).tanh()
td.plan(deep)
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory, known_roofs):
    folder = tmp_path_factory.mktemp("page")
    (script := folder / "<img src=x onerror=console.error(2)>.py").write_text(SCRIPT, encoding="utf-8")
    with viz.record(path := folder / "page.html", title=MARKUP):
        runpy.run_path(str(script))
    return path


def test_a_kernel_opens_from_the_first_screen(browser, page):
    browser.open(page)
    assert browser.all(".roofline .dot") and browser.all(".roof") and browser.all("canvas.timeline")
    assert sum(float(text.strip("<%")) for text in browser.texts(".share")) == pytest.approx(100, abs=1)
    browser.follow("tr.clickable", "hidden = ")
    assert browser.all(".axis.role-VECTOR") and "Opt(OptOps.SPLIT" in browser.one(".opts").text
    browser.press(".opt", "as planned")
    assert browser.texts(".axis b") == ["8", "16", "16"]
    browser.one("body").send_keys(Keys.RIGHT)
    assert browser.all(".code .changed")
    for tab, expected in (("Lowered nest", "out0["), ("LLVM IR", "define i64"), ("Assembly", "ret")):
        browser.press(".choice button", tab)
        assert expected in browser.texts(".listing")[0]


def test_stepping_through_the_passes(browser, page):
    browser.open(page)
    browser.follow("tr.clickable", "hidden = ")
    browser.follow("td a", "Plan")
    assert "It is a result" in browser.one(".inspector").text
    browser.follow(".pass", "as written")
    written = len(browser.all(".node"))
    browser.follow("#next")
    assert browser.one("#step").text == "simplify" and "times_one" in browser.one(".rule").text
    assert len(browser.all(".node")) == written - 2
    browser.follow(".choice button", "Before")
    assert sorted(browser.texts(".node.removed .first")) == ["constant 1", "mul"]
    browser.follow(".pass", "fusion")
    browser.press(".node.stored", "exp")
    assert "a factor of a matrix product" in browser.one(".inspector").text


def test_search_finds_kernels_lines_and_ops(browser, page):
    browser.open(page)
    name = max(browser.texts("tr .kernel-name"), key=len)
    browser.search(name)
    browser.follow("#results a")
    assert browser.one("h1").text == name
    browser.search("SHRINK")
    assert "x.assign(x * 0.5)" in browser.one("#results").text
    browser.search("tanh float32")
    browser.follow("#results a", "tanh float32[8, 16]")
    assert browser.texts(".node.selected .first") == ["tanh"]
    browser.search("(no such thing")
    assert browser.one("#results").text == "Nothing matches."


def test_repeated_layers_are_folded_until_opened(browser, page):
    browser.open(page, f"plan/{len(parts_of(page.read_text('utf-8'))['index']['plans']) - 1}/0")
    folded, (label,) = len(browser.all(".node")), browser.texts(".node.fold")
    assert folded < 30 and label.startswith("\N{MULTIPLICATION SIGN} 2")
    browser.press(".controls button", "Fit")
    browser.press(".node.fold")
    assert browser.texts(".node .first").count("tanh") == 30
    browser.press(".controls button", "Fold repeats")
    assert len(browser.all(".node")) == folded


def test_every_view_opens_and_users_text_stays_text(browser, page):
    parts = parts_of(page.read_text("utf-8"))
    routes = ["time", "time?by=caller&clock=wall", "compiling", "kernel/99", "plan/99", "plan/0/99/99", "constructor"]
    for name, part in parts.items():
        if name != "index":
            steps = [*(f"/{at}" for at in range(len(part.get("passes", [])))), ""]
            routes += [name.replace("-", "/") + step for step in steps]
            routes += [f"{name.replace('-', '/')}/calls/{at}" for at in range(min(len(part.get("calls", [])), 4))]
    browser.open(page)
    visit = """
        const [routes, done] = arguments, seen = [];
        (async () => {
          for (const route of routes) {
            await show(route);
            seen.push([document.getElementById("view").textContent, document.images.length]);
          }
        })().then(() => done(seen), (error) => done(error.stack));
    """
    texts, images = zip(*browser.driver.execute_async_script(visit, routes))
    assert not any(images) and MARKUP in texts[0] and "<img src=x onerror=console.error(2)>.py:7" in texts[0]
    assert browser.one("#title").get_attribute("textContent") == MARKUP
    for label in ("allreduce (naive)", "copy to CPU", "loop \N{MULTIPLICATION SIGN} 5", "Open the body"):
        assert any(label in text for text in texts)
    assert not any(word in text for text in texts for word in ("undefined", "NaN", "null", "[object"))


def test_the_timeline_names_the_run_under_the_pointer_and_opens_it(browser, page):
    browser.open(page)
    canvas = browser.one("canvas")
    browser.driver.execute_script("arguments[0].scrollIntoView()", canvas)
    pointer = ActionChains(browser.driver, duration=0)
    pointer.move_to_element_with_offset(canvas, 0, 34 - canvas.size["height"] // 2).perform()
    name = browser.one("#tooltip b").text
    pointer.click().perform()
    browser.one("#step")
    assert name.startswith("Plan ") and browser.one("h2").text.startswith(f"{name}: calls")


def test_the_timeline_exports_as_a_chrome_trace(browser, page):
    browser.open(page)
    for label in ("By line", "Wall clock", "+"):
        browser.press(".tools button", label)
    events = browser.exported_events()
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    calls = [event for event in events if event["ph"] == "X" and lanes[event["tid"]] != "Plans"]
    assert {lanes[call["tid"]] for call in calls} == {"CPU", "CPU:1"}
    assert sum("x * 0.5" in call["args"].get("source", "") for call in calls if call["cat"] == "kernel") == 5
    kernels = parts_of(page.read_text("utf-8"))["index"]["kernels"]
    assert sum(call["dur"] for call in calls) == pytest.approx(sum(each["nanoseconds"] for each in kernels) / 1e3)
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") >= 4 * (8 * 16 + 16 * 16)


def test_a_plan_displays_as_its_picture(browser, tmp_path):
    plan = td.plan(Tensor(normal(8, 16)).exp() @ Tensor(normal(16, 16)))
    (path := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{plan._repr_html_()}", encoding="utf-8")
    browser.driver.get(path.as_uri())
    browser.driver.switch_to.frame(browser.one("iframe"))
    browser.one("#view[data-route]")
    assert len(browser.all(".node.kind-kernel")) == 2
    browser.follow(".pass", "fusion")
    assert browser.texts(".node.stored .first") == ["exp", "reduce sum"]


def test_a_page_of_nothing_says_so(browser, tmp_path):
    with viz.record(path := tmp_path / "empty.html"):
        Tensor([1.0]) + 1
    browser.open(path)
    assert "Nothing was computed" in browser.one("#view").text
