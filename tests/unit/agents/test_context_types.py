"""A context that comes as JSON gets the type that the agent declares."""

import datetime as dt
import decimal
import threading
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

import pydantic
import pytest

from papayya import Agent, Hooks, RunContext, RunState, UserError, approval, tool
from papayya.agents._run.run_input import read_item_input
from papayya.agents._run_context.context_types import ContextType
from papayya.durable import DurableRunConfig, Item, MemoryStore
from papayya.errors import InputError
from papayya.testing import ScriptedModel, offline, tool_call


@dataclass
class Account:
    plan: str
    seats: int = 1


@dataclass
class Owned(Account):
    user_id: str = ""


class Model(pydantic.BaseModel, strict=True):
    since: dt.date


class Plain:
    def __init__(self, seats: int):
        self.seats = seats

    def __eq__(self, other):
        return vars(self) == vars(other)


class Keys(TypedDict):
    seats: int


class HasPlan(Protocol):
    plan: str


class Helper(Agent):
    name = "helper"


def using(hint):
    def look(ctx: RunContext[hint]):
        pass

    return tool(look, name_override=f"look{abs(hash(hint))}")


def context_for(agent, **input):
    return read_item_input({"message": "Go", **input}, ContextType(agent)).context


@pytest.mark.parametrize(
    ("hints", "input", "expected"),
    [
        ([Account], {"context": {"plan": "pro", "seats": 2}}, Account("pro", 2)),
        ([Account], {"id": "7", "plan": "pro", "seats": "2"}, Account("pro", 2)),
        ([Account], {"plan": "pro", "seats": " "}, Account("pro")),
        ([Account], {"context": '{"plan": "pro"}'}, Account("pro")),
        ([Account], {}, None),
        ([Account | None, Owned, Account], {"plan": "pro", "user_id": "ada"}, Owned("pro", 1, "ada")),
        ([Owned], {"user_id": "ada"}, None),
        ([HasPlan, Any, Account], {"plan": "pro"}, Account("pro")),
        ([Model], {"since": "2020-01-02"}, Model(since=dt.date(2020, 1, 2))),
        ([Plain], {"seats": "2"}, Plain(2)),
        ([Keys, dict], {"seats": "2", "more": 1}, {"seats": 2, "more": 1}),
        ([list[Account]], {"context": [{"plan": "pro"}]}, [Account("pro")]),
        ([int], {"context": "7"}, 7),
        ([], {"plan": "pro", "user_id": "ada"}, {"plan": "pro"}),
    ],
)
def test_an_input_becomes_the_declared_type(hints, input, expected):
    context = context_for(Helper(tools=[using(hint) for hint in hints]), **input)
    assert (type(context), context) == (type(expected), expected)


def test_every_place_that_can_declare_it():
    def short(context: Account):
        return ""

    def long(run_context: RunContext[Account], agent):
        return ""

    def is_large(ctx: RunContext[Account]):
        return True

    class Typed(Hooks[Account]):
        pass

    class Annotated(Hooks):
        async def on_agent_start(self, context: "RunContext[Account]", agent):
            pass

    class Inner(Agent):
        name, tools = "inner", [using(Account)]

    class Declared(Agent[Account]):
        name = "declared"

    class Inherits(Declared):
        pass

    assert context_for(Inherits(), plan="pro") == Account("pro")
    for settings in (
        *({"instructions": each} for each in (short, long)),
        *({"hooks": each()} for each in (Typed, Annotated)),
        *({"subagents": [each]} for each in (Inner.handoff, Inner.delegate)),
        {"tools": [tool(lambda: "", name_override="pay", needs_approval=approval(is_large))]},
    ):
        assert context_for(Helper(**settings), plan="pro") == Account("pro")


def test_what_does_not_fit_is_named():
    with pytest.raises(
        InputError, match=r"does not fit Account, which agent 'helper' declares \(plan: Field req"
    ):
        context_for(Helper(tools=[using(Account)]), seats=2)
    with pytest.raises(InputError, match="as Account and as Plain"):
        context_for(Helper(tools=[using(Account), using(Plain)]), plan="pro", seats=2)


def test_a_run_that_has_begun_keeps_a_dict_that_its_annotation_misdescribes():
    declared = ContextType(Helper(tools=[using(dict[str, str])]), has_begun=True)
    assert declared.from_input({"seats": 2}) == declared.from_state({"seats": 2}) == {"seats": 2}


@dataclass
class Shop:
    lock: threading.Event
    account: Account
    opened: dt.datetime
    price: decimal.Decimal
    tags: set[str]
    logo: bytes = b"\xff"
    sold: int = field(init=False, default=0)

    def __post_init__(self):
        self.price *= 2


@tool(needs_approval=True)
def sell(ctx: RunContext[Shop]):
    return repr(
        [type(ctx.context), ctx.context.account, ctx.context.opened, ctx.context.price, ctx.context.sold]
    )


def test_a_state_comes_back_with_its_contexts_class_or_is_refused():
    shop = Shop(threading.Event(), Account("pro"), dt.datetime(2020, 1, 2), decimal.Decimal("1.10"), {"a"})
    shop.sold, scripted = 3, ScriptedModel(tool_call(sell), "Done.")
    with offline(scripted):
        data = Helper(tools=[sell]).run_sync("Go", shop).to_state().to_json()

        def load(**changes):
            state = RunState.from_json(
                Helper(tools=[sell]), {**data, "context": {**data["context"], **changes}}
            )
            state.approve(state.pending[0])
            return state

        with pytest.raises(UserError, match=r"does not fit Shop.*opened.*assign state\.run_context\.context"):
            Helper(tools=[sell]).run_sync(load(opened="soon"))
        assert len(scripted.requests) == 1
        state = load()
        state.run_context.context.lock = shop.lock
        assert state.run_context.context == shop
        assert Helper(tools=[sell]).run_sync(state).tool_calls[0].output == sell(RunContext(shop))


class Slotted:
    __slots__ = ("seats",)


@pytest.mark.parametrize("make", [Slotted, pydantic.create_model("Open", __config__={"extra": "allow"})])
def test_a_tools_change_to_a_slot_or_an_extra_field_is_there_after_a_restart(make):
    @tool
    def add_seats(ctx: RunContext):
        ctx.context.seats = 5
        return "Added."

    store, contexts = MemoryStore(), [make(), make()]
    agent = Helper(model=ScriptedModel(tool_call("add_seats"), "Done."), tools=[add_seats])
    for context in contexts:
        with offline(), pytest.raises(KeyboardInterrupt), Item(DurableRunConfig("job", "id", store=store)):
            agent.run_sync("Add seats", context=context)
            raise KeyboardInterrupt

    assert [context.seats for context in contexts] == [5, 5]
