"""A session's page, in Chromium."""

import re

from pages import dashboard
from playwright.sync_api import expect
from provider import calls, error, play

APP = """
    @tool(needs_approval=True)
    def refund(order: int):
        return did(f"refunded {order}")

    class Billing(Agent):
        name, instructions, tools = "billing", "billing", [refund]

    class Desk(Agent):
        name, instructions, subagents = "desk", "desk", [Billing.handoff]
"""


def in_order(*texts):
    return re.compile(".*".join(map(re.escape, texts)), re.S)


def test_a_turn_is_followed_from_the_queue_through_an_approval_to_its_trace(project, model, page):
    model.respond = play(calls("transfer_to_billing"), calls(("refund", {"order": 7})), "It is paid back.")
    project.write(APP)
    items = project.client.items
    id = items.create("desk", {"message": "Refund 7", "session_id": "ann"})["id"]
    items.create("desk", {"message": "Not hers", "session_id": "anna"})
    page.goto(f"{dashboard(project)}/session?id=ann")
    turns = page.locator(".turn")
    expect(turns).to_have_text([in_order("waiting", "desk", "Refund 7")])
    expect(page.get_by_role("link", name="its trace")).to_have_count(0)

    project.worker()
    waiting = in_order("waiting", "desk → billing", "Refund 7", "waiting for approval of refund")
    expect(turns).to_have_text([waiting])
    expect(page.get_by_role("link", name="its item")).to_have_attribute("href", f"/item?id={id}")
    items.approve(id)

    speakers = ["user", "desk", "tool transfer_to_billing", "billing", "tool refund", "billing"]
    expect(turns.locator("h3")).to_have_text(speakers)
    expect(turns).to_have_text([in_order('refund({"order": 7})', "refunded 7", "It is paid back.")])
    expect(turns.locator(".pill")).to_have_count(0)
    page.get_by_role("link", name="its trace").click()
    expect(page.get_by_role("link", name="its item")).to_have_attribute("href", f"/item?id={id}")


def test_a_session_whose_only_turn_failed_is_listed_and_keeps_that_turn_in_its_place(project, model, page):
    model.respond = play(calls("transfer_to_billing"), error(400, "The prompt is <b>bad</b>."))
    project.write(APP)
    project.cli("chat", "app.py:desk", "--session", "bob", input="First", expect=1)
    page.goto(f"{dashboard(project)}/sessions")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"bob\s*desk\s*First\s*0\s*1")])
    page.get_by_role("link", name="bob").click()
    failed = in_order("failed", "desk → billing", "called transfer_to_billing", "First", "is <b>bad</b>.")
    expect(page.locator(".turn")).to_have_text([failed])

    model.respond = play("Hello.")
    project.cli("chat", "app.py:desk", "--session", "bob", input="Second")
    expect(page.locator(".turn")).to_have_text([failed, in_order("Second", "desk", "Hello.")])
    page.locator(".turn", has_text="First").get_by_role("link", name="its trace").click()
    expect(page.locator(".title")).to_have_text(in_order("Trace of Desk", "error"))
