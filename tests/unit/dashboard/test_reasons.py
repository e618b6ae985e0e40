"""Stored reasons and advice, as the dashboard words them."""

import ast
import re
from pathlib import Path

import pytest
from memory_ledger import MemoryLedger, lease_of

import papayya
from papayya import _fences
from papayya._fences import Fence, FenceInputs, RateRule
from papayya._ledger.limits import parent_limits
from papayya._ledger.limits.capacity import TenantLimits
from papayya._ledger.reports import causes
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._statuses import ItemStatus
from papayya.dashboard.advice import for_browser
from papayya.dashboard.reasons import explain, reason_of, reason_of_cluster, reason_of_run, reason_of_span
from papayya.dashboard.renderer import templates
from papayya.durable._outcomes.inspectors import inspect_result, reply_problem
from papayya.models._protocols.readings import Reply
from papayya.tracing.spans import Span

FOR_PROGRAMMERS = re.compile(r"--[a-z]|\b[a-z]+_[a-z]+\b|\w\(\)|\w=|papayya\.\w|client\.\w|`|PAPAYYA_")


def item(status=ItemStatus.COMPLETED, reason=None, **fields):
    return ItemRow(id="i", run_id="r", agent="job", status=status, reason=reason, **fields)


def degraded(reason, step="ask", **fields):
    return item(outcome_reason=reason, outcome_step=step, degraded_steps=1, **fields)


def inspected(result):
    return inspect_result(result, None, allow_empty=False, allow_none=False).reason


def replied(**fields):
    return reply_problem(Reply(**fields), allow_empty=False)


@pytest.mark.parametrize(
    ("reason", "sentence"),
    [
        (inspected(None), "Step “ask” returned nothing."),
        (inspected(" "), "Step “ask” returned empty text."),
        (inspected([]), "Step “ask” returned an empty list."),
        (inspected({}), "Step “ask” returned a result with no fields."),
        (
            inspected({"embedding": [0.0] * 64}),
            "Step “ask” returned an embedding that is all zeros or not a number.",
        ),
        (replied(empty=True), "The model's reply in step “ask” was empty."),
        (replied(refused=True), "The model refused to answer in step “ask”."),
        (
            replied(stop_reason="MAX_TOKENS"),
            "The model's reply in step “ask” was cut off at its length limit.",
        ),
        (replied(stop_reason="stream_cut_off"), "The model's reply in step “ask” broke off before its end."),
        (
            replied(stop_reason="content_filter"),
            "The provider's filter blocked the model's reply in step “ask” (content filter).",
        ),
        (
            replied(stop_reason="new_one"),
            "The model's reply in step “ask” ended early, and the provider's reason was “new one”.",
        ),
        ("user:too_short", "A check rejected the result of step “ask”: too short."),
        ("user:No {total}!", "A check rejected the result of step “ask”: No {total}!"),
        ("user:judge:polite", "The judge “polite” rejected the result of step “ask”."),
        ("Input guardrail no_secrets tripped", "Input guardrail “no_secrets” stopped the agent."),
        ("budget", "Step “ask” was marked as degraded: budget."),
        (None, "Step “ask” was marked as degraded, and no reason was given."),
        (
            "1 of 3 children of job did not work: empty_dict",
            "1 of its 3 children of job did not work. For example: A step returned a result with no fields.",
        ),
    ],
)
def test_a_steps_reason_is_a_sentence_that_names_the_step(reason, sentence):
    assert reason_of(degraded(reason)) == sentence


def test_a_failure_names_its_step_and_a_bad_reply_comes_before_the_exception():
    error, failed = "ValueError: no row 7", ItemStatus.FAILED
    outside = item(failed, error, cause=causes.fold(error, None))
    inside = item(
        failed, error, outcome_reason=error, outcome_step="find#2", failed_steps=1, cause=outside.cause
    )
    after_reply = degraded("refusal", status=failed, cause="refusal")
    after_reply.reason = error

    assert reason_of(outside) == "The agent failed with ValueError: no row 7."
    assert reason_of(inside) == "Step “find#2” failed with ValueError: no row 7."
    assert reason_of_cluster(inside, 2) == "Step “find” failed with ValueError: no row <n>."
    assert reason_of_cluster(after_reply, 2) == "The model refused to answer in step “ask”."
    assert reason_of(after_reply) == (
        "The model refused to answer in step “ask”. The agent then failed with ValueError: no row 7."
    )


def test_an_item_that_worked_has_no_reason():
    assert templates.from_string("{{ reason_of(row) }}").render(row=item()) == ""


def test_the_same_code_is_worded_by_what_it_stopped():
    paused, run = ItemStatus.PAUSED, RunRow(id="r", agent="job")
    assert reason_of(item(paused, "budget", fence=Fence.BUDGET)).startswith("Its budget")
    assert reason_of(item(paused, "budget", fence=Fence.CAP)).startswith("The run's cap")
    assert reason_of_run(run, "budget").startswith("Items have spent their own budgets")
    assert reason_of(item(ItemStatus.QUARANTINE, "credit")) == "It was put in quarantine: credit."
    assert reason_of(item(ItemStatus.CANCELLED, "too late")) == "It was cancelled: too late."


def test_a_streak_says_what_its_steps_did():
    streak = _fences.find_violation(FenceInputs(streak=3, streak_limit=3, streak_reason="empty_none"))
    row = degraded("empty_none", status=ItemStatus.PAUSED, fence=Fence.STREAK)
    row.reason = streak.reason
    assert reason_of(row) == "It paused after 3 steps in a row did not work. Step “ask” returned nothing."
    assert reason_of_run(RunRow(id="r", agent="job"), streak.reason).startswith("An item paused after 3")


def test_a_span_has_a_sentence_for_its_reason_or_its_error():
    def span(error=None, **attributes):
        return Span(
            id="s",
            trace_id="t",
            parent_id=None,
            name="n",
            type="llm",
            start_time=0,
            error=error,
            attributes=attributes,
        )

    assert reason_of_span(span(step="ask", outcome="degraded", outcome_reason="refusal")).endswith(
        "step “ask”."
    )
    assert reason_of_span(span("KeyError: 1", step="ask")) == "Step “ask” failed with KeyError: 1."
    assert reason_of_span(span(stop_reason="end_turn")) == "The model finished."
    assert reason_of_span(span()) == ""


def reasons_from_the_ledger():
    with MemoryLedger() as ledger:
        ledger.renew("host")
        ledger.add_run(concurrency_cap=1)
        limits = {"run": TenantLimits(), "a": TenantLimits(concurrency=1), "b": TenantLimits(rate="1/min")}
        for name, limit in limits.items():
            for id in (f"{name}1", f"{name}2"):
                ledger.submit(id, partition_key=name, run_id="run" if name == "run" else id)
                row = ledger.claim(id, limits=limit)
            yield row.reason
        for id, style in (("c", None), ("d", "input")):
            yield ledger.release(lease_of(ledger.call(id, call_style=style))).reason


def test_no_pause_is_shown_as_a_code_or_with_advice_for_programmers():
    stored = [
        *Fence,
        *("detached", "diverged", "quarantine", "discarded", "replayed", "its run is paused: credit"),
        *reasons_from_the_ledger(),
        *(_fences.unpriced_reason("ask", model) for model in (None, "mine")),
        RateRule().violation_reason("11111"),
        parent_limits.held(_fences.FenceViolation(Fence.BUDGET, "budget")).reason,
        "outage: example.test has failed for 1 h (503)",
        "batch: the provider refused a whole batch (no)",
        "diverged: step 'a' was recorded with 1, and is now called with 2; resume to run the new call, "
        "or give the step a key= if the two are the same work",
    ]
    for reason in stored:
        sentence = explain(reason)
        assert re.fullmatch(r"[A-Z\d]\w* (\S+ ){2,}\S+\.", sentence), reason
        assert not FOR_PROGRAMMERS.search(sentence), sentence


def messages_in(path):
    """The texts in a source file, other than its docstrings, with `1` for each value that is put in."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in skipped:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "1" for part in parts)
            if text.count(" ") > 2:
                yield text


@pytest.mark.parametrize(
    "source",
    [
        "_control/operator_actions.py",
        "_ledger/commands/decisions.py",
        "_ledger/commands/replays.py",
        "_ledger/commands/resumes.py",
        "_ledger/rows/approval_rows.py",
        "agents/_loop/journal.py",
        "agents/_loop/model_step.py",
        "client/_queries/run_facts.py",
        "client/_queries/triage_targets.py",
        "durable/_attempt/attempt_fences.py",
    ],
)
def test_the_advice_in_a_module_whose_messages_reach_pages_is_reworded(source):
    for message in messages_in(Path(papayya.__file__).parent / source):
        assert not FOR_PROGRAMMERS.search(for_browser(message)), message


def test_a_users_own_words_are_not_reworded():
    text = "ValueError: pass --fresh or budget_usd=3 to my_script()"
    assert for_browser(text) == text
