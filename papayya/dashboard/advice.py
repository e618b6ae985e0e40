"""Words papayya's advice for a person who has only the browser.

The ledger and the client advise a programmer, so they name arguments, flags and settings. Much of that advice
is stored as text, also by earlier releases, so it is reworded here phrase by phrase as it is shown.
"""

import re

from papayya.client._queries.blocked_work import BlockedWork

_OPERATOR = "whoever runs papayya"
_CHECK_DATABASE = f"Ask {_OPERATOR} to check the database."
_PHRASES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Prices and limits.
        (r"\b([Gg])ive one with papayya\.set_price\(\)", r"\1et a developer to add its price"),
        (
            r"Have such a step return the provider's whole response\.",
            "A developer can change such a step so that its cost is counted.",
        ),
        (r"Resume it with a higher one: budget_usd=\.", "Resume it with a higher one."),
        (r"\bbudget_usd (must be a positive number)", r"A budget \1"),
        (r"(?<=\.) Leave it out for no limit\.", ""),
        (r"\bbudget_usd (is for paused items, and these are not paused\.) Leave it out\.", r"A budget \1"),
        (r"(go on only when their whole run does\.) Leave out limit\.", r"\1 Resume the run on its page."),
        (r"\b(\S+) of last (\S+) runs degraded", r"\1 of its last \2 items failed or were degraded"),
        (r"\bat concurrency_(?:cap|per_key)=(\S+)", r"at the limit of \1 running at once"),
        (r"\bat rate_limit=\s*(\d+) */ *min", r"at the limit of \1 started each minute"),
        (r"\bat rate_limit=\s*(\d+) */ *sec", r"at the limit of \1 started each second"),
        (r"\bset_rate_limit allows\b", "the agent's own rate limit allows"),
        (r"more than max_duration_seconds=(\S+)\.", r"longer than its time limit of \1 s."),
        (r"\bmore LLM calls than max_steps=(\S+)", r"more model calls than the limit of \1"),
        (r"\bRaise max_turns, or have its", "A developer can allow more turns, or have its"),
        (r"\bRaise max_tokens to allow more\.", "A developer can allow more."),
        (r"\braise ModelSettings\(max_tokens=\.\.\.\)", "a developer can raise that limit"),
        # Callers and workers.
        (r"; start one with: papayya worker APP", ""),
        (
            r"; if that was cut off, repeat its idempotency_key or cancel it",
            ". If that was cut off, have them submitted again, or cancel the run in the Inbox",
        ),
        (r"\bRun that code again with the same run_id\.", "The program that ran it must be started again."),
        (r"\bOpen the item again with the same run_id\.", "The program that ran it must be started again."),
        (r"\bUse a new run_id to do its work again\.", "Its work must be submitted as a new item."),
        (r"\bUse a new run_id, or correct PAPAYYA_DATABASE_URL\.", _CHECK_DATABASE),
        (r"\bTo try it again, start it again with the same id\.", "To try it again, replay it."),
        # Replays and triage.
        (r"\bReplay the item with --fresh\.", "A developer can run the item again without its saved steps."),
        (r"\bTo run it again all the same, use force=True\.", "There is nothing to replay."),
        (r" To run what it left, replay it with the outcome 'cancelled'\.", ""),
        (r"`papayya triage` shows what is left", "The Inbox shows what is left"),
        (r"\bTo answer it: papayya status \S+", "Answer it in the Inbox."),
        (r"; `papayya logs` shows it", ""),
        (r", so give (?:a call_id|an id)\.", ". Use the buttons in the Inbox."),
        (r" Give the person's name in the option 'by'\.", ""),
        # Mistakes in an agent's code or set-up.
        (r"\bRemove inline=True\.", "A developer must change that."),
        (
            r"\bLeave out store= to run it on Temporal, or in a test use papayya\.testing\.offline\(\S*\)\.",
            "A developer must run it on Temporal.",
        ),
        (r", as in MCPServer\(name=\.\.\.\),", ""),
        (
            r"\bCall it in an @agent function(?: or a tool)?\. In a thread, .*?copy_context\(\)\.run\.",
            "A developer must move the call into an agent.",
        ),
        (r" in the ledger at .*\. Check the id and PAPAYYA_DATABASE_URL\.", ". Try the search."),
        (r"\bGive its whole id, and check PAPAYYA_DATABASE_URL\.", "Try the search."),
        (r"\bCheck that database, or correct PAPAYYA_DATABASE_URL\.", _CHECK_DATABASE),
        (
            r"\bGive every worker and client of this task queue the same PAPAYYA_DATABASE_URL\.",
            f"Ask {_OPERATOR} to give every worker the same database.",
        ),
        # A run's callback.
        (r"^Callback: delivered$", "The run's callback was delivered."),
        (r"^Callback: failed: (.*)", r"The run's callback could not be delivered: it got \1."),
        (r"^Callback: retrying: (.*)", r"The run's callback got \1, and will be sent again."),
    )
]


def for_browser(text: str) -> str:
    """The text, with each piece of papayya's advice to programmers reworded. Other text is left as it is."""
    for pattern, replacement in _PHRASES:
        text = pattern.sub(replacement, text)
    return text


def for_blocked_work(work: BlockedWork) -> str:
    """What a person can do about work that cannot move."""
    if work.needs == "resume":
        return "Its runs and submitted items do not start. Once the cause is fixed, press Resume."
    if work.needs == "worker":
        return f"No running worker has this agent. Ask {_OPERATOR} to start one, and the work will go on."
    if work.run is None or work.run.exhausted:
        return "The work goes on when the program that ran it is started again."
    if work.run.task_queue is None:
        return "It goes on when the program that ran it is started again. To give it up, press Cancel."
    return "If that was cut off, whoever submitted the run can submit it again. To give it up, press Cancel."
