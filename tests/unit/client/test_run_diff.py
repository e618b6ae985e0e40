"""How the rows of two runs are paired and graded."""

import datetime as dt
import enum
from decimal import Decimal

import pytest

from papayya.client._queries.grader import matches
from papayya.client._queries.row_pairs import RowKey, pair_up
from papayya.errors import BadArgument


def paired(a, b):
    """Each row is written `key:content`."""
    a, b = ([RowKey(f"{n} {row}", *row.split(":")) for n, row in enumerate(run.split())] for run in (a, b))
    return [tuple(row.id.split()[1] for row in pair) for pair in pair_up(a, b)]


def test_rows_with_keys_are_paired_by_them_whatever_their_content():
    assert paired("x:a y:b z:c", "y:a x:b w:c") == [("y:b", "y:a"), ("x:a", "x:b")]


def test_numbered_rows_keep_their_partners_when_a_row_is_inserted():
    assert paired("1:a 2:b 3:b", "1:new 2:a 3:b 4:b") == [("1:a", "2:a"), ("3:b", "3:b"), ("2:b", "4:b")]
    assert paired("1:a 2:b", "1:a 2:edited") == [("1:a", "1:a"), ("2:b", "2:edited")]


class Size(enum.Enum):
    SMALL = "small"


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (" Positive\n", "positive", "positive!"),
        (Size.SMALL, "Small", "large"),
        (1, "1.0", "one"),
        ("2", 2.0, 3),
        (Decimal("1.50"), "1,5", 15),
        (1234, "1,234", "1.234"),
        (dt.date(2026, 3, 25), "25.03.2026", "2026-03-26"),
        ("2026-03-25T09:00", dt.datetime(2026, 3, 25, 9), dt.date(2026, 3, 25)),
        ("007", "007", "7"),
        (True, "yes", "0"),
        (False, 0, "no idea"),
        (["a", "b"], '["a","b"]', '["b","a"]'),
    ],
)
def test_an_answer_is_right_however_it_is_written(answer, right, wrong):
    assert matches(answer, right) and not matches(answer, wrong)


def test_an_ambiguous_expected_answer_is_refused():
    with pytest.raises(BadArgument, match="ambiguous"):
        matches(dt.date(2026, 3, 4), "03/04/2026")
