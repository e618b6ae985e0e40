"""The functions and filters of the dashboard's templates."""

import jinja2
import pytest

from papayya.dashboard.renderer import templates


def render(source, **variables):
    return templates.from_string(source).render(variables)


@pytest.mark.parametrize("source", ["{{ missing }}", "{% if row.missing %}{% endif %}", "{{ Fence.TYPO }}"])
def test_an_undefined_name_is_an_error(source):
    with pytest.raises(jinja2.UndefinedError):
        render(source, row=object())


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("percent(1, 1000)", "1%"),
        ("percent(999, 1000)", "99%"),
        ("percent(0, 5)", "0%"),
        ("percent(5, 5)", "100%"),
        ("percent(0, 0)", "\N{EN DASH}"),
        ("0.0123 | duration", "12 ms"),
        ("90 | duration", "1.5 min"),
        ("86400 | duration", "1 d"),
        ("('0123abcd' * 4) | short", "0123abcd"),
        ("'order-7' | short", "order-7"),
        ("url('/item', id='../a b', step=none)", "/item?id=..%2Fa+b"),
        ("'[1,2]' | indented", "[\n  1,\n  2\n]"),
        ("'[1.10]' | indented", "[1.10]"),
        ("'Any other reason.' | explained", "Any other reason."),
        ("'budget' | explained", "Its budget does not cover the next call. Raise it to go on."),
    ],
)
def test_values_are_shown_without_misleading(expression, shown):
    assert render(f"{{{{ {expression} }}}}") == shown


def test_markup_and_characters_that_reorder_text_are_made_harmless():
    shown = render("{{ text }}", text="<b>\u202e")
    assert shown.startswith("&lt;b&gt;") and "\u202e" not in shown
