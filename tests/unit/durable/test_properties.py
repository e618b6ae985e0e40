"""Properties of values, step matching and fences, on examples that are the same in every run."""

import contextlib
import dataclasses
import datetime
import enum
import tempfile
import typing
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import chat

import papayya
from papayya._fences import RateRule
from papayya.durable import FileStore

pytestmark = pytest.mark.soak


class Colour(enum.Enum):
    RED, GREEN = 1, "green"


class Model(pydantic.BaseModel):
    content: typing.Any


@dataclasses.dataclass
class Data:
    content: typing.Any


class Pair(typing.NamedTuple):
    left: typing.Any
    right: int = 0


TEXTS = st.text(
    st.characters(exclude_categories=()) | st.sampled_from("$v\0\ud83d\ude00\uffff\\"), max_size=8
)
ZONES = st.none() | st.sampled_from([datetime.UTC, *map(ZoneInfo, ("Europe/Oslo", "Australia/Lord_Howe"))])
ATOMS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), TEXTS, st.binary(max_size=8)),
    *(st.decimals(allow_nan=False), st.uuids(), st.dates(), st.timedeltas()),
    *(st.datetimes(timezones=ZONES), st.times(timezones=ZONES)),
    st.sampled_from([*Colour, "$", "v", "c", "tuple"]),
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(ATOMS | st.tuples(ATOMS), inner, max_size=3),
        st.sets(ATOMS, max_size=3),
        *(st.builds(Model, content=inner), st.builds(Data, inner), st.builds(Pair, inner)),
    ),
    max_leaves=8,
)


@contextlib.contextmanager
def an_item():
    """Each call of what it yields opens the same item again, from what is on disk."""
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: papayya.Papayya(store=FileStore(folder)).item("job", run_id="item")


def exactly(value):
    """Equal only for values of the same types throughout, unlike 1 and True, or 1.0 and 1.00."""
    if isinstance(value, Model | Data):
        return type(value), exactly(value.content)
    if isinstance(value, dict | list | tuple):
        return type(value), [exactly(part) for part in (value.items() if isinstance(value, dict) else value)]
    return type(value), sorted(map(ascii, value)) if isinstance(value, set) else ascii(value)


@given(VALUES)
def test_a_value_comes_back_exactly(value):
    with an_item() as reopen:
        reopen().step("make", lambda: value)()
        assert exactly(reopen().step("make", pytest.fail)()) == exactly(value)


CALLS = st.lists(
    st.tuples(st.sampled_from("ab"), st.sampled_from([0, 1, True, 1.0, "1", (1,), [1], None])), max_size=6
)


@given(CALLS, CALLS, st.randoms(use_true_random=False))
def test_a_call_gets_its_own_record_in_any_order_and_never_anothers(first, added, random):
    ran = []

    def work(label, argument):
        ran.append(call := repr((label, argument)))
        return call, len(ran)

    def make(item, calls):
        return [item.step(label, work)(label, argument) for label, argument in calls]

    with an_item() as reopen:
        recorded = make(reopen(), first)
        second = [*random.sample(first, len(first)), *added]
        results = make(reopen(), second)
    assert [call for call, _ in results] == list(map(repr, second))
    assert sorted(results[: len(first)]) == sorted(recorded)
    assert ran == list(map(repr, first + added))


@given(VALUES, VALUES)
def test_other_arguments_never_get_the_record(one, other):
    with an_item() as reopen:
        reopen().llm_step("ask", lambda _: "first")(one)
        answer = reopen().llm_step("ask", lambda _: "second")(other)
        assert answer == "second" or one == other
        assert reopen().llm_step("ask", pytest.fail)(one) == "first"


def steps_before_a_pause(results, **options):
    ran = []

    @papayya.agent(**options)
    def job(_):
        for number, result in enumerate(results):
            papayya.llm(lambda result=result: ran.append(1) or result, label=f"step {number}")()

    with contextlib.suppress(papayya.WorkloadPaused):
        papayya.map(job, [0], store=papayya.durable.MemoryStore())
    return len(ran)


@given(st.text("+-", max_size=12), st.integers(1, 4))
def test_no_step_follows_a_streak(outcomes, limit):
    replies = [chat("Fine." if outcome == "+" else "") for outcome in outcomes]
    expected = outcomes.index("-" * limit) + limit if "-" * limit in outcomes else len(outcomes)
    assert steps_before_a_pause(replies, pause_after_degraded=limit) == expected


@given(st.lists(st.integers(1, 9), max_size=10), st.integers(1, 40))
def test_no_step_starts_once_the_budget_is_spent(costs, budget):
    unit = 0.00015  # Of a thousand prompt tokens. Sums of it are not exact as floats.
    replies = [{**chat(), "usage": {"prompt_tokens": 1000 * n, "completion_tokens": 0}} for n in costs]
    expected = sum(sum(costs[:number]) < budget for number in range(len(costs)))
    assert steps_before_a_pause(replies, budget_usd=budget * unit) == expected


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(0, 20), st.integers(0, 100), st.data())
def test_a_worse_window_never_lifts_the_rate_fence(flaws, minimum, percent, data):
    rule, recent = RateRule(minimum=minimum, percent=percent), "".join(str(int(each)) for each in flaws)
    at = data.draw(st.integers(0, len(recent) - 1))
    assert not rule.violation_reason(recent) or rule.violation_reason(f"{recent[:at]}1{recent[at + 1 :]}")
    assert not rule.violation_reason("0" * len(recent))
