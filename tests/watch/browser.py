"""Headless Chromium, through chromedriver's WebDriver protocol."""

import base64
import http.client
import json

from tests.processes import PATIENCE, wait_until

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


class Browser:
    """It ends with `host`. Its profile and its downloads go into `folder`."""

    def __init__(self, host, folder):
        driver = host.start("chromedriver", "--port=0")
        self._port = int(driver.expect(r"successfully on port (\d+)")[1])
        self._session = "/session"
        options = {
            "args": [*FLAGS, f"--user-data-dir={folder / 'profile'}"],
            "prefs": {"download.default_directory": str(folder)},
        }
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
        self._session += "/" + self._call("", capabilities={"alwaysMatch": wanted})["sessionId"]
        host.callback(self._call, "", "DELETE")

    def _call(self, route, method="POST", **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        try:
            connection.request(
                method, self._session + route, json.dumps(body) if method == "POST" else None
            )
            response = connection.getresponse()
            value = json.load(response)["value"]
        finally:
            connection.close()
        assert response.status == 200, value
        return value

    def _element(self, selector):
        (element,) = self._call("/element", using="css selector", value=selector).values()
        return f"/element/{element}"

    def open(self, url):
        self._call("/url", url=url)

    def evaluate(self, expression):
        return self._call("/execute/sync", script=f"return {expression}", args=[])

    def expect(self, text):
        """Waits until the text is visible."""
        wait_until(lambda: text in self.evaluate("document.body.innerText"), repr(text))

    def type(self, selector, text):
        self._call(self._element(selector) + "/value", text=text)

    def click(self, selector):
        self._call(self._element(selector) + "/click")

    def errors(self):
        """What the console has shown since the last call."""
        return [entry["message"] for entry in self._call("/se/log", type="browser")]

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call(
            "/goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params={"features": features}
        )

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._call("/screenshot", "GET")))
