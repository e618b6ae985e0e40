import os
import re
import shutil

import pytest

# Pages refresh themselves every two seconds. The tests need not wait that long.
FASTER_REFRESH = """
    const later = window.setTimeout;
    window.setTimeout = (action, ms) => later(action, action.name === "keepRefreshing" ? 400 : ms);
"""


@pytest.fixture(scope="module")
def browser():
    """One Chromium for a module's tests.

    It cannot last the whole session, because `asyncio.run` fails on a thread where Playwright is running.
    """
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A page with cookies of its own. It may not raise an error, break its policy or fetch from elsewhere."""
    faults = []
    page = browser.new_page()
    page.add_init_script(f"{{{FASTER_REFRESH}}}")
    page.on("pageerror", faults.append)
    page.on("dialog", lambda box: (box.type == "confirm" or faults.append(box.message), box.accept()))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on(
        "request", lambda sent: re.match(r"http://(127\.0\.0\.1|localhost):", sent.url) or faults.append(sent)
    )
    page.on("response", lambda answer: answer.status == 500 and faults.append(answer.url))
    yield page
    page.unroute_all(behavior="wait")  # A handler that outlived its page would fail the next test.
    page.close()
    assert faults == []
