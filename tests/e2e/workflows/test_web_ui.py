"""What Temporal's own Web UI shows of an item and a run, in a real browser."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = {"timeout": 60_000}


@pytest.fixture
def tab():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1400, "height": 1200})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page
        browser.close()


def current_details(tab, ui, id):
    tab.goto(f"{ui}/namespaces/default/workflows/{id}")
    tab.get_by_role("tab", name="User Metadata").click()
    return tab.frame_locator("iframe[src*='paused']").locator("main")


def offered_signals(tab):
    tab.get_by_role("button", name="More Actions").click()
    tab.get_by_text("Send a Signal").locator("visible=true").first.click()
    tab.locator("dialog[open] button:has(#signal-select)").click()
    options = tab.locator("dialog[open]").get_by_role("option")
    expect(options.first).to_be_visible(**PATIENCE)
    return {option.inner_text().split("\n")[0]: option for option in options.all()}


@pytest.mark.soak_only
def test_it_lists_the_signals_and_shows_dollar_signs_as_they_are(make_project, tab):
    project = make_project()
    project.write("""
        @llm
        def ask(prompt):
            reply = {"message": {"content": "Pay $5, not $401"}, "finish_reason": "stop"}
            usage = {"prompt_tokens": 1000, "completion_tokens": 100}
            return {"model": "gpt-4o-mini", "choices": [reply], "usage": usage}

        @agent
        def job(prompt):
            ask(prompt)
            if not os.path.exists("resumed.open"):
                raise papayya.WorkloadPaused("$5 is over $4")
            did("went on")

        if __name__ == "__main__":
            client = papayya.Papayya()
            item = client.items.wait(client.items.create("job", "from $1 to $2")["id"])
            run = client.runs.wait(client.runs.create("job", [{"input": "a row"}])["id"])
            print(item["id"], run["id"])
    """)
    ui = re.search(r"Web UI: +(\S+)", project.worker().output)[1]
    item, run = project.python().split()[-2:]

    details = current_details(tab, ui, item)
    expect(details).to_contain_text(
        'ask ok, $0.000210: {"prompt": "from $1 to $2"} → "Pay $5, not $401"', **PATIENCE
    )
    expect(details).to_contain_text("$5 is over $4")
    expect(details.locator(".math")).to_have_count(0)
    signals = offered_signals(tab)
    assert [*signals] == [
        "Custom",
        "approve",
        "reject",
        "event",
        "resume",
        "quarantine",
        "release",
        "discard",
    ]
    project.open("resumed")
    signals["resume"].click()
    tab.locator("dialog[open]").get_by_role("button", name="Submit").click()
    project.wait_for("went on")

    expect(current_details(tab, ui, run)).to_contain_text("1 paused; $0.000210", **PATIENCE)
    assert [*offered_signals(tab)] == ["Custom", "resume"]
