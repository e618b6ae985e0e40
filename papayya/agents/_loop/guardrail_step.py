"""Runs guardrails, each as a step."""

import collections
import inspect
from collections.abc import Callable
from typing import Any

from papayya._serialization import digests
from papayya.agents import _user_code
from papayya.agents._json_data import as_text, with_markers
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import Place, key_for, new_key, notes_of
from papayya.agents.guardrails import BoundGuardrail, Guardrails, Phase, results_from
from papayya.durable._records import failures
from papayya.durable.decorators import mark_outcome
from papayya.durable.types import TaskEntry
from papayya.errors import GuardrailTripwireTriggered


async def guard(
    conversation: Conversation,
    guardrails: Guardrails,
    phase: Phase,
    value: Callable[[], Any],
    key: str,
    place: Place,
) -> bool:
    """Raise at the first that trips. True if any of them ran now, and not in an earlier drive."""
    journal, ran = conversation.journal, False
    counts: collections.Counter[str] = collections.Counter()
    for guardrail in guardrails.get(phase, ()):
        counts[guardrail.name] += 1
        own_key, checked = key_for(key, phase, guardrail.name, counts[guardrail.name]), value()
        variant = digests.digest(as_text(with_markers(checked)[0]))
        if (entry := await journal.recall(own_key, variant)) is None:
            conversation.check()
            entry, ran = await _run(conversation, guardrail, checked, own_key, place, variant), True
        if journal.result(entry):
            [result] = results_from([notes_of(entry)["guardrail"]], [guardrail])[phase]
            error = GuardrailTripwireTriggered(result)
            failures.blame(error, journal.attempt.id, entry.label)
            raise error
    return ran


async def _run(
    conversation: Conversation, guardrail: BoundGuardrail, value: Any, key: str, place: Place, variant: str
) -> TaskEntry:
    predicate, phase = guardrail.predicate, guardrail.phase
    assert predicate is not None
    notes: dict[str, Any] = {}

    async def check() -> bool:
        with _user_code.named_errors():
            tripped = bool(await _user_code.call(predicate, value))
        info = inspect.getdoc(predicate) if inspect.isroutine(predicate) else None
        notes["guardrail"] = {"name": guardrail.name, "phase": phase.value, "info": info, "tripped": tripped}
        if tripped:
            mark_outcome("failed", f"{phase.title} {guardrail.name} tripped")
        return tripped

    return await conversation.journal.step(
        key,
        (*place, (new_key(), "guardrail", guardrail.name)),
        conversation.label(guardrail.name),
        check,
        shown={phase.value: value},
        notes=notes,
        variant=variant,
        kind="guardrail",
        retries=0,
    )
