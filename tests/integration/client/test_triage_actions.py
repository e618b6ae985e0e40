"""`client.triage` deals with a cluster at a time. No worker is up, so replays stay queued."""

import asyncio
import contextlib
import uuid

import pytest
from commands import cli, refusal
from databases import sqlite_client
from provider import chat

import papayya
from papayya.client.resources.items import AsyncItems
from papayya.errors import WrongState


@pytest.fixture
def name(monkeypatch):
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_WINDOW", "0")
    return str(uuid.uuid4())


def failing(name):
    return papayya.agent(name)(lambda n: 1 / 0)


def fail(name, *numbers, **options):
    papayya.map(failing(name), numbers, on_error="continue", **options)


def quarantined(client, name, count):
    ids = [client.items.create(name, number)["id"] for number in range(count)]
    return [client.items.quarantine(id, "looks odd")["id"] for id in ids]


def only_cluster(client, name):
    [cluster] = client.triage.clusters(agent=name)
    return cluster


def status_of(call, *arguments, **options):
    with pytest.raises(papayya.PapayyaAPIError) as raised:
        call(*arguments, **options)
    return raised.value.status


def test_retry_replays_a_runs_items_as_one_run_under_its_cap_and_others_alone(client, name):
    fail(name, 1, 2, run_id=name, budget_usd=3)
    with contextlib.suppress(ZeroDivisionError):
        failing(name)(3)
    cluster = only_cluster(client, name)

    result = client.triage.retry(cluster["id"], shown=cluster["shown"])
    runs = [client.runs.get(id) for id in result.pop("run_ids")]
    assert [(run["item_count"], run["budget_usd"]) for run in runs] == [(2, 3), (1, None)]
    assert result == {
        "action": "replayed", "count": 3, "remaining": 0, "refusals": [], "agent": name,
        "cause": "ZeroDivisionError: division by zero",
    }  # fmt: skip
    assert status_of(client.triage.retry, cluster["id"]) == 404


def test_an_action_touches_only_the_selected_items(client, name):
    fail(name, 1, 2, 3, run_id=name, partition_key=lambda n: "odd" if n % 2 else "even")
    first = only_cluster(client, name)
    assert client.triage.acknowledge(first["id"], tenant="even")["count"] == 1
    assert status_of(client.triage.dismiss, first["id"], shown=first["shown"]) == 409

    second = only_cluster(client, name)
    fail(name, 4)
    for widening in ({"tenant": ""}, {"run_id": ""}, {"shown": ""}, {"limit": 0}):
        assert status_of(client.triage.dismiss, second["id"], **widening) == 400
    assert status_of(client.triage.dismiss, second["id"], run_id="another") == 404
    assert client.triage.dismiss(second["id"], shown=second["shown"])["count"] == 2
    marks = [item["dlq_disposition"] for item in client.items.list(agent=name)]
    assert marks == [None, "skipped", "acknowledged", "skipped"]


@sqlite_client
def test_quarantined_items_are_released_discarded_or_replayed(client, name):
    ids, id = quarantined(client, name, 4), only_cluster(client, name)["id"]
    assert status_of(client.triage.acknowledge, id) == 409
    results = [
        client.triage.retry(id, limit=1),
        asyncio.run(client.aio.triage.replay(id, limit=1)),
        asyncio.run(client.aio.triage.dismiss(id)),
    ]

    summary = [(each["action"], each["count"], each["remaining"]) for each in results]
    assert summary == [("released", 1, 3), ("replayed", 1, 2), ("discarded", 2, 0)]
    assert [client.items.get(id)["status"] for id in ids] == ["queued", *["cancelled"] * 3]


def test_a_refused_item_does_not_stop_the_others(here, name, monkeypatch):
    client, decide = papayya.Papayya(), AsyncItems._decide
    stuck, *_ = quarantined(client, name, 3)
    id = only_cluster(client, name)["id"]

    async def refuse_one(self, key, *decision):
        if key == stuck:
            raise WrongState("It has moved on.")
        return await decide(self, key, *decision)

    monkeypatch.setattr(AsyncItems, "_decide", refuse_one)
    result = client.triage.retry(id, limit=2)
    assert (result["count"], result["remaining"], result["refusals"]) == (1, 2, ["It has moved on."])
    shown = cli(here, "triage", "retry", id, expect=1)
    assert (shown.stdout, shown.stderr) == ("Released 1 item.\n", "error: 1 item left. It has moved on.\n")
    assert refusal(here, "triage", "retry", id) == "error: It has moved on."


def spender(name, **limits):
    return papayya.agent(name, **limits)(lambda n: [papayya.llm(chat)(f"call {each}") for each in range(3)])


@sqlite_client
def test_paused_items_are_resumed_or_cancelled_but_never_dismissed(client, name):
    for number in range(2):
        with pytest.raises(papayya.WorkloadPaused):
            spender(name, budget_usd=0.0001)(number)
    id = only_cluster(client, name)["id"]

    assert status_of(client.triage.dismiss, id) == status_of(client.triage.replay, id) == 409
    assert client.triage.cancel(id, limit=1)["action"] == "cancelled"
    assert client.triage.retry(id, budget_usd=1)["action"] == "resumed"
    assert client.triage.list(cluster=id)["total"] == 0


def test_items_at_their_runs_cap_go_on_by_raising_that_cap(here, name):
    client = papayya.Papayya()
    with pytest.raises(papayya.WorkloadPaused):
        papayya.map(spender(name), [1], run_id=name, budget_usd=0.0003)
    id = only_cluster(client, name)["id"]

    with pytest.raises(papayya.PapayyaAPIError, match=r"higher one: budget_usd=\.$"):
        client.triage.retry(id)
    assert refusal(here, "triage", "retry", id).endswith("higher one: --budget.")
    assert client.triage.retry(id, budget_usd=2)["run_ids"] == [name]
    assert client.runs.get(name)["budget_usd"] == 2


def test_one_item_can_be_named_and_each_layer_names_its_own_way_to_force_a_replay(here, name):
    client = papayya.Papayya()
    papayya.map(
        papayya.agent(name)(lambda n: 1 / n), [1, 0], item_id=f"{name}-{{}}".format, on_error="continue"
    )

    assert status_of(client.triage.dismiss, f"{name}-0", tenant="another") == 404
    assert client.triage.dismiss(f"{name}-0")["count"] == 1
    with pytest.raises(papayya.PapayyaAPIError, match=r"worked\..*force=True\.$"):
        client.items.replay(f"{name}-1")
    assert refusal(here, "replay", f"{name}-1").endswith("use --force.")


def test_a_limit_bounds_the_actions_that_are_done_in_bulk(client, name):
    fail(name, *range(6), run_id=name)
    id = only_cluster(client, name)["id"]

    acts = (client.triage.dismiss, client.triage.acknowledge, client.triage.replay)
    results = [act(id, limit=limit) for act, limit in zip(acts, (1, 2, 2), strict=True)]
    assert [(each["count"], each["remaining"]) for each in results] == [(1, 5), (2, 3), (2, 1)]
    assert client.runs.get(results[2]["run_ids"][0])["item_count"] == 2
    assert only_cluster(client, name)["count"] == 1


def test_an_option_that_cannot_apply_is_refused_and_a_key_is_found_within_its_run(here, name):
    client = papayya.Papayya()
    for run in "ab":
        fail(name, 1, run_id=f"{name}-{run}", item_id=lambda n: name)
    [newer, older] = [item["id"] for item in client.items.list(agent=name)]

    assert status_of(client.triage.dismiss, older, run_id=f"{name}-b") == 404
    assert status_of(client.triage.dismiss, older, shown="1-abcdef") == 400
    assert status_of(client.triage.retry, older, budget_usd=1) == 400
    assert client.triage.dismiss(name, run_id=f"{name}-a")["run_ids"] == [f"{name}-a"]
    # The command ignores all three.
    options = ("--budget", "1", "--run", f"{name}-a", "--shown", "1-abcdef")
    assert "Replaying 1 item" in cli(here, "triage", "retry", newer, *options).stdout


def test_the_command_finds_a_key_only_within_its_run(here, name):
    for run in "ab":
        fail(name, 1, run_id=f"{name}-{run}", item_id=lambda n: name)
    fail(name, 1, run_id=f"{name}-c")

    cli(here, "triage", "dismiss", name, "--run", f"{name}-a")

    items = papayya.Papayya().items
    dispositions = [items.list(run_id=f"{name}-{run}")[0]["dlq_disposition"] for run in "ab"]
    assert dispositions == ["skipped", None]
    assert "has no item" in refusal(here, "triage", "dismiss", name, "--run", f"{name}-c")


@sqlite_client
@pytest.mark.parametrize("option", ["tenant", "cluster"])
def test_an_empty_filter_does_not_replay_everything(client, name, option):
    fail(name, 1, run_id=name)
    assert status_of(client.runs.replay, name, **{option: ""}) == 400
