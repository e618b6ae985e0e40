"""The code in the README and the docs runs as it is written, and their links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from docs_names import ROOT, blocks
from provider import calls, chat, play
from servers import free_port

from papayya.worker._dev_server.binary import temporal_binary

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
RUN_ELSEWHERE = ("README.md", "docs/testing.md", "docs/deployment.md")
"""By the tests below, and by those of a team's own worker."""
VERDICT = {"score": 1, "reason": "Fine.", "statements": [], "claims": []}


def answer(request):
    if "refund" in (tools := str(request.get("tools"))) and "Refund" in str(request["messages"]):
        return play(calls(("refund", {"order": 7} if "order" in tools else {})), "Refunded.")(request)
    return chat(json.dumps(VERDICT) if "response_format" in request else "billing")


def shell(project, script, expect=0, **env):
    folders = (Path(sys.executable).parent, Path(temporal_binary()).parent, os.environ["PATH"])
    env = project.env(PATH=os.pathsep.join(map(str, folders)), no_proxy="localhost", **env)
    result = subprocess.run(
        ["bash", "-ec", script], cwd=project.folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in RUN_ELSEWHERE]
)
def test_a_pages_python_runs(project, model, page):
    model.respond = answer
    (project.folder / "handbook").mkdir()
    (project.folder / "handbook" / "returns.md").write_text("Returns are free.")
    if is_submitting := "handle_ticket" in str(blocks(page, "python")):
        shutil.copy(ROOT / "examples/stand_in.py", project.folder)
        shutil.copy(ROOT / "examples/tickets.py", project.folder / "app.py")
        project.worker()
    printed = project.python(ROOT / "tests/support/docs_names.py", page)
    assert "Traceback" not in printed and not project.client.items.list(status="failed")
    if is_submitting:
        assert [item["status"] for item in project.client.items.list()] == ["completed"]
    if page == "docs/client.md":
        shell(
            project, blocks("docs/temporal.md", "sh")[0].replace("-queue papayya", f"-queue {project.queue}")
        )
        assert project.client.items.list()[0]["output"]["topic"] == "billing"


def test_the_readme_from_top_to_bottom(project, model):
    model.respond = answer
    for program in blocks("README.md", "python"):
        (project.folder / program.split()[1]).write_text(program)
    (project.folder / "rows.csv").write_text("id,text\n1,A long story.\n")
    *_, batch, support = blocks("README.md", "sh")
    shell(project, batch)
    assert project.jsonl("results.jsonl")[0]["output"] == "billing"
    run, approve = support.splitlines()
    shell(project, run, expect=3)
    id = project.client.items.list(status="paused")[0]["id"]
    assert shell(project, f"{approve.replace('ID', id)}\n{run}").endswith("Refunded.\n")
    assert "Deleted 0 runs" in shell(project, blocks("docs/deployment.md", "sh")[-1])


def test_the_servers_page(project, model):
    model.respond, port = answer, free_port()
    program = f"import papayya\n{blocks('README.md', 'python')[1]}\n{blocks('docs/server.md', 'python')[0]}"
    (project.folder / "support.py").write_text(program)
    script = "".join(blocks("docs/server.md", "sh")).replace(":8000", f":{port}")
    script = re.sub(r"support.py &.*", f"support.py --port {port} >&2 & trap 'kill $!; wait' EXIT", script)
    script = script.replace("curl ", "curl --retry 90 --retry-delay 1 --retry-connrefused -w '\\n' ")
    run, delivery = map(json.loads, shell(project, script, ORDERS_SECRET="a secret").splitlines())
    assert (run["status"], delivery["agent"], delivery["duplicate"]) == ("paused", "handle_order", False)


def test_the_agent_in_the_docs_passes_its_test_there(project):
    for name, page in (("app.py", "docs/agents.md"), ("test_app.py", "docs/testing.md")):
        (project.folder / name).write_text(blocks(page, "python")[0])
    assert "1 passed" in project.start("-m", "pytest", "-q").finish()


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    assert page == "README.md" or f"]({page})" in (ROOT / "README.md").read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.+)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
