"""Workers, callers and commands whose only way to the ledger is a stock PgBouncer."""

import pytest
from provider import calls, echo, play
from servers import FULL_SIZE

APP = """
    @tool(needs_approval=True)
    def pay(amount: int):
        return did(f"paid {amount}")

    class Bank(Agent):
        name, model, tools = "bank", "gpt-4o-mini", [pay]

    @step
    def double(n):
        did(f"doubled {n}")
        return 2 * n

    @agent
    def doubler(n):
        return double(n)

    async def recall():
        await papayya.Memory().remember("Ann likes tea.", user_id="ann")
        found = await papayya.Memory().search("tea", user_id="ann")
        return [match.text for match in found], len(await papayya.db.session("talk").get_items())

    if __name__ == "__main__":
        client = papayya.Papayya()
        run = client.runs.create("doubler", [{"input": n} for n in range(int(sys.argv[1]))])
        assert Bank().run_sync("Pay", session="talk", run_id=ID).status == "paused"
        did("asked"), wait_for("approved")
        print(client.runs.wait(run["id"])["status"], *asyncio.run(recall()))
"""


@pytest.mark.soak
@pytest.mark.parametrize("mode", ["transaction", pytest.param("session", marks=pytest.mark.soak_only)])
def test_a_run_an_approval_a_session_and_a_memory(
    mode, make_project, temporal, postgres, start_pgbouncer, model
):
    url, items = postgres.new_database(), 200 if FULL_SIZE else 10
    postgres.sql(url, "CREATE SCHEMA ours; CREATE SCHEMA tools; CREATE EXTENSION vector SCHEMA tools")
    postgres.sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET search_path = ours")
    project = make_project(temporal, start_pgbouncer(mode).url(url))
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    workers = project.workers(2 if FULL_SIZE else 1)
    caller = project.start("app.py", str(items))
    project.wait_for("asked")
    project.client.items.approve(project.id)
    assert project.wait_until(project.id, status="completed")["output"] == "paid 2"
    project.open("approved")

    assert caller.finish() == "completed ['Ann likes tea.'] 4\n"
    assert sorted(project.effects) == sorted(["asked", "paid 2", *(f"doubled {n}" for n in range(items))])
    assert not any("ledger at" in worker.output for worker in workers)
    assert "public.papayya" not in postgres.dump(url)
