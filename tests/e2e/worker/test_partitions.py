"""Cuts a worker's network, in silence, and heals it. `make test-network` runs these tests.

The servers are in the test's own network namespace, and the worker is in another. It has one link to
Postgres and one to Temporal.
"""

import json
import subprocess
import sys

import psutil
import pytest
from servers import Postgres, Temporal, until

pytestmark = pytest.mark.network

APP = """
    NAME = os.environ.get("NAME")

    @step
    def first(n): did(f"first {n} {NAME}"); wait_for(f"first {NAME}"); return NAME

    @step
    def second(n): did(f"second {n} {NAME}"); return NAME

    @agent
    def job(n): return [first(n), second(n)]
"""


def ip(arguments, inside=None):
    enter = ["nsenter", "--net", "--target", str(inside)] if inside else []
    return subprocess.run([*enter, "ip", *arguments.split()], check=True, capture_output=True).stdout


class Link:
    """A pair of virtual interfaces, from this namespace to that of the process `pid`."""

    def __init__(self, name, number, pid):
        self.server, host = f"10.0.{number}.1", f"10.0.{number}.2"
        self._ends = [(name, host, None), (name, self.server, pid)]
        ip(f"link add {name} type veth peer name {name} netns {pid}")
        for address, inside in ((self.server, None), (host, pid)):
            ip(f"address add {address}/24 dev {name}", inside)
            ip(f"link set {name} up", inside)

    def cut(self):
        """Each end sends its packets to a hardware address that nobody has, and so gets no error."""
        for name, peer, inside in self._ends:
            ip(f"neighbour replace {peer} lladdr 02:00:00:00:00:01 dev {name} nud permanent", inside)

    def heal(self):
        for name, peer, inside in self._ends:
            ip(f"neighbour delete {peer} dev {name}", inside)


class Machine:
    """A network namespace, which lasts as long as one idle process."""

    def __init__(self):
        self.holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        until(lambda: psutil.Process(self.holder.pid).name() == "sleep")
        self.links = {name: Link(name, n, self.holder.pid) for n, name in enumerate(("ledger", "temporal"))}

    def worker(self, project, **env):
        for link, setting in (("ledger", "PAPAYYA_DATABASE_URL"), ("temporal", "TEMPORAL_ADDRESS")):
            env[setting] = project.settings[setting].replace("127.0.0.1", self.links[link].server)
        command = ["nsenter", "--net", "--target", str(self.holder.pid), sys.executable, "-u"]
        command += ["-m", "papayya", "worker", "app.py"]
        project.write(f"os.execvp('nsenter', {command!r})", "enter.py")
        worker = project.start("enter.py", **env)
        until(lambda: "Ready" in worker.output, "the worker to start")
        return worker

    def remove(self):
        for name in self.links:
            ip(f"link delete {name}")
        self.holder.kill()
        self.holder.wait()


class OpenTemporal(Temporal):
    listens_on = "0.0.0.0"


def let_anyone_in(folder):
    with (folder / "pg_hba.conf").open("a") as rules:
        rules.write("host all all 10.0.0.0/16 trust\n")
    return "-h '*'"


@pytest.fixture
def machine():
    routes = json.loads(ip("-json route"))
    assert not routes, "These tests change the network, so run them with `make test-network`."
    yield (made := Machine())
    made.remove()


@pytest.fixture
def project(machine, make_project, tmp_path, postgres_bin, request):
    temporal, postgres = OpenTemporal(tmp_path), Postgres(postgres_bin, let_anyone_in)
    request.addfinalizer(temporal.kill)
    request.addfinalizer(postgres.remove)
    (made := make_project(temporal, postgres.new_database())).write(APP)
    return made


CUTS = pytest.mark.parametrize("cut", ["ledger", "temporal", "ledger temporal"])


def five_items_in_their_first_step(project):
    ids = [project.client.items.create("job", n)["run_id"] for n in range(5)]
    until(lambda: len(project.effects) == 5 and all(map(project.pending_activities, ids)))
    return ids


def outputs(project, ids, seconds=200):
    def completed():
        found = [project.client.items.get(id) for id in ids]
        return all(each["status"] == "completed" for each in found) and found

    return [each["output"] for each in until(completed, "the items to complete", seconds)]


@CUTS
@pytest.mark.timeout(600)
def test_another_worker_does_the_work_of_one_that_is_cut_off(project, machine, cut):
    items, far = project.client.items, machine.worker(project, NAME="far")
    held = five_items_in_their_first_step(project)
    near = project.worker(NAME="near")
    for link in cut.split():
        machine.links[link].cut()
    project.open("first far")
    project.open("first near")
    later = [items.create("job", n)["run_id"] for n in range(5, 25)]

    # A step's result counts only if it has reached the ledger.
    expected = [["near" if "ledger" in cut else "far", "near"]] * 5 + [["near", "near"]] * 20
    assert outputs(project, held + later) == expected

    for link in cut.split():
        machine.links[link].heal()
    near.stop()
    assert outputs(project, [items.create("job", 25)["run_id"]]) == [["far", "far"]]
    far.stop()
    assert outputs(project, held + later) == expected
    assert [len(items.steps(id)) for id in held + later] == [2] * 25
    assert len([each for each in project.effects if each.startswith("second")]) == 26
    assert len([each for each in project.effects if each.startswith("first")]) == 26 + 5 * ("ledger" in cut)
    until(lambda: project.open_workflows() == 0, "every workflow to close")


@CUTS
@pytest.mark.timeout(600)
def test_the_only_worker_goes_on_once_its_network_has_healed(project, machine, cut):
    items, far = project.client.items, machine.worker(project, NAME="far")
    ids = five_items_in_their_first_step(project)
    for link in cut.split():
        machine.links[link].cut()
    project.open("first far")
    ids += [items.create("job", n)["run_id"] for n in range(5, 10)]
    warnings = {"ledger": "Cannot write to the ledger", "temporal": "Temporal is not taking"}
    until(lambda: warnings[cut.split()[0]] in far.output, "the worker to say why it waits")
    for link in cut.split():
        machine.links[link].heal()

    assert outputs(project, ids) == [["far", "far"]] * 10
    assert sorted(project.effects) == sorted(
        f"{name} {n} far" for name in ("first", "second") for n in range(10)
    )
