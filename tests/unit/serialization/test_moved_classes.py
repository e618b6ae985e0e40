"""Records that name papayya's own classes outlive the moving of those classes."""

import importlib
import json

import pytest

import papayya
from papayya import Agent, CheckVerdict, tool
from papayya._serialization import class_lookup, values
from papayya._serialization.moved_classes import current_name
from papayya._statuses import ItemStatus, Outcome
from papayya.durable import DurableRunConfig, FileStore, Item
from papayya.durable._records.failures import decode_exception
from papayya.evals import Case
from papayya.models import ModelSettings, Usage
from papayya.testing import ScriptedModel, offline

# Every class that could be a step's result or exception, by the module that an earlier version had it in.
STORED = {
    "agents.approvals": ("ApprovalPending ApprovalRule Interruption"),
    "agents.contexts": ("RunContext"),
    "agents.guardrails": ("BoundGuardrail GuardrailResult GuardrailResults GuardrailVerdict Phase"),
    "agents.mcp": ("RemoteError"),
    "agents.mcp_results": ("RemoteError TextWithAttachments"),
    "agents.results": ("Run"),
    "agents.signatures": ("BadArguments"),
    "agents.spans": ("ToolCall"),
    "agents.states": ("RunState Transcript"),
    "agents.streams": ("AgentUpdatedStreamEvent RawResponsesStreamEvent RunItemStreamEvent"),
    "agents.subagents": ("Subagent Transfer"),
    "agents.tools": ("FunctionTool ToolUnreachable"),
    "client.client": ("RunResult"),
    "context.ingesting": ("Ingestion"),
    "context.knowledge": ("KnowledgeMatch"),
    "context.memory": ("MemoryMatch"),
    "context.sessions": ("SessionMessage SessionSummary"),
    "db.ledger": ("LedgerUnavailable"),
    "durable.judge": ("Judge"),
    "durable.outcomes": ("CheckVerdict"),
    "durable.types": ("DurableRunConfig DurableRunResult RunCheckpoint TaskEntry"),
    "errors": (
        "CreditExhausted DuplicateToolCallError EncodingError GuardrailTripwireTriggered InputError "
        "ItemBusy ItemCancelled MaxTokensExceeded MaxTurnsExceeded ModelBehaviorError NonRetriable "
        "OperatorError PapayyaAPIError PapayyaError RunCancelled RunTimeout RunaError "
        "ServiceUnavailable SessionNotFound SetupError StepLimitExceeded UnexpectedError UserError "
        "WorkloadPaused"
    ),
    "evals.cases": ("Case"),
    "evals.reports": ("CaseReport EvaluationResult Report Status"),
    "models.assembly": ("BrokenReply"),
    "models.types": (
        "InputTokensDetails ModelRequest ModelResponse ModelSettings OutputTokensDetails "
        "StreamDelta ToolSchema Usage"
    ),
    "serve.keys": ("MissingAPIKey"),
    "serve.schemas": "Decision RunRequest",
    "tracing.traces": ("Span SpanRow Trace"),
    "worker.stopping": ("HostFailed"),
}
STORED_NAMES = [f"papayya.{module}:{name}" for module, names in STORED.items() for name in names.split()]


@pytest.fixture
def installed(monkeypatch):
    """Make papayya look like an installed package, whose moved classes are not searched for."""
    monkeypatch.setattr(papayya, "__file__", "/venv/lib/site-packages/papayya/__init__.py")
    monkeypatch.setattr(class_lookup, "_found", {})


@pytest.mark.parametrize("stored", STORED_NAMES)
def test_the_table_says_where_each_class_is_defined_now(installed, stored):
    module, name = current_name(stored).split(":")
    cls = getattr(importlib.import_module(module), name, None)

    assert getattr(cls, "__module__", None) == module, f"{stored} has moved. Update moved_classes.py."
    assert class_lookup.find_class(stored) is cls


def test_a_users_module_is_not_taken_for_one_of_ours():
    assert current_name("models.types:Usage") == "models.types:Usage"


def test_old_values_load_as_their_classes(installed):
    verdict = {
        "$": "dataclass",
        "v": {"status": "degraded", "reason": "thin"},
        "c": "papayya.durable.outcomes:CheckVerdict",
    }
    assert values.decode(verdict) == CheckVerdict("degraded", "thin")
    assert values.decode(
        {
            "$": "dataclass",
            "v": {
                "requests": 1,
                "input_tokens": 2,
                "output_tokens": 0,
                "total_tokens": 0,
                "input_tokens_details": {
                    "$": "dataclass",
                    "v": {"cached_tokens": 0, "cache_write_tokens": 0},
                    "c": "papayya.models.types:InputTokensDetails",
                },
                "output_tokens_details": {
                    "$": "dataclass",
                    "v": {"reasoning_tokens": 0},
                    "c": "papayya.models.types:OutputTokensDetails",
                },
            },
            "c": "papayya.models.types:Usage",
        }
    ) == Usage(requests=1, input_tokens=2)


def test_an_old_exception_is_raised_as_its_class(installed):
    module, name = current_name("papayya.agents.tools:ToolUnreachable").split(":")
    expected = getattr(importlib.import_module(module), name)

    error = decode_exception(
        {
            "args": {"$": "tuple", "v": ["down"]},
            "classes": [
                "papayya.agents.tools:ToolUnreachable",
                "papayya.errors:ServiceUnavailable",
                "papayya.errors:RunaError",
                "builtins:Exception",
            ],
            "message": "down",
            "attributes": {"message": "down"},
        }
    )
    assert (type(error), str(error)) == (expected, "down")


def look(city: str) -> str:
    """Look a city up."""
    return city


class Helper(Agent):
    name, model, tools = "helper", "gpt-4o-mini", [tool(look)]


class Holder:
    def __init__(self, content):
        self.content = content


ARGUMENTS = {
    "dataclass": lambda: CheckVerdict("degraded", "thin"),
    "nested dataclass": lambda: Usage(requests=1, input_tokens=2),
    "settings": lambda: ModelSettings(temperature=0.5),
    "case": lambda: Case(input="Hi"),
    "class": lambda: Usage,
    "function": lambda: papayya.mark_degraded,
    "exception": lambda: papayya.NonRetriable("no"),
    "API error": lambda: papayya.PapayyaAPIError(409, "no"),
    "item": lambda: Item(DurableRunConfig("other")),
    "judge": lambda: papayya.llm_judge(name="tone", model="gpt-4o-mini", rubric="Is polite"),
    "tool": lambda: tool(look),
    "agent": Helper,
    "in a user's object": lambda: Holder(Usage(requests=1)),
}
# As the code wrote them before any module had moved.
KEYS = {
    "dataclass": "0868ea39e0f6813560f478a89a9f31ba",
    "nested dataclass": "03a0bfebad11643484de7f5962678da5",
    "settings": "5251774bd1b718a3d3cce10f2af44078",
    "case": "207e8bc1db8d9215bf4bf8790b3d9903",
    "class": "70c02f9c91d5f131ead2f3187d396844",
    "function": "37950acb9ae8769460b0e953035488a2",
    "exception": "017e3b341b9a8214375abfcb497b875f",
    "API error": "99ea73f025befc9d6ef4cb9fd1fced52",
    "item": "386fff83ddfa382607c7eff9ccbea929",
    "judge": "6d6d8d5e41c943320b29148b91f8fbc4",
    "tool": "494166e47d8ec925b97539888bf195d4",
    "agent": "d56660cea74090f4e1de159754a8ae8b",
    "in a user's object": "5c1b8ae37e7f427fadde69b02e577d07",
}


def key_of_a_call_with(argument):
    item = Item(DurableRunConfig("job"))
    item.step("work", lambda value: 1)(argument)
    return item.complete().tasks[0].call["key"]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_call_that_is_given_one_of_our_objects_keeps_its_key(name):
    assert key_of_a_call_with(ARGUMENTS[name]()) == KEYS[name]


def test_a_call_that_is_given_an_agent_during_its_run_keeps_its_key():
    class Busy(Agent):
        name, model = "busy", "gpt-4o-mini"

    with offline(ScriptedModel(lambda request: key_of_a_call_with(agent))):
        agent = Busy()
        assert agent.run_sync("Hi").output == "f95209a9cc1937c5d164251b885bc99e"


def test_statuses_are_stored_and_matched_as_plain_strings(tmp_path):
    assert values.dumps({Outcome.OK: [ItemStatus.PAUSED]}) == values.dumps({"ok": ["paused"]})
    assert key_of_a_call_with(ItemStatus.PAUSED) == key_of_a_call_with("paused")

    with Item(DurableRunConfig("job", "id", store=FileStore(tmp_path))) as item:
        item.step("fine", lambda: 1)()
        item.step("empty", lambda: "")()
        result = item.complete()
    assert {type(text) for text in (result.status, *(task.outcome_status for task in result.tasks))} == {str}
    fine, empty = json.loads((tmp_path / "id.json").read_text())["tasks"].values()
    assert ("outcome_status" in fine, empty["outcome_status"]) == (False, "degraded")
