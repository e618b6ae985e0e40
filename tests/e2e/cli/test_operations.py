"""`papayya doctor` and `prune`, and the logs and metrics of a worker."""

import json
import re

import httpx2
from batch_app import rows, serve
from commands import cli, refusal
from databases import postgres_project
from provider import calls, chat
from servers import free_port, until
from support_agent import REFUNDING, SUPPORT


def findings(project, *apps, expect, **env):
    found = json.loads(project.cli("doctor", *apps, "--json", expect=expect, **env).stdout)
    return "\n".join(
        f"{each['level']} {each['subject']}: {each['text']}" for each in found if each["level"] != "ok"
    )


def test_doctor_in_an_empty_folder_starts_and_leaves_nothing(make_project):
    project = make_project()
    assert "will start on first use" in project.cli("doctor").stdout
    assert not (project.folder / ".papayya").exists()


def test_doctor_names_each_problem_with_its_remedy(project, postgres):
    project.write(SUPPORT + '\npapayya.trigger(name="orders", secret_env="ORDERS_SECRET")(Support)')
    project.client.items.create("support", "Hi")
    found = findings(project, "app.py", expect=1)
    for problem in (
        "keys: .*OPENAI_API_KEY",
        "keys: .*Set ORDERS_SECRET",
        "workers: .*1 item queued.*papayya worker",
    ):
        assert re.search(f"^problem {problem}", found, re.M), found

    nowhere = f"127.0.0.1:{free_port()}"
    assert "correct TEMPORAL_ADDRESS" in findings(project, expect=1, TEMPORAL_ADDRESS=nowhere)
    assert "no namespace 'other'" in findings(project, expect=1, TEMPORAL_NAMESPACE="other")
    found = findings(project, expect=1, PAPAYYA_DATABASE_URL=f"postgresql://me:hunter22@{nowhere}/db")
    assert found.startswith("problem ledger") and "hunter22" not in found
    until(project.open_workflows)
    assert "another ledger" in findings(project, expect=1, PAPAYYA_DATABASE_URL=postgres.new_database())
    project.write("import missing_module", "broken.py")
    assert "missing_module" in findings(project, "broken.py", expect=1)


def test_doctor_finds_nothing_wrong_with_a_healthy_project(each_project, model):
    each_project.write(SUPPORT + '    memory = "auto"')
    each_project.worker()
    assert findings(each_project, "app.py", expect=0) == ""
    assert "support (50 slots)" in cli(each_project, "doctor").stdout
    assert model.requests == model.embedded == []


def test_doctor_warns_of_models_that_are_shutting_down(project, model):
    project.write("""
        class Old(Agent):
            name, model = "old", ["gpt-6-luna", "gpt-4o-mini"]

        @agent
        def job(text: str):
            return {"model": "openai:gpt-5-mini", "fallback": "gpt-6-luna"}
    """)
    found = re.findall(r"^warning models: (\S+) .* on (\S+)\.", findings(project, "app.py", expect=0), re.M)
    assert sorted(found) == [("gpt-4o-mini", "2027-01-14"), ("gpt-5-mini", "2026-12-11")]


def test_doctor_does_not_take_a_users_tool_for_a_search(project, model):
    project.write("""
        @tool
        def search_knowledge(query: str): ...

        class Librarian(Agent):
            name, tools = "librarian", [search_knowledge]
    """)
    assert "problem" not in project.cli("doctor", "app.py").stdout


@postgres_project
def test_prune_deletes_only_what_is_finished_and_old(each_project, model):
    project, client = each_project, each_project.client
    model.respond = lambda request: REFUNDING(request) if "Refund" in str(request["messages"]) else chat()
    project.settings.update(PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2")
    project.write(SUPPORT)
    project.worker()
    project.cli("chat", "app.py", "--session", "talk", input="Hi")
    done, waiting = (
        client.runs.wait(client.runs.create("support", [{"input": "Hi"}, {"input": last}])["id"])["id"]
        for last in ("Hi", "Refund")
    )
    until(lambda: project.open_workflows() == 2)  # The waiting run, and its item.

    assert "Deleted 0 runs" in cli(project, "prune", "--older-than", "1d", "--yes").stdout
    assert "would delete 2 runs with 3 items" in cli(project, "prune", "--older-than", "0s").stdout
    assert len(client.items.list()) == 5
    assert "Deleted 2 runs with 3 items" in cli(project, "prune", "--older-than", "0s", "--yes").stdout
    assert [run["id"] for run in client.runs.list()] == [waiting]
    assert len(json.loads(cli(project, "traces", "list", "--json").stdout)) == 2
    assert "There is no run" in refusal(project, "runs", "get", done)

    [paused] = client.items.list(status="paused")
    cli(project, "approve", paused["id"])
    assert project.wait_until(paused["id"], status="completed")["output"] == "refunded 7"
    assert "1 session" in cli(project, "prune", "--older-than", "0s", "--sessions", "--yes").stdout
    project.cli("chat", "app.py", "--session", "talk", input="Again")
    assert [each["content"] for each in model.requests[-1]["messages"][1:]] == ["Again"]
    assert "such as 30d" in cli(project, "prune", "--older-than", "30", expect=2).stderr


def test_a_workers_log_says_where_each_line_is_from(project):
    project.write("""
        import logging

        @step
        def fetch(n):
            logging.getLogger("mine").info("Fetching\\n%s with %s", n, os.environ["SHOP_API_KEY"])
            return n

        @agent
        def job(n: int):
            return fetch(n)
    """)
    for format in ("json", "text"):
        worker = project.worker("--log-format", format, SHOP_API_KEY="not-for-the-log-at-all")
        run = project.client.runs.wait(project.client.runs.create("job", [{"input": 1}])["id"])["id"]
        [item] = project.client.items.list(run_id=run)
        log = worker.stop()
        [line] = [line for line in log.splitlines() if "Fetching" in line]
        assert "not-for-the-log" not in log
        if format == "json":
            assert json.loads(line).items() >= {"run": run, "item": item["id"], "step": "fetch"}.items()
        else:
            assert line.endswith(f"[run={run} item={item['id']} step=fetch]")


def test_a_worker_serves_temporals_metrics_and_its_own(project, provider):
    address = f"127.0.0.1:{free_port()}"
    serve(project, provider, workers=0)
    project.worker("--metrics", address)
    project.client.runs.wait(project.client.runs.create("job", rows(3) + rows(1, "bad"))["id"])

    def total(name, label=""):
        text = httpx2.get(f"http://{address}/metrics", trust_env=False).text
        return sum(map(float, re.findall(rf"^{name}{{.*{label}.*}} (\S+)$", text, re.M)))

    until(lambda: total("papayya_items_total") == 4)
    assert total("papayya_items_total", 'status="failed"') == 1
    assert total("papayya_steps_total", 'kind="llm"') == 3
    assert (total("papayya_tokens_total"), total("papayya_cost_nanodollars_total")) == (3300, 630_000)
    assert total("temporal_request_total") > 0
    for taken_or_wrong in (address, "9464"):
        assert "Give a free address" in project.refusal("worker", "app.py", "--metrics", taken_or_wrong)


def test_a_restored_ledger_carries_on_beside_an_empty_temporal(
    make_project, temporal, own_temporal, postgres, model
):
    project = make_project(temporal, postgres.new_database())
    project.settings.update(
        PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2", PAPAYYA_SWEEP_SECONDS="1"
    )
    project.write(
        SUPPORT
        + """
@agent
def job(text: str):
    return step(did)(f"first {text}") and step(lambda: wait_for("go") or "done", label="second")()
"""
    )
    model.respond, worker = REFUNDING, project.worker()
    parked = project.wait_until(project.client.items.create("support", "Hi")["id"], status="paused")["id"]
    run = project.client.runs.create("job", rows(3), concurrency_cap=1)["id"]
    until(lambda: any(item["step_count"] for item in project.client.items.list(run_id=run)))
    postgres.load(
        restored := postgres.new_database(), postgres.dump(project.settings["PAPAYYA_DATABASE_URL"])
    )
    worker.crash()

    project.settings.update(PAPAYYA_DATABASE_URL=restored, TEMPORAL_ADDRESS=own_temporal.address)
    project.open("go")
    project.worker()
    cli(project, "approve", parked)
    project.wait_until(parked, status="completed")
    until(lambda: project.client.runs.get(run)["status"] == "completed")
    assert sorted(project.effects) == ["first row 0", "first row 1", "first row 2", "refunded 7"]
    assert len(model.requests) == 2


def test_prune_spares_what_an_unfinished_item_still_needs(project, model):
    project.write(
        SUPPORT
        + """
@agent
def child(n):
    return step(did)(f"child {n}")

@agent
def parent():
    papayya.map(child, [1, 2], run_id=f"{ID}-children")
    Support().run_sync("Refund")

if __name__ == "__main__":
    Support().run_sync("Hello", session="talk")
    Support().run_sync("Refund", session="talk")
    parent()
"""
    )
    model.script = [chat(), calls(("refund", {"order": 7}))]
    project.python(expect=1)
    said = cli(project, "prune", "--older-than", "0s", "--sessions", "--yes").stdout
    assert said.startswith("Deleted 1 run with 1 item, last changed")
    assert len(project.client.items.list(agent="child")) == 2
    assert findings(project, expect=0) == ""
    for item in project.client.items.list(status="paused"):
        project.client.items.approve(item["id"])
    assert "no worker has support, which has 1 item left by callers" in findings(project, expect=0)
