"""Pages and buttons on each database, without a browser. The rows are written straight to the ledger."""

import asyncio
import html
import re
from urllib.parse import urlencode

import pytest
from starlette.testclient import TestClient

from papayya import Case, CaseReport, Papayya, PapayyaAPIError, Report, Run, Trace, db
from papayya._fences import Fence
from papayya._ledger.open_databases import Database
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import ItemStatus
from papayya.client._dashboard import run_views
from papayya.client.resources.triage import AsyncTriage
from papayya.dashboard import buttons
from papayya.dashboard.app import create_dashboard
from papayya.evals import report_store
from papayya.models.interface import Usage

ODD = "<img src=x>\u202e\0\ud83d"


@pytest.fixture
def http(each_project, monkeypatch):
    each_project.set_env(monkeypatch)
    with TestClient(create_dashboard(None), "http://localhost") as http:
        yield http


def write(operation, *arguments):
    Database().opening().result().write(operation, *arguments).result()


def add_run(connection, id, *items):
    """Each item is given as its final status and its other fields."""
    run_rows.create(connection, run_rows.RunRow(id=id, agent="job", name=ODD, exhausted=True))
    for n, (status, fields) in enumerate(items):
        row = item_rows.ItemRow(id=f"{id}-{n}", run_id=id, agent="job", item_id=f"{id}-key-{n}", **fields)
        item_rows.create(connection, row, '"input"')
        item_rows.change_status(connection, row, status, ODD if status == ItemStatus.FAILED else None)


def text(response):
    assert response.status_code == 200, response.url
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links(response):
    return [html.unescape(link) for link in re.findall(r'<a [^>]*href="(/[^"#]*)', response.text)]


def next_page(http, response):
    [link] = [link for link in links(response) if "before=" in link]
    return http.get(link)


def test_an_empty_ledger_has_every_page_and_refuses_bad_addresses(http):
    for path in ("", "inbox", "agents", "sessions", "traces", "evals", "tenants", "cluster?id=", "search?q="):
        assert 'class="card empty"' in http.get(f"/{path}").text
    for path in ("run", "item", "session", "trace", "eval"):
        assert http.get(f"/{path}?id=none%00").status_code == 404
        assert http.get(f"/{path}").status_code == 400
    for path in ("?before=x", "inbox?before=x", "traces?before=nan", "traces?status=x", "search?q=%ff", "x"):
        assert http.get(f"/{path}").status_code < 500


def test_a_runs_figures_filters_and_pages(http):
    acme, bolt = ({"partition_key": name, "cost_nanos": 10**7} for name in ("acme", "bolt"))
    worked = [(ItemStatus.COMPLETED, acme)] * 25 + [(ItemStatus.COMPLETED, bolt)] * 2
    degraded = ItemStatus.COMPLETED, {**acme, "degraded_steps": 1}
    write(add_run, "march", *worked, degraded, (ItemStatus.FAILED, {}))

    run = http.get("/run?id=march")
    for page in (run, http.get("/")):
        assert "27 ok, 1 degraded, 1 failed" in text(page)
        assert "acme 26 96% $0.2600 bolt 2 100% $0.0200 (none) 1 0%" in text(page)
        assert sum(map(int, re.findall(r": (\d+) ok, ", page.text))) == 27  # The bars of the chart.
        assert (
            page.text.partition("Most expensive items")[2].partition("</table>")[0].count("march-key-") == 8
        )

    def listed(response):
        table = response.text.partition('class="results"')[2].partition("</table>")[0]
        return [int(n) for n in re.findall(r"march-key-(\d+)", table)]

    assert listed(run) + listed(http.get("/run?id=march&from=25")) == list(range(29))
    assert 'href="/run?id=march&amp;from=25#items"' in run.text
    assert listed(http.get("/run?id=march&tenant=bolt")) == [25, 26]
    assert [listed(http.get(f"/run?id=march&show={name}")) for name in ("degraded", "failed")] == [[27], [28]]
    assert http.get("/run?id=march&show=other").status_code == 400
    assert "job none 27 ok, 1 degraded, 1 failed 29 93%" in text(http.get("/agents"))
    assert re.search(r'id="waiting">(\d+)', run.text)[1] == "2"


def test_the_search_ignores_case_and_puts_exact_matches_first(http):
    def add(connection):
        add_run(connection, "many", *[(ItemStatus.COMPLETED, {})] * 27)
        run_rows.create(connection, run_rows.RunRow(id="R1", agent="clerk", name="Große ÉTÉ import"))
        for n, key in enumerate(("été", "Été-2", "ΟΔΟΣ", "5%_[a]*?.\\", "5xy[a]", "\0\ud83d")):
            row = item_rows.ItemRow(id=f"Id{n}", run_id="R1", agent="clerk", item_id=key)
            item_rows.create(connection, row, "1")

    def found(q, **fields):
        page = http.get("/search", params={"q": q, **fields})
        rows = re.findall(r'<tr><td[^>]*><a href="/(?:item|run)\?id=([^"]*)"', page.text)
        return rows, text(page)

    write(add)
    hits, shown = found("ÉTÉ")
    assert hits == ["Id0", "R1", "Id1"]
    assert "Exact matches" in shown and "été Große ÉTÉ import clerk running" in shown and "More" not in shown
    expected = {
        "r1": ["R1"],
        "iD4": ["Id4"],
        "οδος": ["Id2"],
        "E été i": ["R1"],
        "5%_[A]*?.\\": ["Id3"],
        "\0": ["Id5", "many"],
    }
    for q, ids in (expected | {q: [] for q in ("%", "_", "*", "5?", ".", "[", "té-", "x" * 60_000)}).items():
        assert sorted(found(q)[0]) == sorted(ids), q[:20]
    hits, shown = found("MANY-KEY-")
    assert "More items match than are shown" in shown
    assert hits + found("MANY-KEY-", **{"from": 25})[0] == [f"many-{n}" for n in reversed(range(27))]
    assert found("many-key-2")[0][:2] == ["many-2", "many-26"]


def test_every_tenant_is_listed_with_its_whole_name(http, monkeypatch):
    def listed(response):
        return re.findall(r"Limited (\d+) 1 100%", text(response))

    monkeypatch.setattr(run_views, "_TENANTS_PER_PAGE", 6)
    names = [f"The Émile & Sons Trading Company Limited {n}" for n in range(10)]
    tenants = [{"partition_key": name, "cost_nanos": 100 - n} for n, name in enumerate(names)]
    write(add_run, "wide", *[(ItemStatus.COMPLETED, each) for each in tenants])

    for start, address in (("/run?id=wide", "/tenants?run=wide"), ("/", "/tenants")):
        assert address in links(http.get(start)) and listed(http.get(start)) == list("01234567")
        first = http.get(address)
        second = http.get(next(link for link in links(first) if "from=" in link))
        assert listed(first) + listed(second) == list("0123456789") and "7 to 10 of 10" in text(second)
    link = f'href="/run?{urlencode({"id": "wide", "tenant": names[0]})}#items">{names[0]}<'
    assert all(link in html.unescape(http.get(path).text) for path in ("/run?id=wide", "/tenants?run=wide"))
    assert listed(http.get("/tenants?period=all&name=LIMITED+9")) == ["9"]
    assert listed(http.get("/tenants?agent=other")) == []
    assert [http.get(f"/tenants?{query}").status_code for query in ("run=x", "period=x")] == [404, 400]


def test_every_link_leads_to_a_page_that_shows_odd_text_as_text(http):
    write(add_run, "odd", (ItemStatus.FAILED, {"partition_key": ODD, "cost_nanos": 1}))
    messages = [{"role": "user", "content": f"{ODD} message {n}."} for n in range(101)]
    asyncio.run(db.session(ODD).add_items(messages))
    asyncio.run(db.traces().save(trace := Trace("trace-1", ODD, 1.0, session_id=ODD)))
    case = CaseReport(0, Case(ODD), Run(ODD, trace, Usage(), "completed", run_id="odd-0"), [])
    write(report_store.save, Report(ODD, [case], run_id="odd", created_at="2026-01-01T00:00:00+00:00"))

    found, showing = ["/", "/search?q=odd"], set()
    for path in found:
        response = http.get(path)
        if path.startswith("/results?"):
            assert response.headers["Content-Disposition"].startswith("attachment;")
            continue
        assert "<img src=x" not in response.text and "\u202e" not in response.text
        showing |= {path.partition("?")[0]} if "<img src=x>" in text(response) else set()
        found += [link for link in dict.fromkeys(links(response)) if link not in found]
    pages = "/ /run /item /search /tenants /inbox /cluster /sessions /session /traces /trace /evals /eval"
    assert showing == set(pages.split())

    latest = http.get(next(link for link in found if link.startswith("/session?")))
    shown = [re.findall(r"message (\d+)\.", page.text) for page in (next_page(http, latest), latest)]
    assert shown == [["0"], [str(n) for n in range(1, 101)]]


def test_a_button_is_refused_unless_the_page_offered_it(http):
    def press(address, **changes):
        headers = {"Sec-Fetch-Site": "same-origin", "Accept": "application/json"}
        return http.post(html.unescape(address), data=changes, headers=headers).json()

    def form(path, action):
        return re.search(rf'action="(/do/[^"]*action={action})"', http.get(path).text)[1]

    write(add_run, "mixed", (ItemStatus.QUARANTINE, {}), (ItemStatus.FAILED, {}))
    refused = press(form("/inbox", "discard"), action="dismiss")
    assert refused == {"text": "None of these items can be dismissed.", "tone": "failed"}
    assert Papayya().items.get("mixed-0")["status"] == "quarantine"

    dismiss_item, dismiss_cluster = form("/item?id=mixed-1", "dismiss"), form("/inbox", "dismiss")
    assert press(dismiss_item) == {"text": "Dismissed item mixed-key-1.", "tone": "ok"}
    assert "It has changed, and is now dismissed. The agent failed" in press(dismiss_item)["text"]
    assert press(dismiss_cluster)["text"] == "No item has that problem any more."
    assert [http.get(f"/value?id=mixed-1&part={part}").status_code for part in ("input", "x")] == [200, 404]


def test_a_cluster_at_its_runs_cap_is_not_resumed_or_cut_by_a_limit(http):
    def add_capped_run(connection):
        add_run(connection, "capped", *[(ItemStatus.RUNNING, {})] * 2)
        run_rows.pause(connection, "capped", Fence.CAP, "budget")
        for row in item_rows.search(connection, run_id="capped"):
            item_rows.change_status(connection, row, ItemStatus.PAUSED, "budget", fence=Fence.CAP)

    write(add_capped_run)
    [cluster] = Papayya().triage.clusters()
    fields = {"id": cluster["id"], "shown": cluster["shown"], "action": "resume", "budget": "5"}
    headers = {"Sec-Fetch-Site": "same-origin", "Accept": "application/json"}
    assert http.post("/do/cluster", data=fields, headers=headers).json()["text"].endswith("the run's page.")
    with pytest.raises(PapayyaAPIError, match="Leave out limit"):
        Papayya().triage.retry(cluster["id"], budget_usd=5, limit=1)
    assert Papayya().runs.get("capped")["budget_usd"] is None


@pytest.mark.parametrize(("action", "count"), [("dismiss", 3), ("replay", 3), ("cancel", 2)])
def test_one_press_is_limited_only_where_it_handles_items_one_by_one(http, monkeypatch, action, count):
    async def act(self, id, *, shown, limit, by):
        return {"count": limit or 3, "remaining": 0, "agent": "job", "cause": None}

    monkeypatch.setattr(buttons, "_MAX_PER_PRESS", 2)
    monkeypatch.setattr(AsyncTriage, action, act)
    write(add_run, "many", *[(ItemStatus.PAUSED if action == "cancel" else ItemStatus.FAILED, {})] * 3)
    [cluster] = Papayya().triage.clusters()
    fields = {"id": cluster["id"], "shown": cluster["shown"], "action": action}
    headers = {"Sec-Fetch-Site": "same-origin", "Accept": "application/json"}
    assert f" {count} items" in http.post("/do/cluster", data=fields, headers=headers).json()["text"]
