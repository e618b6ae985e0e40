"""What was sent to a model is shown as a conversation, under the redaction policy, and stored only once."""

import json
import uuid

import openai
import pytest
from agent_runs import Helper, add
from billing_provider import Refuse, Say
from commands import cli
from databases import sqlite_client
from model_clients import ask, user

from papayya import SQLiteSession, observe
from papayya.durable import DurableRunConfig, FileStore, Item


def said(requests):
    return [[f"{each['role']}: {each['text']}" for each in r["messages"]] + [r["reply"]] for r in requests]


@sqlite_client
@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-6-luna", "claude-haiku-4-5"])
def test_an_agents_calls_read_alike_in_every_protocol(client, billing, model):
    billing.brain = lambda turn: "It is 3." if turn.results else Say("Adding.", calls=[("add", {"a": 2})])
    run = Helper(model=model, tools=[add]).run_sync("Add one to 2", run_id=(id := str(uuid.uuid4())))

    assert said(request for step in client.items.steps(id) for request in step["requests"]) == [
        ["system: Help.", "user: Add one to 2", 'Adding.\ncalls add({"a": 2})'],
        ["note: 2 earlier messages, as in step model", "tool: 3", "It is 3."],
    ]
    first = next(span for span in run.trace.spans if span.type == "llm")
    assert (first.input[-1], first.output["reply"][:7]) == (
        {"role": "user", "text": "Add one to 2"},
        "Adding.",
    )


def test_logs_and_traces_print_the_conversation_as_text(here, billing):
    billing.brain = lambda turn: Refuse(503, "Busy.") if len(billing.received) == 1 else "One\n\x1b[31mTwo"
    Helper(model="gpt-5.5").run_sync("word " * 300 + "end", run_id=(id := str(uuid.uuid4())))

    for command in (["logs", id], ["traces", "show", id]):
        shown = cli(here, *command).stdout.partition("model, to gpt-5.5\n")[2]
        assert (
            shown.startswith("  system:    Help.\n  user:      word word")
            and "(1,503 characters; --full" in shown
        )
        assert "code: 503. Busy.\n  assistant: One\n             \\x1b[31mTwo" in shown
        assert "word end" in cli(here, *command, "--full").stdout


@sqlite_client
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"redact": ["card"]}, ['user: {"card": "[REDACTED]"}', "card=[REDACTED]"]),
        ({"redactor": lambda text: str(text).replace("4242", "x")}, ['user: {"card": "x"}', "card=x"]),
        ({"capture_inputs": False, "capture_outputs": False}, ["note: (not captured)", "(not captured)"]),
    ],
)
def test_the_policy_applies_to_the_record_and_to_temporals_history(client, here, billing, policy, expected):
    billing.brain, id = lambda turn: "card=4242", str(uuid.uuid4())
    with observe.scoped(**policy), client.item("job", run_id=id):
        assert ask('{"card": "4242"}') == "card=4242"

    assert said(client.items.steps(id)[0]["requests"]) == [expected]
    assert not any(b'4242"' in event.SerializeToString() for event in here.events(id))


@pytest.mark.parametrize("style", ["growing", "new prompt each turn", "sliding window", "one step"])
def test_the_record_grows_linearly_with_the_turns(billing, tmp_path, style):
    billing.brain, model = lambda turn: f"Answer {len(billing.answered)} " * 50, openai.OpenAI()

    def converse(turns):
        messages = []
        for turn in range(turns):
            system = {
                "role": "system",
                "content": "Be brief. " * 200 + (str(turn) if "prompt" in style else ""),
            }
            messages = [*messages[-8 if "window" in style else 0 :], *user(f"Question {turn} " * 50)]
            reply = model.chat.completions.create(model="gpt-5.5", messages=[system, *messages])
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return turns

    def size(turns):
        with Item(DurableRunConfig("job", f"{turns}", store=FileStore(tmp_path))) as item:
            (item.step(converse) if style == "one step" else converse)(turns)
        return (tmp_path / f"{turns}.json").stat().st_size

    assert size(40) < 2.2 * size(20)


@sqlite_client
def test_a_sessions_history_is_not_stored_again_with_each_run(client, billing, tmp_path):
    session, sizes = SQLiteSession("long", tmp_path / "sessions.db"), []
    for turn in range(12):
        Helper().run_sync(f"Question {turn:02} " * 100, session=session, run_id=(id := str(uuid.uuid4())))
        [request] = client.items.steps(id)[0]["requests"]
        sizes.append(len(json.dumps(request)))

    assert sizes[-1] < sizes[5] + 10 and request["messages"][1]["text"].endswith(
        "earlier messages, not stored"
    )
    assert request["messages"][-1]["text"].startswith("Question 11")
