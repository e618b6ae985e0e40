"""The dashboard, in Chromium."""

import itertools
import json
import re
from urllib.parse import urlencode

import batch_app
from batch_app import rows
from pages import card, dashboard, press
from playwright.sync_api import expect
from provider import calls, chat, echo, play
from support_agent import KEY, REFUNDING, SUPPORT, Api

MARKUP = "</pre></textarea></title>\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"
# Chromium parses a page much faster than it loads one.
PARSE_PAGE = """async (path) => {
    const response = await fetch(path);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return [
        response.status,
        page.querySelectorAll("main img, main script").length,
        page.querySelector("main").textContent,
        [...page.querySelectorAll("a[href^='/']")].map((link) => link.pathname + link.search),
    ];
}"""
SCROLLERS = (
    "[document.scrollingElement, document.querySelector('main > pre'), "
    "document.querySelector('table.results').parentElement]"
)
SCROLL = f"{SCROLLERS}.forEach((element) => element.scrollTo(60, 200))"
OFFSETS = f"{SCROLLERS}.map((element) => element.scrollLeft + element.scrollTop)"
# Finds the element and focuses it in one call to the browser. A Playwright locator makes two calls, and the
# page's refresh could replace the element between them.
FOCUS = "(selector) => document.querySelector(selector).focus({preventScroll: true})"


def check_that_a_refresh_keeps_the_persons_place(page):
    """The refreshes of the open page get a filter form, a long text, and a mark that differs each time."""
    address, size, marks = page.url, page.viewport_size, itertools.count()
    added = (
        '<form action="/run"><select name="kind"><option>a<option>b</select>'
        '<textarea name="words"></textarea>'
        "</form><pre>" + "line\n" * 99 + "</pre>"
    )

    def amend(route):
        response = route.fetch()
        body = response.text().replace("</main>", f'{added}<i id="mark">{next(marks)}</i></main>')
        route.fulfill(response=response, body=body)

    def refreshed():
        expect(mark).not_to_have_text(mark.inner_text())

    mark, select = page.locator("#mark"), page.locator("select[name=kind]")
    page.route(address, amend)
    page.set_viewport_size({"width": 390, "height": 600})
    select.select_option("b")
    page.locator("textarea[name=words]").fill("typed")
    page.evaluate(SCROLL)
    offsets = page.evaluate(OFFSETS)
    for focused in (".tabs a[href*='show=degraded']", "select[name=kind]"):
        page.evaluate(FOCUS, focused)
        refreshed()
        expect(page.locator(focused)).to_be_focused()
    assert page.evaluate(OFFSETS) == offsets and all(offsets)
    assert (select.input_value(), page.locator("textarea[name=words]").input_value()) == ("b", "typed")
    page.unroute_all(behavior="wait")
    page.set_viewport_size(size)


def test_empty_pages_say_what_to_do(project, page):
    url = dashboard(project)
    page.goto(url)
    for name, text in {
        "Inbox": "Nothing needs you",
        "Agents": "papayya worker",
        "Sessions": "papayya chat",
        "Traces": "Every run of an Agent",
        "Evals": "papayya eval",
        "Runs": "papayya run",
    }.items():
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator(".empty")).to_contain_text(text)
    assert page.goto(f"{url}/run?id=none").status == 404


def test_a_run_is_followed_live_past_its_cap_and_down_to_a_step(project, provider, page):
    client = project.client
    provider.answer = lambda prompt: chat("" if prompt == "big 0" else f"Reply to {prompt}")
    items = rows(6, "big", partition_key="acme") + rows(2, "small", partition_key="bolt") + rows(1, "bad")
    run = client.runs.create("job", items, name="March", budget_cents_cap=0.05, concurrency_cap=1)["id"]
    page.goto(dashboard(project))
    page.get_by_role("link", name="March").click()
    main = page.locator("main")
    expect(main).to_contain_text("waiting for a worker that has agent 'job'")

    batch_app.serve(project, provider)
    expect(main).to_contain_text("84% of its cap")
    client.runs.wait(run)
    page.get_by_role("link", name="Inbox").click()
    page.get_by_label("New cap").fill("1")
    assert press(page, "Resume", "March") == "Resumed run March of job, with a cap of $1."
    page.mouse.move(0, 0)
    page.goto(f"{page.url.removesuffix('/inbox')}/run?id={run}")
    expect(page.locator(".tiles")).to_contain_text("7 ok, 1 degraded, 1 failed")
    expect(page.locator(".tiles")).to_contain_text("78%")
    tenants = page.locator(".card", has_text="Cost per tenant").locator("tbody tr")
    expect(tenants).to_have_text(
        [re.compile(r"acme\s*6\s*83%\s*\$0\.0013"), re.compile(r"bolt\s*2\s*100%"), re.compile("none")]
    )
    expect(page.locator(".card", has_text="Most expensive items").locator("tbody tr")).to_have_count(8)
    drawn = page.get_by_label("Outcomes over time").locator("title").all_text_contents()
    assert sum(int(re.search(r"(\d+) ok", text)[1]) for text in drawn) == 7

    check_that_a_refresh_keeps_the_persons_place(page)
    page.get_by_role("link", name="Degraded", exact=True).click()
    expect(page.locator("table.results tbody tr")).to_have_text(
        [re.compile("big-0.*The model's reply in step “ask” was empty", re.S)]
    )
    page.get_by_role("searchbox").fill("big-1")
    page.keyboard.press("Enter")
    page.wait_for_url("**/search?q=big-1")
    page.get_by_role("link", name="big-1").click()
    page.locator("summary", has_text="ask").click()
    for text in ("big 1", "Reply to big 1", "$0.0002", "1,100 tokens", "gpt-4o-mini"):
        expect(page.locator("details[open]")).to_contain_text(text)
    said = re.compile(r"user\s*big 1\s*assistant\s*Reply to big 1")
    expect(page.locator("details[open] .conversation")).to_have_text(said)
    workflow = f"https://temporal.example/namespaces/default/workflows/{client.items.get('big-1')['id']}"
    expect(page.get_by_role("link", name="Open in Temporal")).to_have_attribute("href", workflow)


def test_approving_editing_and_rejecting(project, model, page):
    model.respond = REFUNDING
    project.write(SUPPORT)
    project.worker()
    ids = {name: project.client.items.create("support", name)["id"] for name in ("Ann", "Bea", "Cem", "Dov")}
    page.goto(f"{dashboard(project)}/inbox")
    expect(page.locator(".card pre")).to_have_text([re.compile('"order": 7')] * 4)
    expect(page.locator("#waiting")).to_have_text("4")

    assert press(page, "Approve", "to: Ann") == f'Approved refund {{"order": 7}} on item {ids["Ann"][:8]}.'
    card(page, "to: Bea").get_by_label("What to tell").fill("Zu spät")
    assert press(page, "Reject", "to: Bea") == f'Rejected refund {{"order": 7}} on item {ids["Bea"][:8]}.'
    card(page, "to: Cem").get_by_text("Edit the arguments").click()
    for edit, notice in (("{", "must be one JSON object"), ('{"order": 8}', 'Approved refund {"order": 8}')):
        card(page, "to: Cem").get_by_label("Edited arguments").fill(edit)
        assert notice in press(page, "Approve", "to: Cem")
    page.route("**/inbox", lambda route: route.abort())  # The page must not learn of the next decision.
    expect(page.locator("#stale")).to_be_visible()
    project.client.items.reject(ids["Dov"])
    assert "was already rejected" in press(page, "Approve", "to: Dov")
    page.unroute("**/inbox")

    outputs = {name: project.wait_until(id, status="completed")["output"] for name, id in ids.items()}
    assert "Zu spät" in outputs["Bea"]
    assert sorted(project.effects) == ["refunded 7", "refunded 8"]
    assert [each["by"] for each in project.client.items.decisions(ids["Ann"])] == ["dashboard"]
    expect(page.locator("main")).to_contain_text("Nothing needs you")


def test_replaying_and_dismissing_clusters(project, page):
    client = project.client
    project.write("""
        @agent
        def job(text: str):
            if not os.path.exists("fixed.open"):
                raise (KeyError if "key" in text else ValueError)("no customer")
            did(text)
            step(lambda: "key" in text or wait_for("go") or "done", label="wait")()
            return step(len)(text)
    """)
    project.worker()
    client.runs.wait(client.runs.create("job", rows(2, "key") + rows(2, "value"))["id"])
    client.items.wait(client.items.create("job", "key alone")["id"])
    project.open("fixed")
    page.goto(f"{dashboard(project)}/inbox")
    page.get_by_role("link", name="3 items").click()
    expect(page.locator("tbody tr")).to_have_count(3)
    assert press(page, "Replay").startswith("Replayed 3 items of job")
    page.get_by_role("link", name="Inbox").click()
    cause = "The cause was: The agent failed with ValueError: no customer."
    assert press(page, "Dismiss", "ValueError") == f"Dismissed 2 items of job. {cause}"
    for effect in ("key 0", "key 1", "key alone"):
        project.wait_for(effect)
    assert (client.triage.clusters(), len(project.effects)) == ([], 3)

    run = client.runs.create("job", rows(1, "held"))["id"]
    project.wait_for("held 0")
    client.items.quarantine("held-0", "It looks odd.")
    project.open("go")
    page.mouse.move(0, 0)
    assert press(page, "Replay", "It looks odd.").startswith("Replayed 1 item of job")
    project.wait_for("held 0", 2)
    assert client.items.list(run_id=run)[0]["status"] == "cancelled"


def test_every_page_shows_text_as_text(project, model, page):
    client = project.client
    model.respond = lambda request: (
        play(calls(("note", {"text": MARKUP})), echo)(request) if request.get("tools") else chat(MARKUP)
    )
    project.write(f"""
        MARKUP = {MARKUP!r}

        @tool(needs_approval=not os.path.exists("free.open"))
        def note(text: str) -> str:
            return text + "\\u202e\\0\\ud83d"

        class Writer(Agent):
            name, model, tools = "writer", "gpt-4o-mini", [note]

        @agent(name=MARKUP)
        def failing(text):
            step(lambda text: text, label=MARKUP)(text)
            raise ValueError(MARKUP)
    """)
    project.worker()
    named = {"input": MARKUP, "item_id": MARKUP, "partition_key": MARKUP}
    runs = (client.runs.create(agent, [named], name=MARKUP)["id"] for agent in (MARKUP, "writer"))
    compared = {side: client.runs.wait(run)["id"] for side, run in zip("ab", runs, strict=True)}
    (project.folder / "cases.jsonl").write_text(json.dumps({"input": MARKUP, "expected": MARKUP}))
    project.open("free")
    project.cli("chat", "app.py:writer", "--session", MARKUP, input=MARKUP)
    project.cli("eval", "app.py:writer", "cases.jsonl", expect=1)

    url = dashboard(project)
    page.goto(f"{url}/evals")
    found, showing = ["/", f"/search?{urlencode({'q': MARKUP})}", f"/diff?{urlencode(compared)}"], {}
    for path in found:
        status, injected, text, links = page.evaluate(PARSE_PAGE, path)
        assert (status, injected, "\u202e" in text) == (200, 0, False), path
        if MARKUP[:20] in text:
            showing.setdefault(path.partition("?")[0], path)
        found += [
            link
            for link in dict.fromkeys(links)
            if link not in found and not re.search("show=|/results", link)
        ]
    for path in showing.values():  # The `page` fixture fails the test if any of the markup runs.
        page.goto(url + path)
        assert MARKUP[:20] in page.locator("main").text_content()
    pages = "/ /run /diff /item /search /tenants /agents /inbox /cluster /sessions /session /traces /trace"
    assert showing.keys() == {*pages.split(), "/eval"}


def test_a_report_shows_its_regressions(project, model, page):
    project.write(SUPPORT.replace("(needs_approval=True)", ""))
    (project.folder / "cases.jsonl").write_text('{"input": "Refund 7", "expected_tool": "refund"}\n"Hello"')
    verdict = chat(
        '{"score": 1, "reason": "Fine.", "statements": [{"statement": "x", "verdict": "relevant"}]}'
    )
    for script in (REFUNDING, play("I will not.")):
        model.respond = lambda request, script=script: script(request) if request.get("tools") else verdict
        project.cli("eval", "app.py", "cases.jsonl", expect=0 if script is REFUNDING else 1)
    page.goto(f"{dashboard(project)}/evals")
    page.locator("tr", has_text="1 regressed").get_by_role("link").click()
    expect(page.locator("summary")).to_have_text(
        [re.compile("Refund 7.*regressed", re.S), re.compile("pass")]
    )


def test_another_site_cannot_press_a_button(project, model, page):
    model.respond = REFUNDING
    project.write(SUPPORT)
    project.worker()
    id = project.wait_until(project.client.items.create("support", "Hi")["id"], status="paused")["id"]
    url = dashboard(project)
    page.goto(f"{url}/inbox")
    action = page.locator("form[action^='/do/approve']").first.get_attribute("action")

    for site in ("http://localhost:1/", "http://127.0.0.1:1/"):
        form = f'<form method="post" action="{url}{action}"><button>Win</button></form>'
        page.route(site, lambda route, _, form=form: route.fulfill(body=form, content_type="text/html"))
        page.goto(site)
        page.get_by_role("button").click()
        expect(page.locator("main")).to_contain_text("Only the dashboard's own pages")
    http = Api(url, None).http
    rebound = {"Host": "evil.example", "Origin": "http://evil.example", "Sec-Fetch-Site": "same-origin"}
    assert [http.post(action).status_code, http.post(action, headers=rebound).status_code] == [403, 403]
    assert [http.get(action).status_code, http.get("/", headers=rebound).status_code] == [404, 403]
    assert http.get("/", headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403
    assert "frame-ancestors 'none'" in http.get("/").headers["Content-Security-Policy"]
    assert project.client.items.decisions(id) == []


def test_off_loopback_it_needs_the_key(project, page):
    assert "PAPAYYA_API_KEY is not set" in project.refusal("ui", "--host", "0.0.0.0")
    project.client.runs.create("job", rows(1), name="Secret plans")
    url = project.listening("ui", "--host", "0.0.0.0", PAPAYYA_API_KEY=KEY).url
    assert [Api(url, key).http.get("/").status_code for key in (None, "wrong", KEY)] == [401, 401, 200]
    assert Api(url, None).http.post("/do/item", headers={"Sec-Fetch-Site": "same-origin"}).status_code == 401

    page.goto(f"{url}/?agent=job")
    for key, text in (("wrong", "That is not the key"), (KEY, "Secret plans")):
        expect(page.locator("main")).not_to_contain_text("Secret plans")
        page.get_by_label("The key").fill(key)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("main")).to_contain_text(text)
    assert page.url == f"{url}/?agent=job"
    [cookie] = page.context.cookies()
    assert KEY not in cookie["value"] and cookie["httpOnly"]
    forged = {"Cookie": f"{cookie['name']}=9{cookie['value']}"}
    assert Api(url, None).http.get("/", headers=forged).status_code == 401
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("status")).to_have_text("You have signed out.")
    expect(page.locator("main")).not_to_contain_text("Secret plans")
