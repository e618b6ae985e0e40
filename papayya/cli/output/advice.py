"""Prints clusters of items, and words the command that deals with each of them."""

import shlex
from collections.abc import Sequence
from decimal import Decimal

from rich.text import Text

from papayya._fences import NANOS, Fence
from papayya._statuses import RAN_TO_END, ItemStatus, Outcome
from papayya._util.display_text import printable
from papayya.cli.output.terminal import COLOURS, console, say, shown_cost
from papayya.client._queries.displays import Problem
from papayya.client.ledger_values import ItemRow, RunSummary
from papayya.durable._records.entries import MARK
from papayya.errors import InputError

_BEFORE_RETRYING = {
    "provider_auth": "Correct the API key, then",
    "provider_rate_limit": "Make the request smaller, or raise the rate limit, then",
    "provider_overloaded": "Once the provider is back",
    "provider_server": "Once the provider is back",
    "provider_context": "Shorten the prompt, then",
    Fence.CREDIT: "Top up the provider's account, then",
    Fence.OUTAGE: "Once the provider is back",
    Fence.UNPRICED: "Once it can be priced",
    Fence.STREAK: "Fix the cause, then",
    Fence.RATE: "`papayya triage` shows what went wrong with this agent. Fix the cause, then",
}
"""What a person has to do first, by error code or by fence."""


def print_problems(problems: Sequence[Problem], run: str | None, tenant: str | None = None) -> None:
    """`run` and `tenant` are the filters that the items were counted under. The commands repeat them."""
    width = max((len(f"{problem.cluster.tally.items:,}") for problem in problems), default=0)
    for problem in problems:
        row, tally = problem.cluster.example, problem.cluster.tally
        status = Outcome.DEGRADED if row.status == ItemStatus.COMPLETED else row.status
        where = " in ".join(filter(None, [row.blamed_step, None if run else row.agent]))
        reason = row.full_reason or ""
        cause = (reason if tally.items == 1 or row.fence else row.cause) or status
        heading = Text.assemble(
            (f"{tally.items:>{width},} {status}", COLOURS.get(status, "")),
            printable(f"{f' at {where}' if where else ''}, {shown_cost(tally)}: "),
            (printable(cause, 300), "bold"),
        )
        example = printable(row.item_id, 40) + " " if row.item_id else ""
        say()
        console().print(heading)
        say(f"{'':{width}} Example: {example}(papayya logs {short(row.id)})")
        say(f"{'':{width}} {remedy(problem, run, tenant)}")
        if row.status in RAN_TO_END and row.step_count and row.blamed_step in (None, MARK):
            say(f"{'':{width}} That reuses its recorded steps. If a reply is to blame, add --fresh.")


def short(id: str) -> str:
    """Write an id as a word of a command. A UUID is cut to a prefix that is still unique among millions."""
    return id[:13] if len(id) == 36 and id.count("-") == 4 else shlex.quote(id)


def last_word(text: str) -> str:
    """Write a text as the last word of a command, so that a leading dash does not make it an option."""
    return f"{'-- ' * text.startswith('-')}{shlex.quote(text)}"


def who_continues(is_for_workers: bool) -> str:
    worker = "A worker that has its agent, the" if is_for_workers else "The"
    return f"{worker} same `papayya run`, or a call with its run_id, will continue it"


def resume_advice(summary: RunSummary) -> str:
    """Say how to resume a paused run. At its cap, suggest a new cap from what its items have cost so far."""
    run = summary.run
    command, is_command = f"papayya resume {short(run.id)}", run.app and not run.task_queue
    if run.fence == Fence.CAP and run.cap_nanos:
        finished = [summary.groups[key] for key in ("completed", "degraded") if key in summary.groups]
        each = sum(group.nanos for group in finished) / max(sum(group.items for group in finished), 1)
        likely = 1.2 * each * summary.size
        higher = f"{Decimal(f'{max(likely, 1.5 * run.cap_nanos) / NANOS:.2g}'):f}"
        again = "repeat its `papayya run` with" if is_command else command
        return f"To go on under a higher cap: {again} --budget {higher}"
    if run.fence == Fence.BATCH:
        live = "repeat its command without --batch" if is_command else f"{command} --live"
        again = "repeat it as it is" if is_command else command
        return f"To go on at the full price: {live}   To try again: {again}"
    if run.fence == Fence.OUTAGE and is_command:
        command = "repeat its command"
    return f"{_to_go_on(run.fence)}: {command}"


def item_advice(row: ItemRow, summary: RunSummary) -> str:
    """Say how to resume a paused item, or its whole run if that is paused."""
    if summary.run.fence:
        return resume_advice(summary)
    more = " --budget DOLLARS" if row.fence == Fence.BUDGET else ""
    return f"{_to_go_on(row.fence)}: papayya resume {short(row.id)}{more}"


def remedy(problem: Problem, only_run: str | None, tenant: str | None) -> str:
    """Say what to do about a cluster, with the command that does it."""
    row, cluster, run = problem.cluster.example, problem.cluster, problem.run
    target = f"{row.cluster}" + (f" --run {short(only_run)}" if only_run else "")
    target += f" --tenant {shlex.quote(tenant)}" if tenant else ""
    members = f"{target} --shown {cluster.shown}"
    retry, dismiss = f"papayya triage retry {members}", f"papayya triage dismiss {members}"
    if row.detached:
        # For an item outside a run, the same code would start another item unless it is given the id.
        return "Run the same command or code again to continue." if run else f"{who_continues(row.offered)}."
    if row.status == ItemStatus.QUARANTINE:
        return f"To release: {retry}   To discard: {dismiss}"
    if row.fence in (Fence.APPROVAL, Fence.QUESTION):
        what = "call" if row.fence == Fence.APPROVAL else "question"
        others = f"   The others: papayya triage list {target}" if cluster.tally.items > 1 else ""
        return f"To see the {what} and answer it: papayya status {short(row.id)}{others}"
    if row.status == ItemStatus.PAUSED:
        if problem.paused_run is not None:
            return resume_advice(problem.paused_run)
        if row.fence in (Fence.BUDGET, Fence.CAP):
            whose = "item" if row.fence == Fence.BUDGET else "run"
            return f"To allow each {whose} more: {retry} --budget DOLLARS"
        return f"{_to_go_on(row.fence)}: {retry}"
    if row.replay_style is None or row.error_type == InputError.__name__:
        return f"Correct it and run it again, then: {dismiss}"
    app = "" if problem.has_worker else f" --app {shlex.quote(run.app) if run and run.app else 'APP'}"
    return f"{_BEFORE_RETRYING.get(row.error_code or '', 'Fix the cause, then')}: {retry}{app}"


def _to_go_on(fence: str | None) -> str:
    return _BEFORE_RETRYING.get(fence or "", "To go on")
