"""Headless Chromium, and the few things that tests do with a page."""

import json
import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--window-size=1440,1000",
]  # fmt: skip


class Browser:
    def __init__(self, downloads):
        binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
        assert binary and driver, "the viewer's tests need chromium and chromedriver on PATH: run `make test`"
        options = webdriver.ChromeOptions()
        options.binary_location = binary
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # As root, Chromium starts no other way.
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        self.driver, self.downloads = webdriver.Chrome(options, webdriver.ChromeService(driver)), downloads

    def wait(self, condition):
        return WebDriverWait(self.driver, 60, poll_frequency=0.02).until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.wait(lambda: self.all(selector))[0]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return self.driver.execute_script(script, selector)

    def open(self, path, route=""):
        self.driver.get("about:blank")
        self.driver.get(f"{path.as_uri()}#{route}")
        self.one("#view[data-route]")

    def labelled(self, selector, text):
        return self.all(selector)[[text in each for each in self.texts(selector)].index(True)]

    def press(self, selector, text=""):
        self.labelled(selector, text).click()

    def after(self, action):
        """Does something that leads to another view, and waits for that view."""
        self.driver.execute_script("delete document.getElementById('view').dataset.route")
        action()
        self.one("#view[data-route]")

    def follow(self, selector, text=""):
        self.after(lambda: self.press(selector, text))

    def reload(self):
        self.after(self.driver.refresh)

    def back(self):
        self.after(self.driver.back)

    def rows(self, selector):
        """The text of each cell, in each row of the tables under `selector`."""
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(c => c.textContent))"
        )
        return self.driver.execute_script(script, f"{selector} tbody tr")

    def tile(self, label):
        return self.labelled(".tile", label).text.split("\n")

    def in_sight(self, selector):
        """The text of each element that neither the window nor any box around it clips."""
        script = """
            const lies = (inner, outer) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1
              && inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
            const fits = (own, box) => !box || ((getComputedStyle(box).overflow === "visible"
              || lies(own, box.getBoundingClientRect())) && fits(own, box.parentElement));
            const isSeen = (each, own = each.getBoundingClientRect()) => own.width && fits(own, each.parentElement);
            return [...document.querySelectorAll(arguments[0])].filter((each) => isSeen(each))
              .map((each) => each.textContent);
        """
        return self.driver.execute_script(script, selector)

    def exported_trace(self):
        (path := self.downloads / "treadle-trace.json").unlink(missing_ok=True)
        self.press("#export")
        self.wait(lambda: path.exists() and path.stat().st_size)
        return path.read_bytes()

    def exported_events(self):
        return json.loads(self.exported_trace())["traceEvents"]

    def search(self, query):
        (box := self.one("#search")).clear()
        box.send_keys(query)
        self.wait(lambda: self.one("#results").get_attribute("data-query") == query)

    def console(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]
