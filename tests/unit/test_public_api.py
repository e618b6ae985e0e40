"""The public names: which there are, and what an editor or a type checker learns about them."""

import ast
import dataclasses
import functools
import inspect
import pickle
import textwrap
import typing
from pathlib import Path

import pytest
import surface

import papayya
import papayya.durable.types


def test_the_public_names():
    root = """
        Client CreditExhausted Item ItemCancelled NonRetriable Papayya PapayyaAPIError PapayyaError PapayyaRun
        RunResult WorkloadPaused active_item active_run_id agent classify_provider_error durable
        idempotency_key llm map_frame mark_degraded mark_outcome papayya set_price sleep step wait_for
        ApprovalRejected set_rate_limit
        CheckVerdict llm_judge schedule trigger WorkerPlugin configure
        Agent AgentUpdatedStreamEvent Hooks Interruption LoggingHooks MCPServer Phase RawResponsesStreamEvent
        Run RunContext RunItemStreamEvent RunState RunStream StreamEvent approval content guardrail tool
        ConversationItem Model ModelRequest ModelResponse ModelSettings OpenAICompatibleModel StreamDelta
        Usage DuplicateToolCallError GuardrailTripwireTriggered MaxTokensExceeded MaxTurnsExceeded
        ModelBehaviorError OperatorError RunTimeout RunaError ServiceUnavailable UnexpectedError UserError
        Span Trace TraceExporter observe db project
        Cache Knowledge KnowledgeMatch Memory MemoryCache MemoryMatch SQLiteCache SQLiteSession
        Session SessionNotFound
        Case CaseReport Dataset EvaluationResult Report Status
    """
    types = "CheckpointStore DurableRunConfig DurableRunResult RunCheckpoint TaskEntry"
    durable = f"{types} FileStore Item MemoryStore PapayyaRun SQLiteStore papayya"
    for module, names in ((papayya, root), (papayya.durable, durable), (papayya.durable.types, types)):
        assert sorted(module.__all__) == sorted(names.split())
        assert all(getattr(module, name) for name in module.__all__)
    assert papayya.Client is papayya.Papayya and papayya.PapayyaRun is papayya.Item
    assert (papayya.memory.Memory, papayya.tracing.config.observe) == (
        papayya.Memory,
        papayya.observe,
    )
    assert papayya.compact.default_compactor([], 0) is None
    assert callable(papayya.map) and callable(papayya.iter)


def test_small_public_types():
    result = pickle.loads(pickle.dumps(papayya.RunResult("text", "id", "completed")))
    assert (result, result.output, result.run_id, result.status) == ("text", "text", "id", "completed")
    paused = pickle.loads(pickle.dumps(papayya.WorkloadPaused("budget", "id")))
    assert (str(paused), paused.reason, paused.run_id) == ("budget", "budget", "id")


@pytest.mark.parametrize("package", [papayya, papayya.durable])
def test_a_star_import_means_the_same_to_a_type_checker(package):
    *_, assignment = ast.parse(Path(package.__file__).with_suffix(".pyi").read_text()).body
    assert sorted(ast.literal_eval(assignment.value)) == sorted(package.__all__)


def public_objects():
    """Each public class, function, method and property, by its full name."""
    for name, value in surface.exports():
        if not getattr(value, "__module__", "").startswith("papayya"):
            continue
        if inspect.isclass(value):
            yield name, value
            for attribute, member in surface.members(value).items():
                if function := surface.function_in(getattr(member, "fget", getattr(member, "func", member))):
                    yield f"{name}.{attribute}", function
        elif inspect.isfunction(value):
            yield name, value


def test_every_annotation_can_be_resolved():
    """Python 3.14 evaluates annotations for `inspect.signature`, so none may need `TYPE_CHECKING`."""
    unresolved = {}
    for name, value in public_objects():
        for annotated in (value, value.__init__) if inspect.isclass(value) else (value,):
            try:
                typing.get_type_hints(annotated)
            except NameError as error:
                unresolved[name] = str(error)
    assert unresolved == {}


@functools.cache
def written_docstring(cls):
    """A class's docstring as it is in the source. `dataclass` makes one up for a class that has none."""
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0])


def test_every_public_name_has_a_docstring():
    def docstring(value):
        if inspect.isclass(value):
            return written_docstring(value) if dataclasses.is_dataclass(value) else value.__doc__
        return inspect.getdoc(value)

    assert [name for name, value in public_objects() if not docstring(value)] == []
