from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest

from papayya._util.options import MustBe, check_options, check_value


class Options(TypedDict, total=False):
    size: Annotated[int | None, MustBe("a whole number, 1 or more", ge=1)]
    mode: Annotated[Literal["a", "b"], MustBe("'a' or 'b'")]
    unchecked: int


def test_options_that_fit_pass():
    check_options("f", {"size": None, "mode": "a", "unchecked": "anything"}, Options)


@pytest.mark.parametrize("size", [0, True, 1.0, "1"])
def test_a_value_is_not_coerced(size):
    with pytest.raises(ValueError, match=f"^size must be a whole number, 1 or more, not {size!r}.$"):
        check_options("f", {"size": size}, Options)


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"f has no option 'sise'\. Its options are mode, size, unchecked\."):
        check_options("f", {"sise": 1}, Options)


def test_a_decimal_is_no_float_and_the_error_can_be_chosen():
    number = Annotated[float, MustBe("a number")]
    check_value("share", 1, number)
    with pytest.raises(LookupError, match="share must be a number"):
        check_value("share", Decimal(1), number, LookupError)
