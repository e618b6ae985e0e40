"""Questions in the Inbox, and the links between parents and children. In Chromium."""

from pages import card, dashboard, press
from playwright.sync_api import expect
from waiting_app import APP, until_parked


def test_a_person_answers_questions_in_the_inbox(project, billing, page):
    project.write(APP)
    project.worker()
    url, items = dashboard(project), project.client.items
    id = items.create("sizes", "Ada")["id"]
    page.goto(f"{url}/inbox")
    expect(card(page, "Which <b>size</b>, Ada?")).to_be_visible()

    assert press(page, "M", "Which <b>size</b>").startswith("Answered item")
    for question, answer, notice in (
        ("Your code?", "007", "Answered"),
        ("How many?", "several", "'several' is not of type 'integer'"),
        ("How many?", "3", "Answered"),
    ):
        until_parked(project, id, question)
        page.goto(f"{url}/inbox")
        card(page, question).get_by_label("Your answer").fill(answer)
        assert notice in press(page, "Answer", question)
    assert items.wait(id)["output"] == ["M", "007", 3]
    assert {each["by"] for each in items.decisions(id)} == {"dashboard"}


def test_parents_and_children_link_to_each_other_and_are_paid_for_once(project, billing, page):
    project.write(APP)
    project.worker()
    url, items = dashboard(project), project.client.items
    id = items.create("parent", {"tag": "t", "words": ["one", "waits"]})["id"]
    until_parked(project, id, "2 child items")
    waiting = until_parked(project, items.list(parent_id=id)[0]["id"], "waiting for event")
    page.goto(f"{url}/item?id={id}")
    page.get_by_role("link", name="2 child items of child").click()
    page.locator(f"table a[href='/item?id={waiting['id']}']").last.click()
    page.get_by_role("link", name="its parent").click()

    assert page.url.endswith(id)
    page.goto(url)
    assert f"${billing.bill:.6f}".rstrip("0")[:7] in page.locator(".tiles").inner_text()
