"""The code in the README and the manual runs as it is written. The tutorials have their own tests."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from manual import PAGES, ROOT, blocks, save_files
from provider import calls, chat, play
from servers import free_port

from papayya.worker._dev_server.binary import temporal_binary

TESTED_BELOW = ("README", "client", "files", "frameworks", "runs", "server", "streams", "testing", "waiting")
TESTED_BELOW += ("provider-batches",)
OTHER_PAGES = [
    page
    for page in PAGES
    if blocks(page, "python") and Path(page).stem not in TESTED_BELOW and "tutorials" not in page
]
VERDICT = {"score": 1, "reason": "Fine.", "statements": [], "claims": []}


def answer(request):
    if "refund" in (tools := str(request.get("tools"))) and "Refund" in str(request["messages"]):
        arguments = {"order": 7, "dollars": 80} if "dollars" in tools else {"order": 7}
        return play(calls(("refund", arguments)), "Refunded.")(request)
    return chat(json.dumps(VERDICT) if "response_format" in request else "billing")


def shell(project, script, expect=0, **env):
    folders = (Path(sys.executable).parent, Path(temporal_binary()).parent, os.environ["PATH"])
    env = project.env(PATH=os.pathsep.join(map(str, folders)), no_proxy="localhost", **env)
    result = subprocess.run(
        ["bash", "-ec", script], cwd=project.folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout


def run_command(project, line, expect=0):
    """Run one `papayya` command as a page gives it, without the cost of a new interpreter."""
    program, *arguments = shlex.split(line, comments=True)
    assert program == "papayya"
    return project.cli(*arguments, expect=expect).stdout


def run_python(project, page):
    printed = project.python(ROOT / "tests/support/manual.py", page)
    assert "Traceback" not in printed
    return printed


@pytest.mark.parametrize("page", OTHER_PAGES)
def test_a_pages_python_runs(project, model, page):
    model.respond = answer
    save_files(page, project.folder)
    run_python(project, page)
    errors = [item["error"] for item in project.client.items.list(status="failed")]
    assert len(errors) == (page == "docs/tools.md") and all("has_card_number" in each for each in errors)


@pytest.mark.parametrize("page", ["docs/client.md", "docs/runs.md"])
def test_a_page_that_submits_work_to_a_worker(project, page):
    save_files(page, project.folder)
    project.worker()
    run_python(project, page)
    assert [item["status"] for item in project.client.items.list()] == ["completed"]
    if page == "docs/client.md":
        start = blocks("docs/temporal.md", "sh")[-1]
        shell(project, start.replace("-queue papayya", f"-queue {project.queue}"))
        assert [item["output"] for item in project.client.items.list()] == [{"topic": "billing"}] * 2


@pytest.mark.parametrize(
    ("page", "printed"), [("docs/waiting.md", "Shipped order 7, for $20.00."), ("docs/streams.md", "billing")]
)
def test_a_page_that_follows_an_item_on_a_worker(project, model, page, printed):
    model.respond = answer
    save_files(page, project.folder)
    project.worker()
    assert printed in run_python(project, page)


def test_the_readme_from_top_to_bottom(project, model):
    model.respond = answer
    save_files("README.md", project.folder)
    (project.folder / "rows.csv").write_text("id,text\n1,A long story.\n")
    *_, batch, support = blocks("README.md", "sh")
    for line in batch.splitlines():
        run_command(project, line)
    assert project.jsonl("results.jsonl")[0]["output"] == "billing"
    run, approve = support.splitlines()
    run_command(project, run, expect=3)
    id = project.client.items.list(status="paused")[0]["id"]
    run_command(project, approve.replace("ID", id))
    assert run_command(project, run).endswith("Refunded.\n")
    count, delete = blocks("docs/deployment.md", "sh")[-1].splitlines()
    run_command(project, count)
    assert "Deleted 0 runs" in run_command(project, delete)


def test_the_files_page(project):
    save_files("docs/files.md", project.folder)
    run_command(project, blocks("docs/files.md", "sh")[0])
    assert "Please pay 1234.50 for A-1 by 2026-03-25." in (project.folder / "reminders.csv").read_text()


def test_the_servers_page(project, model):
    model.respond, port = answer, free_port()
    (project.folder / "support.py").write_text("".join(blocks("docs/server.md", "python")))
    script = "".join(blocks("docs/server.md", "sh")).replace(":8000", f":{port}")
    script = re.sub(r"support.py &.*", f"support.py --port {port} >&2 & trap 'kill $!; wait' EXIT", script)
    script = script.replace("curl ", "curl --retry 90 --retry-delay 1 --retry-connrefused -w '\\n' ")
    run, delivery = map(json.loads, shell(project, script, ORDERS_SECRET="a secret").splitlines())
    assert (run["status"], delivery["agent"], delivery["duplicate"]) == ("paused", "handle_order", False)


def test_the_agent_in_the_docs_passes_its_test_there(project):
    for name, page in (("app.py", "docs/agents.md"), ("test_app.py", "docs/testing.md")):
        (project.folder / name).write_text(blocks(page, "python")[0])
    assert "1 passed" in project.start("-m", "pytest", "-q").finish()


def test_the_provider_batches_page(project, billing):
    save_files("docs/provider-batches.md", project.folder)
    (project.folder / "rows.csv").write_text("text\nA story.\nAnother story.\n")
    [command] = blocks("docs/provider-batches.md", "sh")

    assert "completed" in run_command(project, command)

    assert [each["output"] for each in project.jsonl("results.jsonl")] == ["Hello."] * 2
    assert [turn.in_batch for turn in billing.received] == [True] * 2
