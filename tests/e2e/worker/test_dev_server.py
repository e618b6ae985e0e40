"""The server that runs when nothing is configured."""

import re
import urllib.error
import urllib.request

import psutil
from servers import until

APP = """
    @step
    def slow(): did("began"); wait_for("slow"); return did("ended")

    @agent
    def job(n: int): return [slow(), step(did)("after")]
"""


def family(project):
    """The processes whose command line names this project's home: the supervisor and the server."""
    home = str(project.folder / ".papayya")
    everyone = psutil.process_iter(["cmdline"])
    return [process for process in everyone if any(home in part for part in process.info["cmdline"] or ())]


def fetch(url):
    """The page, or `None` while the Web UI has yet to reach its server."""
    try:
        with urllib.request.urlopen(url) as page:
            return page.read()
    except urllib.error.HTTPError:
        return None


def server_of(project):
    return next((process for process in family(project) if "start-dev" in process.info["cmdline"]), None)


def test_it_is_shared_keeps_its_data_and_stops_by_itself(make_project):
    project, neighbour = make_project(), make_project()
    project.write(APP)
    project.write("print(papayya.Papayya().items.create('job', 1)['id']); wait_for('exit')", "submit.py")
    submitters = [project.start("submit.py") for _ in range(3)]
    other = neighbour.start("-m", "papayya", "dev")
    ids = [until(lambda process=process: process.output.strip()) for process in submitters]
    until(lambda: "Ready" in other.output)

    assert len(family(project)) == len(family(neighbour)) == 2
    assert (project.folder / ".papayya" / ".gitignore").read_text() == "*\n"
    for process in (*submitters, other):
        process.crash()
    until(lambda: not family(project) and not family(neighbour), "the servers to stop")

    project.open("slow")
    dev = project.start("-m", "papayya", "dev", "app.py")
    until(lambda: dev.output.count("completed") == 3, "the items submitted earlier to run")
    assert "had no workflow" not in dev.output
    ui = re.search(r"Web UI: +(\S+)", dev.output)[1]
    assert b'"job"' in until(
        lambda: fetch(f"{ui}/api/v1/namespaces/default/workflows/{ids[0]}"), "the Web UI"
    )
    assert f"{ui}/namespaces/default/workflows/{ids[0]}" in project.cli("status", ids[0]).stdout
    dev.stop()


def test_it_comes_back_when_killed_and_never_outlives_its_supervisor(make_project):
    project = make_project()
    project.write(APP)
    run = project.start("-m", "papayya", "run", "app.py", "1")
    project.wait_for("began")

    first = server_of(project)
    first.kill()
    second = until(lambda: (found := server_of(project)) and found != first and found, "a new server")
    second.parent().kill()
    until(lambda: (found := server_of(project)) and found != second, "a third server")
    assert second not in family(project)

    project.open("slow")
    run.finish()
    assert project.effects == ["began", "ended", "after"]


def test_with_an_address_no_server_starts(project):
    project.write(APP)
    project.open("slow")
    project.cli("run", "app.py", "1")
    assert not (project.folder / ".papayya" / "temporal").exists()


def test_a_missing_or_broken_binary_is_named(make_project):
    project = make_project()
    project.write(APP)
    broken = project.folder / "broken"
    broken.write_text("#!/bin/sh\necho wrong architecture\nexit 1\n")
    broken.chmod(0o755)

    assert "not a program" in project.refusal("run", "app.py", "1", PAPAYYA_TEMPORAL_BIN="./missing")
    assert "wrong architecture" in project.refusal("run", "app.py", "1", PAPAYYA_TEMPORAL_BIN=str(broken))
