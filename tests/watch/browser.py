"""Headless Chromium under Selenium, confined to loopback."""

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.processes import wait_until

DRIVER = "/usr/bin/chromedriver"
"""Debian's. Without a path, Selenium would download a driver and send usage statistics."""

FLAGS = [
    "--headless",
    # Its sandbox does not start as root or in most containers.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,1400",
]


class Browser(webdriver.Chrome):
    """Its profile and its downloads go into `folder`."""

    def __init__(self, folder):
        self.folder = folder
        options = webdriver.ChromeOptions()
        for flag in (*FLAGS, f"--user-data-dir={folder / 'profile'}"):
            options.add_argument(flag)
        options.add_experimental_option("prefs", {"download.default_directory": str(folder)})
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        super().__init__(options, webdriver.ChromeService(DRIVER))

    def find(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Of the visible matches, read at one moment: the page may replace them at any time."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(element => element.checkVisibility()).map(element => element.innerText)"""
        return self.execute_script(script, selector)

    def text(self):
        return self.texts("body")[0]

    def expect(self, text):
        """Waits until the text is visible."""
        wait_until(lambda: text in self.text(), repr(text))

    def errors(self):
        """What the console has shown since the last call."""
        return [entry["message"] for entry in self.get_log("browser")]

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
