import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    """Whatever a test does, no page may raise an error, break its policy or fetch from elsewhere."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda box: (box.type == "confirm" or faults.append(box.message), box.accept()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request",
            lambda sent: re.match(r"http://(127\.0\.0\.1|localhost):", sent.url) or faults.append(sent),
        )
        page.on("response", lambda answer: answer.status == 500 and faults.append(answer.url))
        yield page
        browser.close()
    assert faults == []
