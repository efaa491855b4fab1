"""A headless Chromium for the tests of our pages. It reaches no network, and neither does its driver."""

import os
import shutil
import tempfile
from contextlib import contextmanager

import pytest

_FLAGS = (
    *("--headless", "--disable-gpu", "--mute-audio", "--no-first-run", "--window-size=1100,800"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-proxy-server", "--remote-debugging-pipe", "--disable-dev-shm-usage"),
    # With the older ~NOTFOUND, the resolver still probes for a route to a public IPv6 address.
    "--host-resolver-rules=MAP * ^NOTFOUND",
)


@contextmanager
def chromium():
    """Yield a driver, or skip the test. With both programs named, Selenium never looks for a download."""
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs `chromium` and `chromedriver` on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in _FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:  # As root it does not start otherwise.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with tempfile.TemporaryDirectory() as profile, pytest.MonkeyPatch.context() as patch:
        options.add_argument(f"--user-data-dir={profile}")
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("no_proxy", "localhost")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            yield browser
