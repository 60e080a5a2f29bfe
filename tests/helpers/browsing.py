"""Headless Chromium, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

HOSTILE = '</script><script>window.ran=1</script><!--<img src="data:," onerror="window.ran=1"><b id="bold">&amp;'


@contextmanager
def chromium():
    path = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        # Playwright passes --no-sandbox unless it is asked for the sandbox, which root cannot have.
        browser = driver.chromium.launch(executable_path=path, args=flags, chromium_sandbox=os.geteuid() != 0)
        yield browser
        browser.close()


@contextmanager
def visit(browser, url, width=1240, height=900):
    """A new visitor's page. It must ask for nothing beyond loopback, raise no error and run none of HOSTILE."""
    page, faults = browser.new_page(viewport={"width": width, "height": height}), []
    page.on("request", lambda r: urlsplit(r.url).hostname in (None, "127.0.0.1") or faults.append(r.url))
    page.on("pageerror", faults.append)
    page.set_default_timeout(60_000)
    page.goto(url)
    yield page
    assert page.evaluate("window.ran") is None and not page.locator("#bold").count()
    assert not faults
    page.close()
