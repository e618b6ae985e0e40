"""Runs guardrails, each as a step."""

import collections
import inspect
from collections.abc import Callable
from typing import Any

from papayya._serialization import digests
from papayya._statuses import Outcome
from papayya.agents import _user_code
from papayya.agents._json_data import as_text, with_markers
from papayya.agents._loop.conversation import Conversation
from papayya.agents._loop.journal import key_for, new_key
from papayya.agents._loop.step_notes import Place, StepNotes, notes_of
from papayya.agents.guardrails import BoundGuardrail, GuardrailRecord, Guardrails, Phase, results_from
from papayya.durable.decorators import mark_outcome
from papayya.durable.types import TaskEntry
from papayya.errors import GuardrailTripwireTriggered


async def run_guardrails(
    conversation: Conversation,
    guardrails: Guardrails,
    phase: Phase,
    value: Callable[[], Any],
    key: str,
    place: Place,
) -> bool:
    """Run this phase's guardrails on `value()`, in order, and raise at the first that trips.

    Returns whether any of them ran now, rather than being read from an earlier attempt's record.
    """
    journal, ran = conversation.journal, False
    counts: collections.Counter[str] = collections.Counter()
    for guardrail in guardrails.get(phase, ()):
        counts[guardrail.name] += 1
        own_key, checked = key_for(key, phase, guardrail.name, counts[guardrail.name]), value()
        variant = digests.digest(as_text(with_markers(checked)[0]))
        if (entry := await journal.find_or_reuse(own_key, variant)) is None:
            conversation.stop_if_failed()
            entry, ran = await _run(conversation, guardrail, checked, own_key, place, variant), True
        if journal.result(entry):
            record = notes_of(entry).guardrail
            assert record is not None
            [result] = results_from([record], [guardrail])[phase]
            raise journal.blamed(GuardrailTripwireTriggered(result), entry)
    return ran


async def _run(
    conversation: Conversation, guardrail: BoundGuardrail, value: Any, key: str, place: Place, variant: str
) -> TaskEntry:
    predicate, phase, name, notes = guardrail.predicate, guardrail.phase, guardrail.name, StepNotes()
    assert predicate is not None

    async def check() -> bool:
        nonlocal notes
        with _user_code.wrap_errors():
            tripped = bool(await _user_code.call(predicate, value))
        info = inspect.getdoc(predicate) if inspect.isroutine(predicate) else None
        notes = StepNotes(guardrail=GuardrailRecord(name=name, phase=phase.value, info=info, tripped=tripped))
        if tripped:
            mark_outcome(Outcome.FAILED, f"{phase.title} {name} tripped")
        return tripped

    return await conversation.journal.step(
        key,
        (*place, (new_key(), "guardrail", name)),
        conversation.label(name),
        check,
        shown={phase.value: value},
        notes=lambda: notes,
        variant=variant,
        kind="guardrail",
        retries=0,
    )
