"""Deals with the copies of a subject's text that kept items have, because their prompts included it."""

import json
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from papayya._ledger.store_tables import traces, vectors
from papayya._ledger.tables import steps
from papayya.client._erasure.survey import among

_NOTE = "earlier messages, erased"


def delete_history(db: sa.Connection, items: list[str]) -> None:
    """Take a session's earlier turns out of the prompts that these items' steps and traces show.

    Those prompts are only for people to read, so an item that resumes does not miss them.
    """
    query = sa.select(steps.c.item, steps.c.position, steps.c.entry).where(steps.c.item.in_(items))
    for item, position, stored in db.execute(query.where(steps.c.entry.contains("requests"))).all():
        entry = json.loads(stored)
        notes = json.loads(entry.get("call") or "{}")
        prompts = [request["messages"] for request in notes.get("requests", ())]
        if sum(_shorten(prompt, lambda message: message[0], ["note", _NOTE]) for prompt in prompts):
            changed = {"entry": json.dumps({**entry, "call": json.dumps(notes)})}
            db.execute(steps.update().filter_by(item=item, position=position), changed)
    shown = sa.select(traces.c.id, traces.c.trace).where(traces.c.item.in_(items))
    for id, stored in db.execute(shown).all():
        trace, note = json.loads(stored), {"role": "note", "text": _NOTE}
        prompts = [span["input"] for span in trace["spans"] if span["type"] == "llm"]
        if sum(_shorten(prompt, _role_of, note) for prompt in prompts if isinstance(prompt, list)):
            db.execute(traces.update().filter_by(id=id), {"trace": json.dumps(trace, ensure_ascii=False)})


def _role_of(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _shorten(prompt: list[Any], role_of: Callable[[Any], Any], note: Any) -> bool:
    """Put a note in place of the conversation before a prompt's last message. Returns whether it had one."""
    roles = [role_of(message) for message in prompt[:-1]]
    if has_history := "user" in roles or "assistant" in roles:
        prompt[next(n for n, role in enumerate(roles) if role != "system") : -1] = [note]
    return has_history


def items_that_recalled(db: sa.Connection, memories: set[int], whole_spaces: set[str]) -> set[str]:
    """The items whose searches found one of these memories. A search's result is needed to resume.

    The memories in `whole_spaces` are left out, because only their user's items can have found them.
    """
    found = among(db, sa.select(vectors.c.text, vectors.c.space), vectors.c.id, memories)
    if not (lines := {f"- {text}\n" for text, space in found if space not in whole_spaces}):
        return set()
    is_search = steps.c.label.regexp_match(r"(^|/)(search_)?memory(#\d+)?$")
    recallers = set()
    for item, entry in db.execute(sa.select(steps.c.item, steps.c.entry).where(is_search)):
        result = json.loads(entry).get("result")
        text = "".join(f"{part}\n" for part in (result if isinstance(result, list) else [result]))
        if any(line in text for line in lines):
            recallers.add(item)
    return recallers
