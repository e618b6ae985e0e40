"""After `papayya erase`, no file of a project has the person's text. That includes Temporal's store."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from erasing import Person, contents, found_in, respond
from servers import until

ENCRYPTION = Path(__file__).parents[3] / "examples/typescript/encryption.py"

APP = """
    import json, types
    from erasing import ask_for_refund

    people = [types.SimpleNamespace(**json.loads(each)) for each in sys.argv[1:]]
    for person in people:
        person.ids = {"user_id": person.id, "partition_key": person.tenant, "item_id": person.key}
        print(ask_for_refund(person))
"""


@pytest.fixture
def converse(make_project, model):
    """Give two people a conversation each, in a project that has the embedded server."""

    def run(source=APP, **env):
        project, ann, bob = make_project(), Person(), Person()
        model.respond = respond
        shutil.copy(ENCRYPTION, project.folder)
        project.write(source)
        printed = project.python("app.py", json.dumps(vars(ann)), json.dumps(vars(bob)), **env)
        ann.item, bob.item = printed.split()[-2:]
        return project, ann, bob

    return run


def files_of(project, pattern="*"):
    return contents(path for path in (project.folder / ".papayya").rglob(pattern) if path.is_file())


def assert_only_bob_is_left(project, ann, bob):
    stored = files_of(project)
    assert found_in(stored, *vars(ann).values()) == []
    assert found_in(stored, *vars(bob).values()) == list(vars(bob).values())
    assert found_in(files_of(project, "temporal.db*"), bob.item)


def test_no_file_has_the_text_afterwards(converse):
    project, ann, bob = converse()
    assert found_in(files_of(project, "temporal.db*"), ann.secret, ann.key) == [ann.secret, ann.key]

    report = json.loads(project.cli("erase", "--user", ann.id, "--yes", "--json").stdout)

    assert (report["items"], report["workflows"], report["workflows_pending"]) == (1, 1, 0)
    assert_only_bob_is_left(project, ann, bob)


@pytest.mark.soak_only
@pytest.mark.parametrize("config", ["encryption", ""])
def test_under_a_codec_whether_or_not_the_command_has_it(converse, config):
    key = {"PAYLOAD_KEY": "ab" * 32}
    project, ann, bob = converse(f"\n    import encryption{APP}", **key)
    assert found_in(files_of(project, "temporal.db*"), ann.secret, ann.key) == [ann.key]

    project.cli("erase", "--user", ann.id, "--yes", PAPAYYA_CONFIG=config, **key)

    assert_only_bob_is_left(project, ann, bob)


@pytest.mark.soak_only
def test_a_command_that_is_killed_can_be_repeated(converse):
    project, ann, bob = converse()
    command, session = ("erase", "--user", ann.id, "--yes"), ("erase", "--session", ann.session, "--json")
    erasing = project.start("-m", "papayya", *command)
    until(lambda: not json.loads(project.cli(*session).stdout)["messages"], "the session to be deleted")
    erasing.send_signal(signal.SIGKILL)

    project.cli(*command)

    assert_only_bob_is_left(project, ann, bob)
