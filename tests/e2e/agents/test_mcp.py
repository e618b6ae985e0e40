"""Tools on real MCP servers, over stdio and HTTP."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import pytest
from provider import calls, echo, play
from servers import FULL_SIZE, free_port, until

from papayya import Agent, MCPServer, guardrail
from papayya._util.processes import process_mark

SERVER = str(Path(__file__).parents[2] / "support" / "mcp_server.py")


class Reader(Agent):
    name = "reader"


def lines(path):
    return path.read_text().split() if path.exists() else []


def alive(folder):
    return [pid for path in folder.glob("*.pids") for pid in lines(path) if process_mark(int(pid))]


@pytest.fixture
def stdio(tmp_path):
    made = []

    def make(**options):
        made.append(
            MCPServer(**options).stdio(sys.executable, [SERVER, "s"], cwd=tmp_path, env={"TEAM": "red"})
        )
        return made[-1]

    yield make
    for server in made:
        asyncio.run(server.close())
    assert not alive(tmp_path)


def test_results_failures_and_a_server_that_dies_in_a_call(model, here, stdio, tmp_path):
    model.respond = play(
        calls("kv__setting", "kv__files_refuse"), calls("kv__crash"), calls(("kv__read", {"key": "a"})), echo
    )
    run = Reader(mcp=[stdio(name="kv")]).run_sync("Go")

    team, refusal, crash, read = run.output.split(" | ")
    assert (team, read) == ("red", "s has a") and refusal.startswith("error: ") and "not today" in refusal
    assert crash.startswith("error: MCP server kv went away") and len(lines(tmp_path / "s.pids")) == 2
    offered = model.requests[0]["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == ("Read a key.", ["key"])


def test_a_servers_approval_and_guardrails_cover_its_tools_and_names_may_not_clash(model, here, stdio):
    seen = []
    server = stdio(needs_approval=True, guardrails=[guardrail(seen.append)])
    model.respond = play(calls(("read", {"key": "a"})), echo)
    agent = Reader(mcp=[server])
    paused = agent.run_sync("Go")
    here.client.items.approve(paused.run_id, arguments={"key": "b"})

    assert agent.run_sync(paused.to_state()).output == "s has b" and seen == [{"key": "b"}, "s has b"]
    assert "two tools called read" in Reader(mcp=[server, stdio()]).run_sync("Go").error


def test_a_server_that_cannot_be_reached_is_an_error_run(model, here):
    unreachable = [
        MCPServer().stdio("no-such-program"),
        MCPServer().stdio(sys.executable, ["-c", "print('not a server')"]),
        MCPServer().http(f"http://127.0.0.1:{free_port()}/mcp"),
    ]
    for server in unreachable:
        assert Reader(mcp=[server]).run_sync("Go").error.startswith("Cannot connect to MCP server")
    assert model.requests == []
    with pytest.raises(TypeError):
        MCPServer(headers={})


def test_http_with_headers_and_across_a_restart(model, here, project):
    def start():
        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        process = project.start(SERVER, "web", str(port))
        until(listening, "the server")
        return process

    port = free_port()
    server = MCPServer().http(f"http://127.0.0.1:{port}/mcp", headers={"X-Team": "blue"})
    model.respond = play(calls("setting"), echo)
    for _ in range(2):
        process = start()
        assert Reader(mcp=[server]).run_sync("Go").output == "blue"
        process.crash()
    asyncio.run(server.close())


READER = """
    class Reader(Agent):
        name = "reader"

        def __init__(self):
            mcp = [papayya.MCPServer(name=n).stdio(sys.executable, [{server!r}, n]) for n in {names!r}]
            super().__init__(mcp=mcp)
"""


def test_many_items_share_two_servers_survive_a_kill_and_leave_no_process(project, model):
    count = 50 if FULL_SIZE else 6

    def both(request):
        return calls(*((f"{name}__read", {"key": request["messages"][0]["content"]}) for name in "ab"))

    model.respond = play(both, echo)
    project.write(READER.format(server=SERVER, names="ab"))
    folder, worker = project.folder, project.worker()
    (folder / "a.hold").touch()
    run = project.client.runs.create("reader", [{"input": f"k{n}"} for n in range(count)])
    until(lambda: len(lines(folder / "a.reads")) == count, "every item to be in a call")
    os.kill(int(lines(folder / "a.pids")[0]), 9)
    (folder / "a.hold").unlink()

    assert project.client.runs.wait(run["id"])["counts"] == {"completed": count}
    outputs = {record["output"] for record in project.client.items.list(run_id=run["id"])}
    assert outputs == {f"a has k{n} | b has k{n}" for n in range(count)}
    assert [len(lines(folder / f"{name}.pids")) for name in "ab"] == [2, 1]
    worker.stop()
    until(lambda: not alive(folder), "the servers to end")


def test_a_worker_that_is_killed_leaves_no_server_running(project, model):
    project.write(READER.format(server=SERVER, names="a"))
    worker = project.worker()
    project.wait_until(project.client.items.create("reader", "Go")["id"], status="completed")
    assert alive(project.folder)

    worker.crash()
    until(lambda: not alive(project.folder), "the server to end")
