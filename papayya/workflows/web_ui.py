"""What items and runs show in Temporal's Web UI and CLI."""

import json
import re
from collections.abc import Sequence
from urllib.parse import quote

from temporalio.common import SearchAttributePair

from papayya._statuses import ItemStatus, RunStatus
from papayya._util.display_text import cut
from papayya.workflows import messages
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import ApprovalPreview, ItemQueryResult, RunProgress, StepRequest, StepResult


def no_worker_reason(agent: str) -> str:
    return f"waiting for a worker that has agent {agent!r}; start one with: papayya worker APP"


def status(state: ItemState, agent: str) -> ItemQueryResult:
    """The answer to an item's `status` query."""
    snapshot, totals = state.snapshot, state.totals
    return ItemQueryResult(
        state=snapshot.status,
        reason=_reason(state, agent),
        outcome=totals.outcome,
        steps=totals.steps,
        pending_steps=[request.name for request in state.requests[:20]] if snapshot.host else [],
        tokens=totals.tokens,
        cost_usd=totals.cost_usd,
        cost_priced=totals.cost_priced,
        pending_approvals=snapshot.approvals,
        pending_waits=snapshot.waits,
        signals=state.signal_results,
        unapplied_signals=len(state.decisions),
        ignored_signals=state.ignored_signals,
        revision=snapshot.revision,
    )


def _reason(state: ItemState, agent: str) -> str | None:
    """What the item is waiting for, or why it ended as it did."""
    snapshot = state.snapshot
    reason = snapshot.reason or (state.wait_reason if snapshot.host else None)
    if snapshot.status == ItemStatus.QUEUED:
        return reason or no_worker_reason(agent)
    if state.host_timed_out:
        return "its host has stopped answering; checking whether it is alive"
    return (snapshot.error or reason or state.totals.outcome_reason) if state.finished else reason


def details(state: ItemState, agent: str, recent_steps: Sequence[str], namespace: str) -> str:
    """Markdown for the current details of an item's workflow."""
    snapshot, spending = state.snapshot, _escape_dollars(_spending(state))
    lines = [f"**{snapshot.status}**, outcome **{state.totals.outcome}**: {spending}"]
    if reason := _reason(state, agent):
        lines.append(code(reason))
    if snapshot.approvals:
        if snapshot.status == ItemStatus.QUARANTINE:
            lines.append("These calls wait for approval. Send the signal `release` first:")
        else:
            lines.append("Send the signal `approve` or `reject`, with one of these as its input:")
        lines.append("\n".join(map(_approval_line, snapshot.approvals)))
    if snapshot.waits:
        lines.append("Send the signal `event`, with one of these as its input, and your own data in it:")
        lines.append("\n".join(map(_wait_line, snapshot.waits)))
    lines += _family_links(snapshot, f"/namespaces/{quote(namespace, safe='')}/workflows")
    if recent_steps:
        lines.append("\n".join(recent_steps))
    return "\n\n".join(lines)


def _family_links(snapshot: messages.ItemSnapshot, workflows: str) -> list[str]:
    links = []
    if snapshot.parent is not None:
        links.append(f"[Its parent]({workflows}/{quote(snapshot.parent, safe='')})")
    if snapshot.child_run is not None and snapshot.indexed:
        query = f'{messages.RUN_ATTRIBUTE.name}="{snapshot.child_run}"'
        links.append(f"[Its latest children]({workflows}?query={quote(query, safe='')})")
    return links


def _wait_line(wait: messages.WaitPreview) -> str:
    example = code(json.dumps({"name": wait.name, "data": None}, ensure_ascii=False))
    return f"- {example}" + (f" to answer {code(wait.question)}" if wait.question else "")


def _approval_line(request: ApprovalPreview) -> str:
    call = f"{request.name} {json.dumps(request.arguments, ensure_ascii=False)}"
    return f"- {code(json.dumps({'call_id': request.call_id}))} for {code(call)}"


def step_summary(request: StepRequest) -> str:
    """What the timeline shows beside a step's label."""
    name = "" if request.name == request.label else f"{request.name} "
    return cut(name + json.dumps(request.input, ensure_ascii=False), 48)


def step_line(request: StepRequest, result: StepResult) -> str:
    """One finished step, as a line of the current details."""
    reason = f" {code(cut(result.reason, 100))}" if result.reason else ""
    facts = [f"**{result.outcome or 'ended'}**{reason}"]
    if request.kind == "llm":
        facts.append("unpriced" if result.cost_usd is None else _escape_dollars(f"${result.cost_usd:.6f}"))
    got, gave = (code(cut(json.dumps(v, ensure_ascii=False), 100)) for v in (request.input, result.result))
    return f"- {code(request.name)} {', '.join(facts)}: {got} → {gave}"


def memo(state: ItemState) -> dict[str, str]:
    """The item's outcome and cost. Unlike the current details, a memo can be read with no worker up."""
    snapshot, totals = state.snapshot, state.totals
    reason = snapshot.reason or totals.outcome_reason
    outcome = f"{snapshot.status}, {totals.outcome}" + (f": {reason}" if reason else "")
    return {"Outcome": outcome, "Cost": _spending(state)}


def search_attributes(state: ItemState) -> list[SearchAttributePair[str]]:
    snapshot = state.snapshot
    outcome = None if snapshot.host or snapshot.status == ItemStatus.QUEUED else state.totals.outcome
    found = (snapshot.run, snapshot.item_id, snapshot.tenant, snapshot.status, outcome)
    pairs = zip(messages.SEARCH_ATTRIBUTES, found, strict=True)
    return [SearchAttributePair(key, str(value)) for key, value in pairs if value and snapshot.indexed]


def code(text: str) -> str:
    """Wrap text in a Markdown code span, so that nothing in it is rendered as markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def _escape_dollars(text: str) -> str:
    """The Web UI takes a dollar sign outside code for the start of a formula, which ends at the next."""
    return text.replace("$", "\\$")


def _spending(state: ItemState) -> str:
    totals = state.totals
    cost = _dollars(totals.cost_usd, totals.cost_priced)
    return f"{cost}, {totals.tokens} tokens, {totals.steps} step{'' if totals.steps == 1 else 's'}"


def _dollars(amount: float | None, priced: bool) -> str:
    return "unpriced" if amount is None else f"${amount:.6f}" + ("" if priced else " plus unpriced calls")


def run_details(progress: RunProgress) -> str:
    """Markdown for a run's current details."""
    cost = _escape_dollars(_dollars(progress.cost_usd, progress.cost_priced))
    lines = [f"**{progress.state}**: {_counts(progress)}; {cost}"]
    return "\n\n".join([*lines, code(progress.reason)] if progress.reason else lines)


def run_memo(progress: RunProgress) -> dict[str, str]:
    """The run's outcome. The memo changes only with the status, so a moving run's figures are left out."""
    at_rest = progress.state not in (RunStatus.QUEUED, RunStatus.RUNNING)
    outcome = progress.state + (f": {progress.reason}" if progress.reason else "")
    cost = _dollars(progress.cost_usd, progress.cost_priced)
    items, cost = (_counts(progress), cost) if at_rest else ("", "")
    return {"Outcome": outcome, "Items": items, "Cost": cost}


def _counts(progress: RunProgress) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(progress.counts.items())) or "no items"
