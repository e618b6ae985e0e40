"""`papayya chat`, with piped input."""

import pytest
from bank_app import APP
from commands import cli, refusal, sharing
from provider import calls, error, play


@pytest.fixture
def project(here, make_project):
    return sharing(make_project(), here)


def test_piped_input_is_one_turn(project, model):
    project.write(APP)
    model.respond = play("Two\nlines\x1b[2J")
    assert cli(project, "chat", "app.py", input="Hi\nthere\n").stdout == "Two\nlines\\x1b[2J\n"
    assert model.requests[0]["messages"] == [{"role": "user", "content": "Hi\nthere"}]

    model.respond = play(calls(("pay", {"amount": 2})))
    assert "papayya approve" in cli(project, "chat", "app.py", input="Pay", expect=3).stderr
    model.respond = play(error(401))
    assert "refused the key" in refusal(project, "chat", "app.py", input="Hi")
    model.respond = play(error(429, code="insufficient_quota"))
    assert "out of credit" in cli(project, "chat", "app.py", input="Hi", expect=3).stderr
    project.write(APP.replace("name, tools,", "name, tool,"))
    assert "Did you mean 'tools'" in refusal(project, "chat", "app.py", input="Hi")
