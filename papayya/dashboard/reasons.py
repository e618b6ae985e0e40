"""Turns the reasons that the ledger stores into whole sentences for the dashboard's pages.

A stored reason is a code such as `empty_dict`, a clause such as `its run was cancelled`, an exception, or a
user's own words. A step's reason says what was wrong with its result. The reason of an item or a run says why
it is in its state. The two are looked up apart, so a step that a user marks with `budget` is no pause.
"""

import re

from papayya._fences import Fence
from papayya._statuses import RAN_TO_END, ItemStatus, Outcome
from papayya.client.ledger_values import ItemRow, RunRow
from papayya.dashboard.advice import for_browser
from papayya.durable._records.record_types import StepRecord
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.evals import CaseReport, EvaluationResult, Status
from papayya.models._protocols.readings import CUT_OFF, Reply, is_unfinished
from papayya.tracing.spans import Span

_Patterns = list[tuple[re.Pattern[str], str]]


def _patterns(*pairs: tuple[str, str]) -> _Patterns:
    """Each pattern matches a whole reason. Its sentence has `{0}`, `{1}` and so on for the groups."""
    return [(re.compile(pattern, re.DOTALL), sentence) for pattern, sentence in pairs]


# In these sentences, `{step}` stands for a phrase such as `step “fetch”`.
_STEP_CODES = {
    "empty_none": "{step} returned nothing.",
    "empty_string": "{step} returned empty text.",
    "empty_sequence": "{step} returned an empty list.",
    "empty_dict": "{step} returned a result with no fields.",
    "degenerate_embedding": "{step} returned an embedding that is all zeros or not a number.",
    "llm_empty_content": "The model's reply in {step} was empty.",
    "refusal": "The model refused to answer in {step}.",
}
_AT_LENGTH_LIMIT = "The model's reply in {step} was cut off at its length limit."
_STOP_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), _AT_LENGTH_LIMIT),
    "model_context_window_exceeded": "The model's reply in {step} was cut off, as its context was full.",
    CUT_OFF: "The model's reply in {step} broke off before its end.",
    "incomplete": "The model's reply in {step} was incomplete.",
    "pause_turn": "The model stopped in {step} before a tool that its provider runs had finished.",
    "malformed_function_call": "The model made a malformed tool call in {step}.",
}
_STEP_PATTERNS = _patterns(
    (r"user:judge:(.*)", "The judge “{0}” rejected the result of {step}."),
    (r"([\w ]+? guardrail) (.*) tripped", "{0} “{1}” stopped the agent."),
    (r"\w+: the judge failed: (.*)", "The judge failed in {step}: {0}"),
    (
        r"(the model could not be shown .*); return plain data, .*",
        "In {step}, {0}. A developer must change what the tool returns.",
    ),
)
_EXCEPTION = re.compile(
    r"[A-Z]\w*(Error|Exception|Exceeded|Expired|Group)\b(: .*)?|[A-Z][a-z]+[A-Z]\w*: .*", re.S
)
_CHILDREN = re.compile(r"(\S+) of (\S+) children of (.*?) did not work: (.*)", re.DOTALL)
_STREAK = re.compile(r"(\S+) consecutive degraded steps: (.*)", re.DOTALL)
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z0-9]+)+")

_CALLER_GONE = "It goes on when the program that ran it is started again"
_CAP_REACHED = "The run's cap does not cover the next call. Raise the cap to go on."
_STATE_CODES = {
    "detached": f"Its caller has gone. {_CALLER_GONE}.",
    "diverged": "A step was called with other arguments than before. Resume it to run the new call.",
    "quarantine": "It is in quarantine until someone releases or discards it.",
    "quarantined by an operator": "An operator put it in quarantine.",
    "discarded": "It was discarded from quarantine.",
    "replayed": "It was taken out of quarantine, and a replay took its place.",
    "interrupted": "It was interrupted.",
    "not started": "It has not started.",
    "cancelled": "It was cancelled.",
    Fence.BUDGET: "Its budget does not cover the next call. Raise it to go on.",
    Fence.CAP: _CAP_REACHED,
    Fence.UNPRICED: "The cost of a call is unknown, so the budget cannot count it.",
    Fence.CREDIT: "The provider's account is out of credit. Top it up, then resume.",
    Fence.STREAK: "Too many steps in a row did not work.",
    Fence.RATE: "Too many of the agent's latest items failed or were degraded.",
    Fence.APPROVAL: "It is waiting for someone to approve or reject a call.",
    Fence.QUESTION: "It is waiting for someone to answer a question.",
    Fence.OUTAGE: "The provider has been failing for a long time. Resume it once the provider is back.",
    Fence.BATCH: "Its requests cannot go in the provider's batches.",
    Fence.PARENT: "It is held with its parent, and goes on when its parent does.",
    Fence.WAIT: "It is waiting for a timer, an event or its children.",
    Fence.RUN_FULL: "It is waiting, because its run has as many items running as it may.",
    Fence.TENANT_FULL: "It is waiting, because its tenant has as many items running as it may.",
    Fence.TENANT_RATE: "It is waiting, because its tenant has reached its rate limit.",
    Fence.NOT_STARTED: "It is waiting while items that were cut off by a crash are retried.",
}
# A run that no fence has paused takes the commonest reason of its items.
_ITEMS_CODES = {
    "diverged": "Items are paused at a step that got other arguments than before. See the Inbox.",
    "quarantine": "Items are in quarantine. Release or discard them in the Inbox.",
    Fence.BUDGET: "Items have spent their own budgets. Raise those in the Inbox.",
    Fence.APPROVAL: "Items are waiting for someone to approve or reject their calls in the Inbox.",
    Fence.QUESTION: "Items are waiting for someone to answer their questions in the Inbox.",
}
_QUARANTINE_PATTERNS = _patterns(
    (
        r"step (.*) is not repeatable and was cut off, so its outcome is unknown; check (.*)",
        "Step {0} is not repeatable and was cut off, so its outcome is unknown. Check {1}",
    ),
    (r"its host died (\S+ times in a row .*); it may (.*)", "The process running it died {0}. It may {1}"),
    (r"quarantined by an operator", _STATE_CODES["quarantined by an operator"]),
)
_STATE_PATTERNS = _patterns(
    (r"detached: (.*); run it again .*, or start a worker", f"{{0}}. {_CALLER_GONE}, or a worker takes it."),
    (r"detached: (.*); run it again .*", f"{{0}}. {_CALLER_GONE}."),
    (
        r"unpriced: step (.*) reported no usage, .*",
        "Step {0} reported no usage, so the budget cannot count it. Get a developer to fix it, then resume.",
    ),
    (
        r"unpriced: no price is known for model (.*), so the budget .*",
        "No price is known for model {0}, so the budget cannot count it. "
        "Get a developer to add its price, then resume.",
    ),
    (
        r"diverged: (step .*); resume to run the new call, or cancel .*",
        "{0}. The step is not repeatable. Resume the item to run the new call, "
        "or cancel it if the two are the same work.",
    ),
    (r"diverged: (step .*); resume to run the new call, .*", "{0}. Resume the item to run the new call."),
    (
        r"diverged: the map of (.*) has other elements .*",
        "Its children of {0} were given other inputs than it has now. Resume it to run the new ones.",
    ),
    (r"diverged: (.*)", "{0}"),
    (r"outage: (.*)", "The provider is unavailable: {0}. Resume once it is back."),
    (r"batch: (.*)", "The run cannot use the provider's batches: {0}"),
    (r"(\S+) of last (\S+) runs degraded", "{0} of the agent's last {1} items failed or were degraded."),
    (r"waiting: (.*)", "It is waiting, because {0}"),
    (
        r"((?:waiting|sleeping|gathering|retrying|running|held back|set aside|in step|between steps)\b.*)",
        "It is {0}",
    ),
    (r"(cancelled by .*)", "It was {0}"),
)
_STATE_PREFIXES = {
    "held with its parent: ": "It is held with its parent.",
    "its run is paused: ": "Its run is paused.",
}


def reason_of(row: ItemRow, latest: str | None = None) -> str:
    """The sentence that says why an item did not work or is not moving. It is empty if there is no reason.

    `latest` is a reason from elsewhere, such as what Temporal says that the item waits for. It takes the
    place of the stored reason.
    """
    if latest and latest not in (row.reason, row.outcome_reason):
        return explain(latest)
    from_step = ""
    if row.outcome_reason or row.step_outcome != Outcome.OK:
        from_step = step_reason(row.outcome_reason, row.outcome_step, row.step_outcome)
    if not row.reason:
        return from_step
    if row.status == ItemStatus.FAILED:
        if row.full_reason != row.reason:
            return f"{from_step} {_sentence(f'The agent then failed with {row.reason}')}"
        return _failure(row.reason, row.outcome_step if row.blamed_step else None)
    if row.status == ItemStatus.QUARANTINE:
        known = _match(_QUARANTINE_PATTERNS, row.reason)
        return known or _sentence(f"It was put in quarantine: {row.reason}")
    if row.status == ItemStatus.CANCELLED and not row.reason.startswith("its "):
        return _state_reason(row.reason) or _sentence(f"It was cancelled: {row.reason}")
    if (streak := _STREAK.fullmatch(row.reason)) and streak[2] == row.outcome_reason:
        return _streak(streak[1], from_step)
    return explain(row.reason, row.fence)


def reason_of_cluster(example: ItemRow, size: int) -> str:
    """The sentence for the cause that a cluster's items share. `example` is one of its `size` items."""
    if size == 1 or example.status not in RAN_TO_END:
        return reason_of(example)
    cause, step = example.cause or "", example.blamed_step
    if example.reason and example.full_reason == example.reason:
        return _failure(cause, step)
    return step_reason(cause, step, example.step_outcome)


def reason_of_run(run: RunRow, reason: str | None) -> str:
    """The sentence for the reason that a run's summary gives."""
    if run.fence is None and reason in _ITEMS_CODES:
        return _ITEMS_CODES[reason]
    if streak := _STREAK.fullmatch(reason or ""):
        return _streak(streak[1], step_reason(streak[2], None, Outcome.DEGRADED), "An item")
    return explain(reason, run.fence)


def reason_of_step(record: StepRecord) -> str:
    """The sentence that says why a step did not work. It is empty for a step that is ok."""
    reason, label, outcome = record["outcome_reason"], record["label"], record["outcome_status"]
    if outcome == Outcome.OK:
        return _sentence(f"{_phrase(label)} was marked as ok: {reason}") if reason else ""
    return _failure(reason, label) if reason and record["error"] else step_reason(reason, label, outcome)


def reason_of_span(span: Span) -> str:
    """The sentences that say what went wrong in a span, or else why its model stopped."""
    step, outcome = span.attributes.get("step"), span.attributes.get("outcome")
    reason, said = span.attributes.get("outcome_reason"), []
    if reason or (outcome in (Outcome.DEGRADED, Outcome.FAILED) and not span.error):
        said.append(step_reason(reason, step, outcome or Outcome.DEGRADED))
    if span.error and span.error not in (reason or ""):
        is_exception = _EXCEPTION.fullmatch(span.error)
        said.append(_failure(span.error, step) if step or is_exception else explain(span.error))
    if not said and (stop := span.attributes.get("stop_reason")):
        if is_unfinished(stop):
            return _stop_reason(stop, _phrase(step))
        return (
            "The model stopped to call tools." if re.search("tool|function", stop) else "The model finished."
        )
    return " ".join(said)


def reason_of_result(result: EvaluationResult) -> str:
    """The sentence for one metric's verdict on a case."""
    if result.reason == "the case has no expected":
        return "The case has no expected answer."
    if result.metric == "tool_correctness":  # Its reason starts with the tool's name.
        return _sentence(f"The tool {result.reason}")
    return explain(result.reason) if result.metric == "run_completed" else _sentence(result.reason)


def reason_of_case(case: CaseReport) -> str:
    """The sentences that say which metric a case failed first, and why. A case that passed has none."""
    if (result := next((each for each in case.results if not each.passed), None)) is None:
        return ""
    metric = result.metric.replace("_", " ")
    what = (
        f"It could not be graded on {metric}." if result.status == Status.ERROR else f"It failed on {metric}."
    )
    return f"{'It did not finish.' if result.metric == 'run_completed' else what} {reason_of_result(result)}"


def explain(reason: str | None, fence: Fence | None = None) -> str:
    """The sentence for the state of an item, a run or an agent. `fence` is what has paused it, if known."""
    if not reason:
        return ""
    if known := _state_reason(reason, fence) or _known_step_reason(reason, "a step"):
        return known
    return _failure(reason, None) if _EXCEPTION.fullmatch(reason) else _sentence(_words(reason))


def step_reason(reason: str | None, label: str | None, outcome: str) -> str:
    """The sentence for the reason of a step that is not ok. `label` is the step's, if it is known."""
    step = _phrase(label)
    if not reason or reason == outcome:  # A cause or a streak has the outcome in place of a missing reason.
        return _sentence(f"{step} was marked as {outcome}, and no reason was given")
    if known := _known_step_reason(reason, step):
        return known
    if outcome == Outcome.FAILED or _EXCEPTION.fullmatch(reason):
        return _failure(reason, label or "")
    return _sentence(f"{step} was marked as {outcome}: {_words(reason)}")


def _known_step_reason(reason: str, step: str) -> str | None:
    if reason in _STEP_CODES:
        return _sentence(_STEP_CODES[reason].format(step=step))
    if reason.startswith("llm_stop_reason:"):
        return _stop_reason(reason.partition(":")[2], step)
    if children := _CHILDREN.fullmatch(reason):
        bad, size, agent, first = children.groups()
        parts = (
            _known_step_reason(each, "a step") or explain(each) for each in first.split(", and then ", 1)
        )
        example = "" if first == "None" else f" For example: {' '.join(parts)}"
        return f"{bad} of its {size} children of {agent} did not work.{example}"
    if reason.startswith("user:") and not reason.startswith("user:judge:"):
        said = _words(reason.removeprefix("user:").strip())
        return _sentence(f"A check rejected the result of {step}{': ' if said else ''}{said}")
    return _match(_STEP_PATTERNS, reason, step)


def _stop_reason(stop: str, step: str) -> str:
    code = stop.rpartition(":")[2].strip().lower()
    if code in _STOP_REASONS:
        return _STOP_REASONS[code].format(step=step)
    words = code.replace("_", " ")
    if Reply(stop_reason=code).was_declined:
        return f"The provider's filter blocked the model's reply in {step} ({words})."
    return f"The model's reply in {step} ended early, and the provider's reason was “{words}”."


def _state_reason(reason: str, fence: Fence | None = None) -> str | None:
    if reason in _STATE_CODES:  # A run's cap and an item's budget store the same code.
        return _CAP_REACHED if fence == Fence.CAP else _STATE_CODES[reason]
    for prefix, sentence in _STATE_PREFIXES.items():
        if (rest := reason.removeprefix(prefix)) != reason:
            spent = "The money that it may spend does not cover the next call."
            return f"{sentence} {spent if rest == Fence.BUDGET else explain(rest)}"
    if streak := _STREAK.fullmatch(reason):
        return _streak(streak[1], step_reason(streak[2], None, Outcome.DEGRADED))
    return _match(_STATE_PATTERNS, reason)


def _streak(length: str, cause: str, who: str = "It") -> str:
    steps = "a step" if length == "1" else f"{length} steps in a row"
    return f"{who} paused after {steps} did not work. {cause}"


def _failure(reason: str, label: str | None) -> str:
    """`label` is `None` for a failure outside any step, and empty if the step is not known."""
    who = "the agent" if label is None else _phrase(label)
    if known := _known_step_reason(reason, who):
        return known
    return _sentence(f"{who} failed{' with' if _EXCEPTION.fullmatch(reason) else ':'} {_words(reason)}")


def _phrase(label: str | None) -> str:
    """How a sentence names a step. The steps of papayya's own bookkeeping are not named."""
    if not label:
        return "a step"
    return "the agent's work" if label.startswith(RESERVED_PREFIX) else f"step “{label}”"


def _match(patterns: _Patterns, reason: str, step: str = "") -> str | None:
    for pattern, sentence in patterns:
        if found := pattern.fullmatch(reason):
            return _sentence(sentence.format(*found.groups(), step=step))
    return None


def _words(text: str) -> str:
    """Spell a user's own code, such as `too_short`, as words."""
    return text.replace("_", " ") if _SNAKE_CASE.fullmatch(text) else text


def _sentence(text: str) -> str:
    """Start the text with a capital, unless it starts with a name from code, and end it with a full stop."""
    if not (text := for_browser(text).strip()):
        return ""
    if re.match(r"[a-z]+(?:'s)?(?:[ ,:]|$)", text) and not text.startswith("papayya"):
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "!", "?", "…")) else f"{text}."
