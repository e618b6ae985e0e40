"""Traces: what they withhold, and where they go."""

import asyncio
import json
import logging
import uuid

import pytest
from filing_agent import SSN, Clerk
from provider import calls, echo, play

from papayya import Span, Trace, db, observe
from papayya.tracing import ConsoleExporter, DatabaseExporter


class Kept(list):
    export = list.append


@pytest.mark.parametrize(
    "policy",
    [{"redact": ["SSN"]}, {"redactor": lambda value: json.loads(json.dumps(value).replace(SSN, "x"))}],
    ids=["keys", "redactor"],
)
def test_redaction_reaches_nested_keys_arguments_logs_and_temporal(here, model, caplog, policy):
    caplog.set_level(logging.DEBUG, "papayya")
    person = {"person": {"name": "Ann", "ids": [{"ssn": SSN}]}}
    model.respond = play(
        calls(("file", person), ("fail", person), ("pay", person)), f"```json\n{json.dumps(person)}```"
    )
    with observe.scoped(**policy):
        state = Clerk().run_sync(json.dumps(person)).to_state()
        state.approve(state.pending[0])
        run = Clerk().run_sync(state)

    logs = "\n".join(each.getMessage() for each in caplog.records if each.name.startswith("papayya"))
    stored = asyncio.run(db.traces().get(run.trace.id))
    for shown in (repr(run.trace.spans), repr(stored.spans), logs, here.history(run.run_id)):
        assert "Ann" in shown and SSN not in shown
    assert SSN in run.output and SSN in run.tool_calls[0].output
    assert SSN in here.client.items.get(run.run_id)["output"]


def test_concurrent_tasks_have_policies_of_their_own(here, model):
    model.respond = play(calls(("file", {"person": {"name": "é" * 50}})), echo)
    barrier, first, second = asyncio.Barrier(2), Kept(), Kept()

    async def under(**policy):
        with observe.scoped(max_tool_result_bytes=22), observe.scoped(**policy):
            await barrier.wait()
            run = await Clerk().run("Whisper")
            await barrier.wait()
        return run

    async def both():
        return await asyncio.gather(
            under(capture_inputs=False, exporter=first), under(capture_outputs=False, exporter=[second])
        )

    deaf, mute = asyncio.run(both())
    assert (first, second) == ([deaf.trace], [mute.trace])
    assert {span.input for span in deaf.trace.spans} == {span.output for span in mute.trace.spans} == {None}
    assert deaf.trace.spans[2].output == '{"saved": [{"name": "… [truncated from 125 bytes]'
    assert "Whisper" not in here.history(deaf.run_id) and "saved" in here.history(deaf.run_id)
    assert "Whisper" in here.history(mute.run_id) and "saved" not in here.history(mute.run_id)
    assert asyncio.run(db.traces().get(deaf.trace.id)) is None


def test_a_broken_exporter_or_redactor_costs_nothing_and_shows_nothing(here, model, caplog, capsys):
    class Broken:
        def export(self, trace):
            raise OSError("no route")

    id = str(uuid.uuid4())
    with observe.scoped(
        exporter=[Broken(), ConsoleExporter(), DatabaseExporter()], redactor=lambda value: 1 / 0
    ):
        run, _ = (Clerk().run_sync("Hi", run_id=id) for _ in range(2))
    assert (run.output, run.trace.spans[0].input) == ("Hello.", "[REDACTED]") and "no route" in caplog.text
    assert capsys.readouterr().out == f"{run.trace}\n"
    assert asyncio.run(db.traces().list(limit=1, agent="Clerk")) == [run.trace]


def test_a_stored_trace_is_replaced_and_found_by_each_filter(each_here):
    id, store = uuid.uuid4().hex, db.traces()
    span = Span("s", id, None, "clerk", "agent", 1.0, status="error", input="nul \0")
    failed = Trace(id, f"Class{id}", 1.0, session_id=id, spans=[span], metadata={"agent": id})

    async def use():
        await store.save(Trace(id, "earlier", 1.0))
        await store.save(failed)
        assert await store.get(id) == failed
        for wanted in ({"agent": id}, {"agent": f"Class{id}"}, {"session_id": id, "status": "error"}):
            assert await store.list(**wanted) == [failed]
        assert await store.list(agent=id, status="ok") == []

    asyncio.run(use())
