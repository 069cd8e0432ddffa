"""Headless Chromium, and the few things that tests do with a page."""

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

    def follow(self, selector, text=""):
        """Presses something that leads to another view, and waits for that view."""
        self.driver.execute_script("delete document.getElementById('view').dataset.route")
        self.press(selector, text)
        self.one("#view[data-route]")

    def search(self, query):
        (box := self.one("#search")).clear()
        box.send_keys(query)
        self.wait(lambda: self.one("#results").get_attribute("data-query") == query)

    def console(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]
