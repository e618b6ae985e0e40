"""What the policy and the list of credentials keep out of text."""

import pytest

from papayya._redaction import credentials
from papayya._redaction.policy import REDACTED, Policy
from papayya._util.recent import Recent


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
    "text",
    [
        "key sk-{}",
        "Authorization: Bearer {}",
        "postgresql://me:{}@db/app",
        "redis://:{}@cache",
        "x" * 285 + " sk-{}",
    ],
)
def test_shortened_text_shows_no_part_of_a_credential(text):
    shown = credentials.shorten(text.format("qwertyuiop1234567890"))
    assert REDACTED in shown and "qwer" not in shown


@pytest.fixture
def no_secrets(monkeypatch):
    recent = Recent(credentials._MAX_RECENT_SECRETS)
    for name, empty in {"_lasting_secrets": set(), "_recent_secrets": recent, "_known_secrets": ()}.items():
        monkeypatch.setattr(credentials, name, empty)


def test_no_part_of_a_long_secret_is_shown_even_if_another_is_its_start(no_secrets):
    credentials.hide("qwertyuiop", token := "qwertyuiop" + "z" * 800)
    assert credentials.shorten(f"bad token {token}").startswith(f"bad token {REDACTED}…")


def test_renewed_tokens_are_forgotten_but_a_lasting_secret_is_not(no_secrets):
    credentials.hide("the-password", lasting=True)
    for n in range(1001):
        credentials.hide(f"token-{n:04}")
    shown = credentials.without_secrets("the-password token-0000 token-1000")
    assert shown == f"{REDACTED} token-0000 {REDACTED}"


@pytest.mark.parametrize("name", ["sessionToken", "Ocp-Apim-Subscription-Key", "AZURE_OPENAI_KEY"])
def test_a_value_is_hidden_by_its_name(no_secrets, name):
    credentials.hide_named({name: "qwertyuiop"})
    assert credentials.shorten("got qwertyuiop") == f"got {REDACTED}"
