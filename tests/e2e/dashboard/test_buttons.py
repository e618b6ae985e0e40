"""The dashboard's buttons do what the person saw, and its pages agree with the commands. In Chromium."""

import json
import re
import shlex

import batch_app
import pytest
from batch_app import rows
from databases import postgres_project
from pages import card, dashboard, notice, press
from playwright.sync_api import expect
from provider import calls, chat, echo, error, play
from servers import until

from papayya import PapayyaAPIError

PHONE = {"width": 390, "height": 844}
REFUNDS = """
    from typing import Annotated
    import pydantic

    def positive(dollars):
        assert dollars > 0, "a refund must be positive"
        return dollars

    @tool(needs_approval=True)
    def refund(dollars: Annotated[int, pydantic.AfterValidator(positive)]) -> str:
        if dollars == 21:
            wait_for("slow")
        return did(f"paid {dollars}")

    class Support(Agent):
        name, instructions, model, tools = "support", "Help.", "gpt-4o-mini", [refund]
"""


@pytest.fixture
def ask(project, model):
    """Submits a request for a refund, and waits until it needs approval. The amount is its `item_id`."""

    def amount(request):
        return int(request["messages"][1]["content"].split()[-1])

    def submit(dollars):
        id = project.client.items.create("support", f"Refund {dollars}", item_id=str(dollars))["id"]
        return project.wait_until(id, status="paused")["id"]

    model.respond = play(lambda request: calls(("refund", {"dollars": amount(request)})), echo)
    project.write(REFUNDS)
    return submit


def edit(page, within, text):
    if not card(page, within).get_by_role("textbox", name="Edited arguments").is_visible():
        card(page, within).get_by_text("Edit the arguments").click()
    card(page, within).get_by_label("Edited arguments").fill(text)


def test_approve_pays_the_edit_and_a_refused_edit_is_kept(project, ask, page):
    worker = project.worker()
    ids = {dollars: ask(dollars) for dollars in (401, 402, 403, 404)}
    url = dashboard(project)
    page.goto(f"{url}/inbox")
    edit(page, "Refund 402", '{"dollars": 6}')
    for text, refusal in (
        ("{", "must be one JSON object"),
        ('{"dollars": "five"}', "'five' is not of type 'integer'"),
        ('{"dollars": -5}', "a refund must be positive"),
    ):
        edit(page, "Refund 401", text)
        said = press(page, "Approve", "Refund 401")
        assert said.startswith("Did not approve refund on item 401.") and refusal in said
        expect(page.get_by_role("status")).to_have_class("notice failed")
        expect(card(page, "Refund 401").get_by_label("Edited arguments")).to_have_value(text)
    edit(page, "Refund 401", '{"dollars": 5}')
    assert press(page, "Approve", "Refund 401") == 'Approved refund {"dollars": 5}, as edited, on item 401.'

    # The other card's edit has lasted through those presses, and lasts through an update of the page.
    page.get_by_role("button", name="Update it").click()
    expect(page.get_by_label("Edited arguments")).to_have_count(3)
    assert '{"dollars": 6}, as edited' in press(page, "Approve", "Refund 402")
    assert "must be positive" in project.refusal("approve", "404", "--arguments", '{"dollars": -1}')
    for dollars in (401, 402):
        project.wait_until(ids[dollars], status="completed")
    project.wait_until(ids[404], status="paused")

    # With no worker, nothing can run the tool's validator until later.
    worker.stop()
    edit(page, "Refund 403", '{"dollars": -7}')
    assert "The tool has not checked the edit yet" in press(page, "Approve", "Refund 403")
    expect(page.get_by_role("status")).to_have_class("notice waiting")
    expect(page.locator("main")).to_contain_text("Agent support has 1 item waiting for a worker")
    assert "Agent support has 1 item waiting for a worker" in project.cli("triage").stdout
    project.worker()
    expect(card(page, "Refund 403")).to_contain_text("a refund must be positive")
    assert json.loads(card(page, "Refund 403").get_by_label("Edited arguments").input_value()) == {
        "dollars": -7
    }

    project.client.items.quarantine(ids[404], "suspected fraud")
    page.goto(f"{url}/item?id={ids[404]}")
    expect(page.locator(".notice.quarantine")).to_have_text("It was put in quarantine: suspected fraud.")
    expect(page.get_by_role("button")).to_have_text(["Release", "Replay", "Discard", "Reject"])
    expect(page.locator("#waiting")).to_have_text("2")
    assert sorted(project.effects) == ["paid 5", "paid 6"]


@pytest.mark.soak_only
def test_no_button_moves_under_the_pointer(project, model, ask, page):
    def middle(within):
        # A button has no box if a refresh replaces it while it is being measured.
        box = until(card(page, within).get_by_role("button", name="Approve").bounding_box)
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    project.worker()
    ids = {dollars: ask(dollars) for dollars in (11, 12, 13, 14)}
    page.set_viewport_size(PHONE)
    page.goto(f"{dashboard(project)}/inbox")
    first, second, third = map(middle, ("Refund 14", "Refund 13", "Refund 12"))

    page.mouse.dblclick(*first)
    assert notice(page) == 'Approved refund {"dollars": 14} on item 14.'
    page.mouse.click(*first)
    page.mouse.move(0, 0)  # A finger does not hover.
    project.client.items.reject(ids[13])
    ask(15)
    expect(card(page, "Refund 15")).to_be_visible()
    expect(page.locator(".closed .result")).to_have_text([re.compile("Approved"), re.compile("elsewhere")])
    page.mouse.click(*first)
    page.mouse.click(*second)
    assert middle("Refund 12") == third

    card(page, "Refund 11").get_by_label("What to tell").fill("No.")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text('Rejected refund {"dollars": 11} on item 11.')
    for dollars in (11, 13, 14):
        project.wait_until(ids[dollars], status="completed")
    assert project.effects == ["paid 14"]
    assert [row["item_id"] for row in project.client.triage.list()["items"]] == ["15", "12"]

    # While one call of an item runs, the card of its other call stays open, with what was typed in it.
    model.respond = play(calls(("refund", {"dollars": 21}), ("refund", {"dollars": 22})), echo)
    id = ask(20)
    page.reload()
    edit(page, '"dollars": 22', '{"dollars": 2}')
    press(page, "Approve", '"dollars": 21')
    project.wait_until(id, status="running")
    for _ in range(2):  # The page has taken in the first of these by the time that it asks for the second.
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/inbox"))
    project.open("slow")
    assert '{"dollars": 2}, as edited' in press(page, "Approve", '"dollars": 22')
    project.wait_until(id, status="completed")
    assert project.effects == ["paid 14", "paid 21", "paid 2"]


@postgres_project
def test_a_bulk_action_applies_to_the_items_that_were_shown(each_project, page):
    project, client = each_project, each_project.client
    project.write("""
        @agent
        def job(text: str):
            if "late" in text:
                wait_for("late")
            raise (KeyError if "key" in text else OSError if "disk" in text else ValueError)("no customer")
    """)
    project.settings["PAPAYYA_WORKLOAD_PAUSE_WINDOW"] = "0"
    project.worker()
    kinds = ("key", "value", "disk")
    late = [client.items.create("job", f"late {kind}", partition_key="acme")["id"] for kind in kinds]
    items = [row for kind in kinds for row in rows(2, kind, partition_key="acme")]
    client.runs.wait(client.runs.create("job", items + rows(1, "bolt disk", partition_key="bolt"))["id"])
    page.goto(f"{dashboard(project)}/inbox")
    listed = project.cli("triage", "--tenant", "acme").stdout.partition("OSError")[2]
    _, *members = shlex.split(re.search("papayya triage (retry .*)", listed)[1])

    # The oldest items of all join their clusters last.
    project.open("late")
    for id in late:
        client.items.wait(id)
    expect(page.get_by_role("button", name="Update it")).to_be_visible()
    cause = "The cause was: The agent failed with"
    assert (
        press(page, "Dismiss", "ValueError") == f"Dismissed 2 items of job. {cause} ValueError: no customer."
    )
    replayed = f"Replayed 2 items of job. A worker runs replays. {cause} KeyError: 'no customer'."
    assert press(page, "Replay", "KeyError") == replayed
    assert project.cli("triage", "dismiss", *members).stdout == "Dismissed 2 items.\n"
    untouched = [client.items.get(id)["dlq_disposition"] for id in (*late, "bolt disk-0")]
    assert untouched == [None] * 4

    # Some of those that were shown have left, so the rest cannot be told from those that have joined.
    assert "have changed" in project.refusal("triage", "dismiss", *members)
    assert "3 were shown, and there are 2 now. Nothing was done." in press(page, "Dismiss", "OSError")


@postgres_project
def test_the_inbox_and_triage_show_work_that_cannot_move(each_project, page):
    project, client = each_project, each_project.client
    project.write("""
        @agent
        def job(text: str):
            raise ValueError("no customer")

        def rows():
            raise OSError("the file went away")
            yield

        if __name__ == "__main__":
            with papayya.Papayya() as client:
                client.item("job", run_id=f"{ID}-left").step("one", lambda: 1)()
            papayya.map(job, rows(), run_id=ID)
    """)
    worker = project.worker()
    run = client.runs.wait(client.runs.create("job", rows(5))["id"])["id"]
    worker.stop()
    for row in range(1, 5):
        client.items.dismiss(f"row-{row}")
    client.items.replay("row-0")
    project.python(expect=1)

    page.goto(f"{dashboard(project)}/inbox")
    headings = [
        "The rate fence holds agent job: 5 of last 5 runs degraded",
        "Agent job has 1 item waiting for a worker",
        f"Run {project.id} of job stopped before its end, and is waiting for its code",
    ]
    held = "The rate fence holds agent job: 5 of its last 5 items failed or were degraded"
    expect(page.locator(".card .heading")).to_have_text([held, *headings[1:]])
    expect(page.locator("main")).not_to_contain_text(
        re.compile(r"run_id|client\.agents|papayya (worker|runs)")
    )
    expect(page.locator("#waiting")).to_have_text("4")
    detached, *_, held = project.cli("triage").stdout.split("\n\n", 2)
    assert detached == "1 item whose caller has gone: 1 problem, $0.00 spent"
    assert held.splitlines()[::3] == headings

    assert press(page, "Resume", "rate fence") == "Resumed agent job, and 0 items."
    assert press(page, "Cancel", "before its end") == f"Cancelled run {project.id} of job."
    for id in ("row-0", f"{project.id}-left"):
        client.items.cancel(id)
    expect(page.locator("main")).to_contain_text("Nothing needs you")
    assert client.runs.get(run)["counts"] == {"failed": 5}


def test_a_runs_page_agrees_with_status(project, provider, page):
    def run(*texts, budget, expect):
        (project.folder / "rows.csv").write_text(
            "id,text\n" + "".join(f"{t.split()[-1]},{t}\n" for t in texts)
        )
        options = ("--file", "rows.csv", "--run-id", project.id, "--concurrency", "1", "--budget", budget)
        project.cli("run", "app.py", *options, expect=expect)

    provider.answer = lambda prompt: error(400) if prompt == "refused c" else chat("Fine.")
    worker = batch_app.serve(project, provider)[0]
    items = project.client.items
    run("fine a", "bad b", "refused c", budget="1", expect=1)
    old = items.get("b")["id"]
    run("fine a", "mended b", "refused c", budget="1", expect=1)
    provider.answer = lambda prompt: chat("Fine.")
    items.wait(items.replay("c")["run_id"])
    worker.stop()
    with pytest.raises(PapayyaAPIError, match="its input is out of date"):
        items.replay(old, force=True)
    assert "its input is out of date" in project.refusal("replay", old)

    # This pass is killed in the middle of a call, which may therefore have been billed.
    def die(prompt):
        project.processes[-1].crash()
        return chat("Too late.")

    provider.answer = die
    run("fine a", "mended b", "refused c", *(f"more {n}" for n in range(27)), budget="1", expect=-9)
    status = project.cli("status", project.id).stdout

    url = dashboard(project)
    page.goto(f"{url}/run?id={project.id}")
    expect(page.locator(".tiles .card").first).to_have_text(re.compile(r"Ran\s*3\s*of 30 items"))
    notes = page.locator("#facts p").all_inner_texts()
    assert re.fullmatch(r"Forecast: about \$0.00\d+ in all.", notes[0])
    assert "1 call that may have been billed" in notes[1] and "Now ok: 1." in notes[3]
    assert "sets no limit on its reply" in notes[2]
    assert all(note in status for note in notes)
    counts = {f"{count} {name}" for name, count in re.findall(r"\n +([a-z ]+?) +([1-9]\d*)\b", status)}
    assert {text.partition(",")[0] for text in page.locator("#facts .keys span").all_inner_texts()} == counts
    assert "26 not started" in counts
    expect(page.locator("#items ~ .card tr", has_text="failed")).to_contain_text("replayed: completed")
    page.goto(url)
    expect(page.locator(".tiles .card").first).to_contain_text("of 31 items")

    page.goto(f"{url}/item?id={old}")
    expect(page.locator(".title .pill")).to_have_text("superseded")
    expect(page.get_by_role("button")).to_have_count(0)
    assert "superseded" in project.cli("status", old).stdout


def test_a_degraded_reply_is_degraded_in_its_trace(project, model, page):
    model.respond = lambda request: chat("It was cut o", "length")
    project.write(REFUNDS)
    project.cli("run", "app.py", "Hello")
    [trace] = json.loads(project.cli("traces", "list", "--json").stdout)
    assert "tokens degraded: llm_stop_reason:length" in project.cli("traces", "show", trace["id"]).stdout

    page.goto(f"{dashboard(project)}/traces")
    expect(page.locator(".pill")).to_have_text("degraded")
    page.get_by_role("link", name=trace["id"][:8]).click()
    expect(page.locator(".pill")).to_have_text(["degraded"] * 3)
