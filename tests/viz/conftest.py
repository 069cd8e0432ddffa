import pytest
from viz.browser import Browser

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
