"""A project's folder may be copied, renamed or moved while its processes are up."""

import shutil

import psutil
from servers import until

from papayya.worker._dev_server.server_folder import ServerFolder

APP = """
    @agent
    def job(n: int): return step(did)(f"ran {n}")
"""


def state_of(project):
    return ServerFolder(project.folder / ".papayya").read()


def command_of(mark):
    try:
        return " ".join(psutil.Process(int(mark.partition("-")[0])).cmdline())
    except psutil.NoSuchProcess:
        return ""


def test_a_copy_gets_its_own_server_and_a_renamed_folder_keeps_its_own(make_project, request):
    original, copy, renamed = make_project(), make_project(), make_project()
    original.write(APP)
    worker = original.worker()
    original.cli("run", "app.py", "1")
    before = state_of(original)

    shutil.copytree(original.folder, copy.folder, dirs_exist_ok=True)
    copy.cli("run", "app.py", "2")
    own = state_of(copy)
    assert own.port != before.port and own.supervisor != before.supervisor and state_of(original) == before
    users = [user.name.partition("-")[0] for user in (copy.folder / ".papayya/temporal/users").iterdir()]
    assert str(worker.pid) not in users

    original.folder.rename(renamed.folder)
    # The tests keep each process's output and exit code in its project's folder.
    request.addfinalizer(lambda: original.folder.symlink_to(renamed.folder))
    until(lambda: str(renamed.folder) in command_of(state_of(renamed).server), "the server to follow")
    renamed.write(
        """
        with papayya.Papayya() as client:
            print(client.items.wait(client.items.create("job", 3)["id"])["output"])
        """,
        "submit.py",
    )
    assert "ran 3" in renamed.python("submit.py")
    assert (state_of(renamed).supervisor, state_of(renamed).port) == (before.supervisor, before.port)
    assert (renamed.effects, copy.effects) == (["ran 1", "ran 3"], ["ran 1", "ran 2"])
    assert not original.folder.exists()


def test_a_live_copy_is_refused_on_another_temporal(project, make_project):
    project.write(APP)
    project.worker()
    copy = make_project(project.temporal)
    copy.settings["PAPAYYA_TASK_QUEUE"] = project.queue
    shutil.copytree(project.folder, copy.folder, dirs_exist_ok=True)
    assert "are copies of each other" in copy.refusal("run", "app.py", "1")
