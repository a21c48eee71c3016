"""Headless Chromium, driven through chromedriver's WebDriver protocol on loopback."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support.project import PATIENCE, wait_for

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    def __init__(self, client):
        self._client = client

    def _post(self, path, **body):
        response = self._client.post(path, json=body)
        assert response.is_success, response.text[:1000]
        return response.json()["value"]

    def _devtools(self, command, **parameters):
        return self._post("goog/cdp/execute", cmd=command, params=parameters)

    def look(self, width, scheme, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **metrics)
        self._devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def open(self, file):
        self._post("url", url="about:blank")
        self.take_requests()
        self._post("url", url=file.as_uri())

    def evaluate(self, expression):
        return self._post("execute/sync", script=f"return {expression}", args=[])

    def _element(self, xpath):
        (element,) = self._post("element", using="xpath", value=xpath).values()
        return f"element/{element}"

    def click(self, xpath):
        self._post(f"{self._element(xpath)}/click")

    def type(self, xpath, text):
        self._post(f"{self._element(xpath)}/value", text=text)

    @property
    def visible_text(self):
        return self.evaluate("document.body.innerText")

    def take_requests(self):
        """The addresses that the page has asked for since the last call, also those that it was denied."""
        events = (json.loads(entry["message"])["message"] for entry in self._post("se/log", type="performance"))
        return [each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"]

    def take_complaints(self):
        """Script errors, and what the page's policy has blocked."""
        return [entry["message"] for entry in self._post("se/log", type="browser")]

    def screenshot(self):
        return base64.b64decode(self._devtools("Page.captureScreenshot")["data"])


@contextmanager
def chromium(scratch):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium or chromedriver is not installed; .ci/run installs them")
    flags = [*_FLAGS, f"--user-data-dir={scratch / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    wanted = {
        "goog:chromeOptions": {"binary": program, "args": flags},
        "goog:loggingPrefs": {"performance": "ALL", "browser": "ALL"},
    }
    log, env = scratch / "chromedriver.log", {"PATH": os.environ["PATH"], "HOME": str(scratch)}
    with log.open("w") as out, subprocess.Popen([driver, "--port=0"], stdout=out, stderr=out, env=env) as process:
        try:
            port = wait_for(lambda: re.search(r"successfully on port (\d+)\.", log.read_text()), log.read_text)[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as client:
                started = client.post("session", json={"capabilities": {"alwaysMatch": wanted}})
                assert started.is_success, started.text
                client.base_url = session = f"http://127.0.0.1:{port}/session/{started.json()['value']['sessionId']}"
                try:
                    yield Browser(client)
                finally:
                    client.delete(session)
        finally:
            process.terminate()
