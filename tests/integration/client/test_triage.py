"""Finding the items that need a person, without a worker."""

import uuid

import pytest
from batch_app import CALL_USD
from databases import sqlite_client
from provider import chat

import papayya


@pytest.fixture
def troubled(client, monkeypatch):
    """An agent whose nine items have three problems, and one more that is quarantined."""
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_WINDOW", "0")
    name = str(uuid.uuid4())

    @papayya.agent(name)
    def job(run, n):
        run.llm_step("ask", lambda: chat("" if n < 4 else "fine"))()
        if n in (4, 5, 6):
            raise ValueError(f"order {n * 37} of {uuid.uuid4()} has no lines")
        if n == 7:
            run.step("ship", lambda: {}["address"])()

    papayya.map(
        job,
        range(9),
        run_id=name,
        item_id=str,
        partition_key=lambda n: f"{name}-{n % 2}",
        on_error="continue",
    )
    held = client.item(name)
    held.init()
    client.items.quarantine(held.id, "looks odd")
    return name


@sqlite_client
def test_records_hold_only_plain_values(client, troubled):
    def types_in(value):
        parts = [*value, *value.values()] if type(value) is dict else value if type(value) is list else []
        return {type(value)}.union(*map(types_in, parts))

    id = client.triage.clusters(agent=troubled)[0]["example"]["run_id"]
    records = [client.triage.clusters(agent=troubled), client.runs.get(troubled), client.items.get(id)]
    records += [*client.items.stream(id), *client.runs.results(troubled), client.items.replay(id)]
    assert types_in(records) <= {dict, list, str, int, float, bool, type(None)}


def test_clusters_fold_ids_and_numbers(client, troubled):
    found = client.triage.clusters(agent=troubled)
    assert [(c["count"], c["status"], c["step"], c["cause"]) for c in found] == [
        (4, "degraded", "ask", "llm_empty_content"),
        (3, "failed", None, "ValueError: order <n> of <id> has no lines"),
        (1, "failed", "ship", "KeyError: 'address'"),
        (1, "quarantine", None, "looks odd"),
    ]
    assert (found[1]["cost_usd"], found[1]["example"]["item_id"]) == (pytest.approx(3 * CALL_USD), "4")


def test_rows_come_in_pages_and_leave_once_dealt_with(client, troubled):
    triage, items = client.triage, client.items
    assert triage.list(agent=troubled, limit=0) == {"items": [], "next_cursor": None, "total": 9}
    assert [triage.list(agent=troubled, kind=kind)["total"] for kind in ("dlq", "quarantine", "paused")] == [
        8,
        1,
        0,
    ]
    assert [row["item_id"] for row in triage.iter(tenant=f"{troubled}-1", page_size=3)] == [
        "7",
        "5",
        "3",
        "1",
    ]
    held, failed = triage.list(agent=troubled, limit=2)["items"]
    assert (held["available_actions"], failed["available_actions"]) == (
        ["release", "discard"], ["replay", "dismiss", "acknowledge"],
    )  # fmt: skip

    record = items.dismiss(failed["run_id"])
    assert (record["status"], record["dlq_disposition"]) == ("failed", "skipped")
    for row in triage.iter(tenant=f"{troubled}-0", page_size=1):
        assert items.acknowledge(row["run_id"])["dlq_disposition"] == "acknowledged"
    assert triage.list(agent=troubled, kind="dlq")["total"] == 3

    def total(**filters):
        return items.cohort(run_id=troubled, **filters)["total"]

    assert [total(outcome=outcome) for outcome in (None, "degraded", "failed", "any")] == [3, 2, 1, 4]
    assert (
        total(include_triaged=True),
        total(since="2999-01-01T00:00:00Z"),
        total(until="2999-01-01T00:00:00Z"),
    ) == (8, 0, 3)
    assert items.cohort(run_id=troubled, limit=2)["truncated"]

    fine = items.list(run_id=troubled, item_id="8")[0]["id"]
    for status, refused in (
        (409, lambda: items.dismiss(failed["run_id"])),
        (409, lambda: items.acknowledge(fine)),
        (409, lambda: items.replay(fine)),
        (400, lambda: items.replay(fine, force=True, from_step="nowhere")),
        (400, lambda: triage.list(limit=201)),
        (400, lambda: triage.list(cursor="next")),
        (400, lambda: triage.list(kind="broken")),
        (400, lambda: items.cohort(since="yesterday")),
        (404, lambda: client.runs.replay("nothing")),
    ):
        with pytest.raises(papayya.PapayyaAPIError) as raised:
            refused()
        assert raised.value.status == status


def test_no_work_is_done_by_both_an_item_and_its_replay(here):
    client, name, ran = papayya.Papayya(), str(uuid.uuid4()), []

    @papayya.agent(name)
    def job(run, text):
        ran.append(text)
        papayya.mark_degraded("odd")
        if text == "fails":
            raise ValueError("no")
        client.items.quarantine(run.id, "look at this")

    def run():
        return papayya.map(
            job,
            ["fails", "replayed", "discarded", "held"],
            run_id=name,
            item_id=f"{name}-{{}}".format,
            on_error="continue",
        )

    run()
    client.items.replay(f"{name}-replayed")
    client.items.discard(f"{name}-discarded")
    replay = client.runs.replay(name)

    assert [item["input"] for item in client.items.list(run_id=replay["id"])] == ["fails"]
    assert client.runs.get(name)["counts"] == {"failed": 1, "cancelled": 2, "quarantine": 1}
    assert "is being replayed" in str(run()[0]) and len(ran) == 4
