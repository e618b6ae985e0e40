"""The types that users of `Agent` get. mypy checks this program, and nothing runs it.

A `type: ignore` marks code that must be refused: mypy reports the comment if the code is accepted.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar, assert_type

import pydantic

from papayya import (
    Agent,
    AgentUpdatedStreamEvent,
    Hooks,
    Run,
    RunContext,
    RunStream,
    approval,
    guardrail,
    tool,
)
from papayya.agents import AgentLike, FunctionTool

T = TypeVar("T")


@dataclass
class Account:
    plan: str


class Verdict(pydantic.BaseModel):
    is_spam: bool


class Row(TypedDict):
    city: str


@tool
def find_order(order: int) -> dict[str, str]:
    return {}


@tool(retries=2, needs_approval=approval(lambda amount: amount > 100))
async def refund(ctx: RunContext[Account], amount: float) -> str:
    assert_type(ctx.context, Account)
    return "refunded"


@guardrail
def is_rude(text: str) -> bool:
    return False


async def a_tool_keeps_its_signature(ctx: RunContext[Account]) -> None:
    assert_type(find_order(7), dict[str, str])
    assert_type(find_order(order=7), dict[str, str])
    assert_type(await refund(ctx, 5), str)
    find_order("7")  # type: ignore[arg-type]
    find_order(number=7)  # type: ignore[call-arg]
    await refund(RunContext("pro"), 5)  # type: ignore[arg-type]
    tool(retries="2")  # type: ignore[call-overload]


class Support(Agent):
    name = "support"
    tools = [find_order, refund]
    guardrails = [is_rude.input]


class Moderator(Agent):
    name = "moderator"
    output_type = Verdict


class Extractor(Agent):
    name = "extractor"
    output_type = list[Row]


class Classifier(Agent):
    name = "classifier"
    output_type = Literal["spam", "ham"]


class Cautious(Agent):
    name = "cautious"
    output_type = Verdict | None


async def the_output_follows_the_class_attribute() -> None:
    assert_type(Support().run_sync("Hi").output, str)
    assert_type(Moderator().run_sync("Hi"), Run[Verdict])
    assert_type((await Moderator().run("Hi")).output, Verdict)
    assert_type(Moderator().run_streamed("Hi"), RunStream[Verdict])
    assert_type(Moderator().run_streamed("Hi").run, Run[Verdict] | None)
    assert_type(Extractor().run_sync("Hi").output, list[Row])
    # A union or a `Literal` is not a class, so mypy cannot read it from a value.
    assert_type(Classifier().run_sync("Hi"), Run[Any])
    assert_type(Cautious().run_sync("Hi"), Run[Any])


def a_run_is_read_and_resumed_without_casts(event: AgentUpdatedStreamEvent) -> None:
    run = Moderator().run_sync("Hi")
    assert_type(run.output.is_spam, bool)
    state = run.to_state()
    state.agent.run_sync(state)
    run.interruptions[0].agent.run_sync("Hi")
    event.new_agent.run_sync("Hi")
    assert_type(Moderator().run_sync(run.to_state()), Run[Verdict])


class Helper(Agent[Any, T]):
    name = "helper"


def the_output_follows_the_argument_of_a_generic_subclass() -> None:
    assert_type(Helper(output_type=Verdict, max_turns=3).run_sync("Hi").output, Verdict)
    assert_type(Helper(output_type=list[Row]).run_sync("Hi").output, list[Row])
    assert_type(Helper[Verdict | int](output_type=Verdict | int).run_sync("Hi").output, Verdict | int)
    Helper(output_type=Verdict, max_turns="3")  # type: ignore[call-overload]
    Support(max_turn=3)  # type: ignore[call-overload]


class Billing(Agent[Account]):
    name = "billing"
    tools = [refund]
    output_type = Verdict


async def a_wrong_context_is_refused() -> None:
    assert_type(Billing().run_sync("Hi", Account("pro")), Run[Verdict])
    Billing().run_sync("Hi", {"plan": "pro"})  # type: ignore[arg-type]
    Billing().run_streamed("Hi", context="pro")  # type: ignore[arg-type]
    await Billing().run("Hi", 7)  # type: ignore[arg-type]


# The rest uses no type parameters, and is accepted as it is.

TOOLS = [find_order, refund]


class Audit(Hooks):
    async def on_tool_start(self, context: RunContext, agent: AgentLike, tool: FunctionTool) -> None:
        print(context.context.anything, agent.name, tool(1, "two"))


class Front(Agent):
    subagents = [Support, Billing.handoff, Moderator.delegate(tool_name="moderate")]
    hooks = Audit()

    def __init__(self, region: str) -> None:
        super().__init__(name=f"front-{region}", tools=TOOLS, output_type=Verdict)


def ask(agent: Agent, context: object) -> Run:
    return agent.run_sync("Hi", context, hooks=Audit())


def code_without_type_parameters_is_accepted() -> Agent:
    agents: list[Agent] = [Support(tools=TOOLS), Support(output_type=Verdict), Moderator(), Billing()]
    runs: list[Run] = [ask(agents[0], {"plan": "pro"}), Moderator().run_sync("Hi")]
    print(runs, Support(tools=[Moderator().as_tool(None, None), find_order]))
    return Front("eu")
