"""What the policy and the list of credentials keep out of text."""

import pytest

from papayya._redaction import credentials
from papayya._redaction.policy import REDACTED, Policy


@pytest.mark.parametrize(
    ("data", "cleaned"),
    [
        ({"a": [{"SSN": 1}], "b": 2}, {"a": [{"SSN": REDACTED}], "b": 2}),
        ('{"ssn": 1}', f'{{"ssn": "{REDACTED}"}}'),
        ("bad input: ssn='1, 2', name=x", f"bad input: ssn={REDACTED}, name=x"),
        ("got {'ssn': [1, (2)], 'b': 2}", f"got {{'ssn': {REDACTED}, 'b': 2}}"),
        ("lessn=1", "lessn=1"),
    ],
)
def test_a_redacted_key_loses_its_value_in_data_and_in_text(data, cleaned):
    assert Policy(redact=frozenset({"ssn"})).clean(data) == cleaned


def test_a_value_is_withheld_if_the_redactor_raises():
    assert Policy(redactor=lambda data: 1 / 0).clean("secret") == REDACTED


@pytest.mark.parametrize(
    "text", ["key sk-{}", "Authorization: Bearer {}", "postgresql://me:{}@db/app", "x" * 285 + " sk-{}"]
)
def test_shortened_text_shows_no_part_of_a_credential(text):
    shown = credentials.shorten(text.format("qwertyuiop1234567890"))
    assert REDACTED in shown and "qwer" not in shown
