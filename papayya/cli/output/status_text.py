"""Prints the status of a run or an item."""

import shlex

import typer

from papayya._statuses import FINISHED, RUN_FINISHED, ItemStatus, RunStatus
from papayya._util.display_text import dollars, printable
from papayya.cli.output import advice
from papayya.cli.output.terminal import brief, moment, print_heading, print_json, print_table, say, shown_cost
from papayya.client._queries.run_facts import REUSED_EVERY_STEP
from papayya.client._queries.typed_answers import hint_for
from papayya.client.ledger_values import RunSummary
from papayya.client.operator_client import OperatorClient
from papayya.durable._records.record_types import ItemRecord

_PROBLEMS_SHOWN = 5
_TENANTS_SHOWN = 10
_ARGUMENTS_SHOWN = 4000


def show_run(client: OperatorClient, id: str, json: bool) -> None:
    """Print all that `papayya status` says of a run."""
    record, url = client.runs.get(id), client.ui_url(run=id)
    if json:
        print_json({**record, "url": url})
        return
    print_run(client, id)
    say()
    print_link(client, url)


def show_item(client: OperatorClient, id: str, json: bool) -> None:
    """Print all that `papayya status` says of an item."""
    record = client.items.get(id)
    url = client.ui_url(item=record["id"])
    if json:
        print_json({**record, "url": url})
        return
    print_item(record)
    if children := client.displays.child_runs(record["id"]):
        say()
    for each in children:
        counts = ", ".join(f"{count:,} {status}" for status, count in each.counts.items())
        say(f"Children of {each.run.agent}: {counts or 'none'} (papayya status {advice.short(each.run.id)})")
    if record["status"] not in FINISHED:
        for decision in client.items.decisions(record["id"])[-1:]:
            if decision["refusal"]:
                say(f"Its latest signal had no effect: {decision['refusal']}", limit=500)
    print_link(client, url)


def print_run(client: OperatorClient, id: str) -> None:
    """Print a run's counts, costs and tenants, and its largest problems with their remedies."""
    facts = client.displays.facts(id)
    summary, run = facts.summary, facts.summary.run
    name = f" ({run.name})" if run.name else ""
    why = f" ({facts.reason})" if facts.reason and summary.status != RunStatus.BUDGET_EXCEEDED else ""
    say(f"Run {run.id}{name} of {run.agent}: {summary.status}{why}")
    width = len(str(summary.size))
    print_table([("", key, f"{count:>{width}}", cost) for key, count, cost in facts.lines])
    for note in facts.notes:
        say(note)
    if REUSED_EVERY_STEP in facts.notes:
        again = (
            f"{advice.short(run.id)} --outcome any --fresh"
            + f" --app {shlex.quote(run.app or '')}" * bool(run.app)
        )
        say(f"To run the steps again: papayya replay {again}")
    if summary.replay and summary.replay.recovered and summary.status in RUN_FINISHED and run.task_queue:
        source = advice.short(run.replayed_from or "")
        say(f"For the results with these in place: papayya runs export {source} --out FILE")
    _print_tenants(summary)
    problems = client.displays.problems_of_run(id, _PROBLEMS_SHOWN + 1)
    shown = [each for each in problems[:_PROBLEMS_SHOWN] if not each.cluster.example.detached]
    advice.print_problems(shown, id)
    if len(problems) > _PROBLEMS_SHOWN:
        say()
        say(f"There are more: papayya triage --run {advice.short(id)}")
    is_advised = any(each.cluster.example.status == ItemStatus.PAUSED for each in shown)
    if run.fence and summary.status in (RunStatus.PAUSED, RunStatus.BUDGET_EXCEEDED) and not is_advised:
        say()
        say(advice.resume_advice(summary))


def exit_for(status: str, counts: dict[str, int]) -> None:
    """Exit 1 if an item failed or was cancelled, and 3 if work is left."""
    if status != RunStatus.COMPLETED:
        has_failures = counts.keys() & {ItemStatus.FAILED, ItemStatus.CANCELLED}
        raise typer.Exit(1 if status == RunStatus.CANCELLED or has_failures else 3)


def _print_tenants(summary: RunSummary) -> None:
    if summary.tenants.keys() - {None}:
        by_cost = sorted(summary.tenants.items(), key=lambda pair: -pair[1].nanos)
        lines = [(name or "(none)", str(t.items), str(t.not_ok), shown_cost(t)) for name, t in by_cost]
        say()
        print_table(lines[:_TENANTS_SHOWN], ("tenant", "items", "not ok", "cost"))
        if len(lines) > _TENANTS_SHOWN:
            say(f"… and {len(lines) - _TENANTS_SHOWN:,} more, which --json lists")


def print_item(record: ItemRecord, *, with_values: bool = True, stderr: bool = False) -> None:
    version, replay = record["agent_version"], record["replayed_by"]
    is_completed = record["status"] == ItemStatus.COMPLETED
    lines = {
        "item": record["id"],
        "item_id": record["item_id"],
        "agent": record["agent"] + ("" if version in (None, "unknown") else f" (version {version})"),
        "run": record["group_id"] if record["group_id"] != record["id"] else None,
        "parent": record["parent_id"],
        "tenant": record["partition_key"],
        "status": record["status"],
        "superseded": "its row has since been edited or removed" if record["superseded"] else None,
        "outcome": record["outcome"] if record["step_count"] or record["status"] in FINISHED else None,
        "reason": record["reason"],
        "error code": record["error_code"],
        "replay of": record["replayed_from"],
        "triaged": f"replayed as {replay}" if replay else record["dlq_disposition"],
        "callback": record["callback_status"],
        "steps": str(record["step_count"]),
        "cost": f"{dollars(record['cost_usd'], record['cost_priced'])}, {record['tokens']:,} tokens",
        "input": brief(record["input"], 300) if with_values and record["input"] is not None else None,
        "output": brief(record["output"], 300) if with_values and is_completed else None,
    }
    print_table([(name, value) for name, value in lines.items() if value], stderr=stderr)
    print_interruptions(record, stderr=stderr)
    _print_waits(record, stderr=stderr)


def _print_waits(record: ItemRecord, *, stderr: bool) -> None:
    """Print each question and each event that the item waits for, with the command that answers it."""
    id = advice.short(record["id"])
    for wait in record["waits"]:
        expiry = f", until {moment(wait['expires_at'])}" if wait["expires_at"] else ""
        say(stderr=stderr)
        if wait["question"] is None:
            print_heading(f"{record['agent']} waits for the event {wait['name']!r}{expiry}:", stderr=stderr)
            say(f"  papayya send {id} {advice.last_word(wait['name'])} DATA", stderr=stderr)
        else:
            print_heading(f"{record['agent']} asks{expiry}:", stderr=stderr)
            say(f"  {printable(wait['question'], _ARGUMENTS_SHOWN)}", stderr=stderr)
            command = f"papayya answer {id} --question {wait['id']} ANSWER"
            say(f"  {command}   (it takes {printable(hint_for(wait['schema']), 200)})", stderr=stderr)


def print_interruptions(record: ItemRecord, *, stderr: bool = False) -> None:
    """Print each tool call that waits for a person, with the commands that answer it."""
    id = advice.short(record["id"])
    for call in record["interruptions"]:
        target = f"{id} {advice.last_word(call['call_id'])}"
        expiry = f", until {moment(call['expires_at'])}" if call["expires_at"] else ""
        cut = "  (cut short: --json shows it whole)" if len(call["arguments"]) > _ARGUMENTS_SHOWN else ""
        answers = f"papayya reject {target}"
        if record["status"] == ItemStatus.QUARANTINE:
            release = f"papayya triage retry {id}"
            answers = f"It cannot be approved in quarantine ({record['reason']}). To release it: {release}"
        elif not record["superseded"]:
            answers = f"papayya approve {target}   or   {answers}"
        say(stderr=stderr)
        print_heading(f"{call['agent']} wants to call {call['name']}{expiry}:", stderr=stderr)
        say(f"  {printable(call['arguments'], _ARGUMENTS_SHOWN)}{cut}", stderr=stderr)
        say(f"  {answers}", stderr=stderr)


def print_decision(client: OperatorClient, verb: str, record: ItemRecord, json: bool) -> None:
    """Say that a tool call was approved or rejected, and what its item needs next."""
    if json:
        print_json(record)
        return
    continues = advice.who_continues(client.displays.is_for_workers(record["id"]))
    then = "It still waits on:" if record["interruptions"] else f"{continues}."
    say(f"{verb}, on item {record['id']}. {then}")
    print_interruptions(record)


def print_link(client: OperatorClient, url: str | None, *, stderr: bool = False) -> None:
    if url is not None:
        note = "  (up while `papayya dev` runs)" if client.is_embedded else ""
        say(f"Web UI: {url}{note}", stderr=stderr)
