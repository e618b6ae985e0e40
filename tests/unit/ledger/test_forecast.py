"""A run's rate, time left and projected cost."""

import pytest

from papayya._ledger.reports.forecast import Forecast, project, rate_of


def test_the_first_burst_does_not_count_once_a_limit_holds_the_run_back():
    burst, paced = [n / 20 for n in range(60)], list(range(4, 20))
    times = sorted(burst + paced, reverse=True)

    assert rate_of(times, 19, is_held_back=True) == pytest.approx(60)
    assert rate_of(times, 19, is_held_back=False) == pytest.approx(60 * 75 / 19)


@pytest.mark.parametrize("times", [[], [99], [20, 10]])
def test_there_is_no_rate_from_one_item_or_after_a_long_silence(times):
    assert rate_of(times, 100, is_held_back=False) is None


def test_the_other_items_are_taken_to_cost_as_much_as_the_finished_ones():
    forecast = project(30, ran=10, ran_nanos=10**9, left=90, spent_nanos=10**9)

    assert forecast == Forecast(30, 180, 10)


def test_an_unknown_cost_is_not_projected():
    assert project(30, ran=10, ran_nanos=None, left=90, spent_nanos=0) == Forecast(30, 180, None)
