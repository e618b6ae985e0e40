"""A sample is spread over its file, and its range holds the real total."""

import random

import pytest

from papayya.client._local_runs.table_run import spread_over
from papayya.client._queries.projection import total_from


def test_a_sample_has_one_row_from_each_stretch_and_no_fixed_step():
    chosen = sorted(spread_over(1000, 20))
    assert [(number - 1) // 50 for number in chosen] == list(range(20))
    assert {number % 2 for number in chosen} == {0, 1} and spread_over(3, 10) == {1, 2, 3}


@pytest.mark.parametrize("size", [5, 20, 100])
@pytest.mark.parametrize("spread", [0.2, 1], ids=["even", "long tail"])
def test_the_range_holds_the_total_nine_times_in_ten_or_more(size, spread):
    chance = random.Random(1)
    costs = [chance.lognormvariate(0, spread) for _ in range(5000)]
    total, estimates = sum(costs), [total_from(chance.sample(costs, size), len(costs)) for _ in range(200)]
    assert sum(each.low <= total <= each.high for each in estimates) >= 180


def test_a_whole_file_needs_no_range_and_one_row_gives_none():
    assert total_from([1, 2], 2) == (3, 3, 3) and total_from([2], 10) == (20, None, None)
