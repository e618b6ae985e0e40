"""Names that are fitted to Temporal's 255 bytes."""

import pytest

from papayya._util.temporal_names import fitted


@pytest.mark.parametrize("name", ["", "orders/refund", "x" * 255, "語" * 85])
def test_a_name_that_fits_is_unchanged(name):
    assert fitted(name) == name


@pytest.mark.parametrize("start", ["x" * 255, "語" * 85, "😀" * 200, "\ud800" * 90])
def test_longer_names_fit_and_stay_distinct(start):
    names = {fitted(start + end) for end in "ab"}
    assert len(names) == 2 and all(len(name.encode()) <= 255 for name in names)


def test_the_result_never_changes():
    assert fitted("語" * 86) == "語" * 74 + "~cea5f1a995cb8434d5bdc80c90b3b71b"
