"""What constructing an agent resolves and refuses. None of it needs a key or a server."""

import inspect
import typing
from decimal import Decimal

import pydantic
import pytest
import typing_extensions

from papayya import Agent, Hooks, MCPServer, ModelSettings, Phase, UserError, approval, guardrail, tool
from papayya.agents import FunctionTool, Run, RunStream
from papayya.agents import agent as agent_module
from papayya.agents._setup.output_type import output_type_of
from papayya.models._wire.request_cleanup import WRAPPER_KEY
from papayya.testing import ScriptedModel


@tool
def search(query: str): ...


@guardrail
def rude(text): ...


class Base(Agent):
    name = "base"


class Other(Agent):
    name = "other"


class Twin(Agent):
    name = "base"


class Needy(Agent):
    def __init__(self, database): ...


def test_an_argument_wins_even_when_it_is_none():
    class Mixin:
        region = "eu"

    class Declared(Mixin, Base):
        tools, guardrails, max_turns, _own = (search,), (rude, rude.o), 3, "anything"

        def helper(self): ...

    declared, overridden = Declared(), Declared(max_turns=None, tools=None, name="renamed")
    assert (declared.max_turns, declared.tools, declared.model) == (3, [search], "gpt-6-luna")
    assert (overridden.max_turns, overridden.tools, overridden.name) == (None, [], "renamed")
    assert {phase: len(bound) for phase, bound in declared.bound_guardrails.items()} == {
        Phase.INPUT: 1,
        Phase.OUTPUT: 2,
    }
    assert (declared.model_settings, declared.history, declared.compactor) == (ModelSettings(), [], None)
    with pytest.raises(TypeError, match="max_turn"):
        Declared(max_turn=1)


MISTAKES = {
    "Subclass it": lambda: Agent(name="x"),
    'name = "nameless"': lambda: type("Nameless", (Agent,), {})(),
    "Did you mean 'instructions'": lambda: type("Typo", (Base,), {"instruction": "x"})(),
    "provider:model": lambda: Base(model="mistral-large"),
    "object with get_response": lambda: Base(model=None),
    "ModelSettings\\(temperature=0\\)": lambda: Base(model_settings={"temperature": 0}),
    "1 or more": lambda: ModelSettings(max_tokens=0),
    "function of \\(context\\)": lambda: Base(instructions=lambda: "x"),
    "takes a list": lambda: Base(tools=search),
    "Put @tool above": lambda: Base(tools=[len]),
    "in subagents": lambda: Base(tools=[Other]),
    "Put @guardrail above": lambda: Base(guardrails=[len]),
    "takes classes": lambda: Base(subagents=[Other()]),
    "as_tool": lambda: Base(subagents=[Needy]),
    "name_override": lambda: Base(tools=[search, search]),
    "rename one": lambda: Base(subagents=[Twin]),
    "stdio": lambda: Base(mcp=[MCPServer()]),
    "Pass Hooks\\(\\)": lambda: Base(hooks=Hooks),
    "Use a dataclass": lambda: Base(output_type=Needy),
    "None for no limit": lambda: Base(max_turns=0),
    "positive number of seconds": lambda: Base(timeout="5"),
    "budget_usd must be": lambda: Base(budget_usd=-1),
    "its tools are: search": lambda: Base(tools=[search], model_settings=ModelSettings(tool_choice="find")),
    "memory": lambda: Base(memory="sometimes"),
    "Name each parameter": lambda: tool(lambda *args: None, name_override="x"),
    "Use any of: n, ctx": lambda: tool(
        lambda n: 0, name_override="x", needs_approval=approval(lambda m: True)
    ),
    "under @approval": lambda: tool(lambda: 0, name_override="x", needs_approval=lambda: True),
    "one argument": lambda: guardrail(lambda: True),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_a_mistake_is_refused_with_its_fix(fix):
    with pytest.raises(UserError, match=fix):
        MISTAKES[fix]()


def test_a_graph_may_have_cycles_and_builds_each_class_once():
    class Billing(Agent):
        name, tools, mcp = "billing", (search,), (MCPServer(name="books").stdio("never-started"),)

    class Triage(Agent):
        name, subagents = "triage", (Billing,)

    Billing.subagents = [Triage.handoff]
    triage = Triage()

    [billing] = triage.handoffs
    assert triage.tools[0].delegate is billing and billing.handoffs == [triage]
    source = triage.graph.source
    assert (source.count("dashed"), source.count("dotted"), source.count("label=")) == (2, 1, 4)


@pytest.mark.parametrize("value", [0, -1, True, "5", Decimal(5), float("nan"), float("inf"), 10**400])
def test_only_a_positive_number_is_a_number_of_seconds(value):
    with pytest.raises(UserError, match="Base: timeout must be a positive number of seconds, or None, not"):
        Base(timeout=value)
    with pytest.raises(UserError, match="Tool x: approval_timeout must be a positive number of seconds"):
        tool(lambda: 0, name_override="x", approval_timeout=value)


@pytest.mark.parametrize("value", [-1, True, 2.0, "2"])
def test_only_an_int_is_a_count(value):
    with pytest.raises(UserError, match="Base: max_tokens must be a whole number, 1 or more"):
        Base(max_tokens=value)
    with pytest.raises(UserError, match="MCPServer: retries must be a whole number, 0 or more"):
        MCPServer(retries=value)


@pytest.mark.parametrize("name", ["", " ", 7, b"files"])
def test_a_servers_name_is_text_that_is_not_blank(name):
    with pytest.raises(UserError, match="MCPServer: name must be a non-empty string, or None, not"):
        MCPServer(name=name)


def test_type_checkers_see_the_constructors_real_arguments():
    real = typing.get_type_hints(Agent.__init__)
    del real["output_type"], real["return"]

    assert typing.get_type_hints(agent_module._OtherSettings) == real
    assert {*real, "output_type"} == set(inspect.signature(Agent).parameters)


@pytest.mark.parametrize("base", [Agent, Run, RunStream, FunctionTool])
def test_a_subclass_may_list_generic_before_or_after_its_base(base):
    T = typing.TypeVar("T")

    class First(typing.Generic[T], base): ...

    class Last(base[T], typing.Generic[T]): ...

    assert [typing.get_origin(cls[int]) for cls in (First, Last)] == [First, Last]


class Order(typing.TypedDict):
    dollars: typing.Annotated[int, pydantic.Field(le=100)]


def test_a_typed_dict_keeps_its_constraints_wherever_it_is():
    @tool
    def pay(order: Order | None, more: typing.Annotated[list[Order], pydantic.Field(max_length=2)]): ...

    assert "'maximum': 100" in str(pay.params_json_schema)


Tree = typing_extensions.TypeAliasType("Tree", "list[Tree]")


def test_a_recursive_list_is_taken_out_of_its_wrapper():
    wrapped = f'{{"{WRAPPER_KEY}": [[], [[]]]}}'
    assert output_type_of(Tree).parse(wrapped) == [[], [[]]]


def test_a_reassigned_setting_is_checked_and_leaves_no_tool_behind(in_memory):
    agent = Base(model=ScriptedModel("Hi.", "Hi."), memory="llm")
    agent.memory = "llm"
    agent.run_sync("Hello")
    assert [each.name for each in agent.tools] == ["search_memory"]

    agent.tools = [search, search]
    with pytest.raises(UserError, match="two tools called search"):
        agent.run_sync("Hello")
