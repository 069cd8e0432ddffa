"""Finding one's way in the page: its address, its search, and what is in sight."""

import runpy

import pytest
from selenium.webdriver.common.keys import Keys

from treadle import viz

NAME = "an_experiment_with_" + "a_very_" * 10 + "long_name.py"
SCRIPT = f"""
from treadle import Tensor

x, w = Tensor.ones(8, 16).contiguous().realize(), Tensor.ones(16, 16).contiguous().realize()


def layer(x):
    return (x @ w).silu()


def network(x):
    return layer(layer(x).softmax())  # {"Far from the start. " * 12} needle {"Far from the end. " * 12}


network(x).realize()
for width in range(1, 12):
    Tensor.ones(3, *[2] * width).contiguous().cumsum(0).realize()
"""
DEEP = """
from treadle import Tensor

x, w = Tensor.ones(8, 16).contiguous().realize(), Tensor.ones(16, 16).contiguous().realize()
weights = [w.clone().realize() for _ in range(24)]
for weight in weights:
    x = x + (x.layernorm() @ weight).tanh()
Tensor.realize(*x.sum().gradient(*weights))
"""


def page_of(script, folder):
    (folder / NAME).write_text(script)
    with viz.record(path := folder / "page.html"):
        runpy.run_path(str(folder / NAME))
    return path


@pytest.fixture(scope="module")
def page(tmp_path_factory, known_roofs):
    return page_of(SCRIPT, tmp_path_factory.mktemp("page"))


def open_network(browser, page):
    browser.open(page)
    browser.follow("tr.clickable", "silu()")
    browser.follow("td a", "Plan")


def pressed(browser):
    return browser.texts("[aria-pressed=true], .opt.current")


@pytest.mark.parametrize("step", ["calls", "fusion"])
def test_the_selection_outlasts_reload_and_back(browser, page, step):
    def selection():
        return browser.texts(".node.selected, .inspector")

    open_network(browser, page)
    browser.follow(".pass", step)
    seen = [selection()]
    for at in (0, -1):
        browser.press(".controls button", "Fit")
        browser.all(".node.kind-kernel, .node.stored")[at].click()
        seen.append(selection())
    assert [len(each) for each in seen] == [1, 2, 2] and seen[1] != seen[2]
    browser.reload()
    assert selection() == seen[2]
    for earlier in (seen[1], seen[0]):
        browser.back()
        assert selection() == earlier


def test_the_code_tab_the_opt_step_and_the_ranking_outlast_reload_and_back(browser, page):
    browser.open(page)
    for label in ("By line", "Wall clock"):
        browser.press(".choice button", label)
    browser.reload()
    assert pressed(browser) == ["By line", "Wall clock"]
    browser.back()
    assert pressed(browser) == ["By line", "Runs only"]
    browser.back()
    browser.follow("tr.clickable", "silu()")
    browser.press(".opt", "as planned")
    browser.one("body").send_keys(Keys.RIGHT)
    stepped = pressed(browser)
    browser.press(".choice button", "Lowered nest")
    browser.reload()
    assert pressed(browser) == ["Lowered nest"]
    browser.back()
    assert pressed(browser) == stepped == ["Loops after each opt", browser.texts(".opt")[1]]
    browser.back()
    assert pressed(browser)[1] == "as planned"


@pytest.mark.parametrize("route", ["kernel/999", "kernel/length", "kernel/-1", "plan/999", "plan/length/calls"])
def test_an_address_that_names_nothing_says_so(browser, page, route):
    noun, given, *_ = route.split("/")
    browser.open(page, route)
    assert browser.one(".empty").text.startswith(f"There is no {noun} “{given}”. This page has ")
    browser.follow(".empty a")
    assert browser.all(".list .current")


def test_options_that_name_nothing_are_ignored(browser, page):
    for route in ("kernel/0?tab=length&step=length", "plan/0/length/length?use=length", "time?by=constructor"):
        browser.open(page, route)
        assert browser.all(".axes, .node, .ranking tr")


@pytest.mark.parametrize("op", ["matmul", "silu", "softmax"])
def test_search_finds_an_op_by_the_user_s_word_for_it(browser, page, op):
    browser.open(page)
    browser.search(f"{op} float32")
    assert "node" in browser.texts("#results h3")[0]
    browser.search(op)
    assert "kernel" in browser.texts("#results h3")[0]
    browser.follow("#results a")
    assert ("softmax()" if op == "softmax" else "silu()") in browser.one(".table").text


def test_search_counts_its_results_and_shows_the_rest(browser, page):
    browser.open(page)
    browser.search("cumsum")
    count = int(browser.texts("#results h3")[0].removesuffix(" kernels"))
    assert count > 8 == len(browser.all("#results section:first-child a"))
    browser.press("#results .more")
    assert len(browser.all("#results section:first-child a")) == count and browser.one("#results").is_displayed()


@pytest.mark.parametrize("query", ["needle", "network", "matmul", "long_name.py:12"])
def test_each_result_shows_what_matched(browser, page, query):
    browser.open(page)
    browser.search(query)
    assert all(query in text for text in browser.texts("#results a"))
    assert query in browser.in_sight("#results a:first-of-type mark")


def test_the_arrow_keys_choose_a_result(browser, page):
    browser.open(page)
    browser.search("cumsum")
    box, routes = browser.one("#search"), [each.get_attribute("href") for each in browser.all("#results a")]
    for keys, at in ((Keys.DOWN * 3, 3), (Keys.UP, 2), (Keys.DOWN * 6 + Keys.ENTER + Keys.UP, 7)):
        box.send_keys(keys)
        assert browser.one("#results .current").get_attribute("href") == routes[at]
    browser.after(lambda: box.send_keys(Keys.ENTER))
    assert browser.driver.current_url == routes[7]


def test_a_long_file_name_gives_way_to_the_line_number(browser, page):
    browser.open(page, "time?by=line")
    assert ":8" in browser.in_sight(".line-number")
    browser.follow("tr.clickable", "silu()")
    assert {":8", ":12", ":15"} <= set(browser.in_sight(".inspector .line-number"))
    assert browser.in_sight(".list .current .line-number") == [":15"]
    assert any(label.endswith("…:8") for label in browser.texts(".node text"))


def test_a_large_graph_opens_on_many_nodes_and_marks_the_fold_that_took_the_time(browser, known_roofs, tmp_path):
    browser.open(page_of(DEEP, tmp_path))
    browser.follow("tr.clickable", "tanh()")
    browser.follow("td a", "Plan")
    browser.follow(".pass", "calls")
    shares = {text: float(text.rpartition("· ")[2].partition("%")[0].strip("<")) for text in browser.texts(".node")}
    hottest = max(shares, key=shares.get)
    assert hottest in browser.in_sight(".node.hot") and len(browser.in_sight(".node")) >= 6
    marked = set(browser.texts(".node.hot"))
    assert browser.all(".node.fold") and all(
        (text in marked) == (share > 10) for text, share in shares.items() if share != 10
    )
    for step in ("as written", "fusion"):
        browser.follow(".pass", step)
        assert len(browser.in_sight(".node")) >= 10
