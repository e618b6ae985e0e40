"""What `@agent` and `@schedule` refuse when they are defined, and steps outside any item."""

import pytest

import papayya
from papayya import agent, llm, step
from papayya.durable.agent_spec import spec_of


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: papayya.schedule("every day"), "not a cron expression"),
        (lambda: papayya.schedule("0 0 31 2 *"), "not a cron expression"),
        (lambda: papayya.schedule("0 0 L * *"), "not a cron expression"),
        (lambda: papayya.schedule("* * * * *", timezone="Mars/Base"), "no time zone"),
        (lambda: papayya.schedule("* * * * *")(lambda: None), "needs an agent"),
        (lambda: papayya.schedule("* * * * *")(papayya.agent("job")(lambda a, b: None)), "no input"),
    ],
)
def test_a_bad_schedule_is_refused_at_definition(make, says):
    with pytest.raises((TypeError, ValueError), match=says):
        make()


@pytest.mark.parametrize("limit", [{"max_steps": 0}, {"max_duration_seconds": -1}])
def test_limits_must_be_positive(limit):
    with pytest.raises(ValueError, match="positive"):
        agent(**limit)


def test_without_an_item_steps_are_plain_calls(caplog):
    assert step(abs)(-1) == llm(abs)(-1) == 1
    papayya.sleep(0)
    papayya.mark_degraded("nobody is listening")
    assert "no item is active" in caplog.text


def test_an_agent_that_takes_only_keywords_gets_all_of_its_input():
    spec = spec_of(papayya.agent("row")(lambda **row: row))
    assert spec.arguments({"a": 1}, "input") == ((), {"a": 1})
