"""Drives the Chromium on PATH with Playwright."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def launch_chromium():
    """Yield a browser. Without Chromium, skip the test, or in CI fail it."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_page(browser, url, scheme="light", width=1180, height=700):
    """Yield the page at `url`. Fail if it logs an error (such as for its CSP), opens a dialog or loads another URL."""
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": height})
    errors = []

    def abort_request(route):
        errors.append(route.request.url)
        route.abort()

    page.route(lambda request_url: not request_url.startswith(url), abort_request)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    try:
        page.goto(url)
        yield page
    finally:
        page.close()
    assert not errors
