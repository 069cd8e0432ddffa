import contextlib

import pytest
from viz.browser import Browser

from treadle import viz
from treadle.runtime.compiling import compile_graph
from treadle.viz import document


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("downloads"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(chromium):
    """Every test that drives a page also finds its console empty."""
    yield chromium
    assert chromium.console() == []


@pytest.fixture(scope="module")
def known_roofs():
    """Measuring them takes longer than most tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "roofs", lambda *_: {"compute": 100, "memory": 10})
        yield


@pytest.fixture
def viewing(browser, known_roofs, tmp_path):
    """Records a block, and then opens its page at a route."""
    compile_graph.cache_clear()  # Otherwise the page would lack the compilations that an earlier test has made.

    @contextlib.contextmanager
    def view(route=""):
        with viz.record(path := tmp_path / "page.html"):
            yield
        browser.open(path, route)

    return view
