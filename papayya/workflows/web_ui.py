"""What an item shows in Temporal's Web UI and CLI."""

import json
import re
from collections.abc import Sequence
from typing import Any

from temporalio.common import SearchAttributePair

from papayya._util.display_text import cut
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import (
    ITEM_ID,
    OUTCOME,
    RUN,
    STATUS,
    TENANT,
    ApprovalPreview,
    RunProgress,
    StepRequest,
    StepResult,
)


def no_worker_reason(agent: str) -> str:
    return f"waiting for a worker that has agent {agent!r}; start one with: papayya worker APP"


def status(state: ItemState, agent: str) -> dict[str, Any]:
    """The answer to the `status` query."""
    standing, totals = state.standing, state.totals
    reason = standing.reason or (state.note if standing.host else None)
    if standing.status == "queued":
        reason = reason or no_worker_reason(agent)
    elif state.doubts_host:
        reason = "its host has stopped answering; checking whether it is alive"
    elif state.finished:
        reason = standing.error or reason or totals.outcome_reason
    return {
        "state": standing.status,
        "reason": reason,
        "outcome": totals.outcome,
        "steps": totals.steps,
        "pending_steps": [request.name for request in state.requests[:20]] if standing.host else [],
        "tokens": totals.tokens,
        "cost_usd": totals.cost_usd,
        "cost_priced": totals.cost_priced,
        "pending_approvals": [request.model_dump() for request in standing.approvals],
        "signals": state.settled,
        "unsettled_signals": len(state.decisions),
        "ignored_signals": state.ignored,
        "revision": standing.revision,
    }


def details(state: ItemState, agent: str, recent_steps: Sequence[str]) -> str:
    """Markdown for the workflow's current details."""
    now = status(state, agent)
    lines = [f"**{now['state']}**, outcome **{now['outcome']}**: {_no_math(_spending(state))}"]
    if now["reason"]:
        lines.append(code(now["reason"]))
    if requests := state.standing.approvals:
        if now["state"] == "quarantine":
            lines.append("These calls wait for approval. Send the signal `release` first:")
        else:
            lines.append("Send the signal `approve` or `reject`, with one of these as its input:")
        lines.append("\n".join(map(_request_line, requests)))
    if recent_steps:
        lines.append("\n".join(recent_steps))
    return "\n\n".join(lines)


def _request_line(request: ApprovalPreview) -> str:
    call = f"{request.name} {json.dumps(request.arguments, ensure_ascii=False)}"
    return f"- {code(json.dumps({'call_id': request.call_id}))} for {code(call)}"


def step_summary(request: StepRequest) -> str:
    """What the timeline shows beside a step's label."""
    name = "" if request.name == request.label else f"{request.name} "
    return cut(name + json.dumps(request.input, ensure_ascii=False), 48)


def step_line(request: StepRequest, result: StepResult) -> str:
    """One finished step, as a line of the current details."""
    facts = [
        f"**{result.outcome or 'ended'}**" + (f" {code(cut(result.reason, 100))}" if result.reason else "")
    ]
    if request.kind == "llm":
        facts.append("unpriced" if result.cost_usd is None else _no_math(f"${result.cost_usd:.6f}"))
    got, gave = (code(cut(json.dumps(v, ensure_ascii=False), 100)) for v in (request.input, result.result))
    return f"- {code(request.name)} {', '.join(facts)}: {got} → {gave}"


def memo(state: ItemState) -> dict[str, str]:
    """The item's bottom line. Unlike the current details, it shows with no worker up."""
    standing, totals = state.standing, state.totals
    reason = standing.reason or totals.outcome_reason
    outcome = f"{standing.status}, {totals.outcome}" + (f": {reason}" if reason else "")
    return {"Outcome": outcome, "Cost": _spending(state)}


def search_attributes(state: ItemState) -> list[SearchAttributePair[str]]:
    standing = state.standing
    outcome = None if standing.host or standing.status == "queued" else state.totals.outcome
    keys = (RUN, ITEM_ID, TENANT, STATUS, OUTCOME)
    found = (standing.run, standing.item_id, standing.tenant, standing.status, outcome)
    pairs = [SearchAttributePair(key, value) for key, value in zip(keys, found, strict=True) if value]
    return pairs if standing.indexed else []


def code(text: str) -> str:
    """Markdown that shows someone's text as text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def _no_math(text: str) -> str:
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
    cost = _no_math(_dollars(progress.cost_usd, progress.cost_priced))
    lines = [f"**{progress.state}**: {_counts(progress)}; {cost}"]
    return "\n\n".join([*lines, code(progress.reason)] if progress.reason else lines)


def run_memo(progress: RunProgress) -> dict[str, str]:
    settled = progress.state not in ("queued", "running")
    outcome = progress.state + (f": {progress.reason}" if progress.reason else "")
    cost = _dollars(progress.cost_usd, progress.cost_priced)
    return {
        "Outcome": outcome,
        "Items": _counts(progress) if settled else "",
        "Cost": cost if settled else "",
    }


def _counts(progress: RunProgress) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(progress.counts.items())) or "no items"
