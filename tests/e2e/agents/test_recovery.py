"""An agent's run across crashes, and on every kind of host."""

import collections
import json
import re
import signal

import pytest
from provider import HANG, calls, chat, echo, play
from servers import FULL_SIZE, until


@pytest.fixture
def project(project):
    """These tests kill hosts, so the workflow should not wait long before it checks a host's lease."""
    project.settings.update(PAPAYYA_HEARTBEAT_SECONDS="2", PAPAYYA_PICKUP_SECONDS="1")
    return project


RECORDED = """
    from dataclasses import dataclass, field
    import papayya.durable._steps.step_runner

    @dataclass
    class Cart:
        items: list = field(default_factory=list)
        total: int = 0

    @guardrail
    def check(value):
        did("guardrail")

    @tool(guardrails=[check])
    def buy(ctx, thing: str):
        did(f"buy {thing}")
        ctx.context.items.append(thing)
        ctx.context.total += 1
        return f"{ctx.context.total} bought"

    class Loud(papayya.Hooks):
        async def on_agent_start(self, context, agent): did(f"hook start {agent.name}")
        async def on_agent_end(self, context, agent, output): did(f"hook end {agent.name}")
        async def on_handoff(self, context, old, new): did("hook handoff")
        async def on_tool_start(self, context, agent, tool): did(f"hook tool_start {agent.name} {tool.name}")
        async def on_tool_end(self, context, agent, tool, result): did(f"hook done {agent.name} {tool.name}")
        async def on_llm_start(self, context, agent, prompt, items): did(f"hook start {prompt} {len(items)}")
        async def on_llm_end(self, context, agent, reply): did(f"hook llm_end {agent.name} {reply.output}")

    class Runner(Agent):
        name, instructions, tools = "runner", "runner", [buy]

    class Till(Agent):
        name, instructions, guardrails = "till", "till", [check.output]

    class Shop(Agent):
        name, instructions, tools, guardrails = "shop", "shop", [buy], [check.input]
        subagents = [Runner.delegate, Till.handoff]

    # Every process dies the moment that it has committed one step.
    execution = papayya.durable._steps.step_runner.Execution
    commit = execution._commit

    async def commit_and_die(*args, **kwargs):
        await commit(*args, **kwargs)
        os.kill(os.getpid(), 9)

    execution._commit = commit_and_die
    cart = Cart()
    run = Shop().run_sync("Go", cart, Loud() if sys.argv[1] == "hooks" else None, run_id=ID)
    print(run.output, cart, run.usage.requests, len(run.trace.spans), run.trace.status)
"""


@pytest.mark.parametrize("hooks", ["hooks", pytest.param("none", marks=pytest.mark.soak_only)])
def test_killed_after_every_step_it_repeats_nothing(project, model, hooks):
    model.respond = play(
        shop=[
            calls(("buy", {"thing": "tea"})),
            calls(("runner", {"input": "Go"})),
            calls("transfer_to_till"),
        ],
        runner=[calls(("buy", {"thing": "jam"})), echo],
        till=[echo],
    )
    project.write(RECORDED)
    deaths = 0
    while (process := project.start("app.py", hooks)).wait() == -9:
        deaths += 1
        assert deaths < 40

    output = "1 bought | 2 bought | Transferred to till. Cart(items=['tea', 'jam'], total=2) 6 19 ok\n"
    assert process.finish() == output and len(model.requests) == 6
    assert deaths == len(project.client.items.steps(project.id)) >= 16
    effects = collections.Counter(project.effects)
    assert effects.pop("guardrail") == 6 and set(effects.values()) == {1}
    starts = [effect for effect in effects if re.match(r"hook \w*start", effect)]
    assert len(starts) == (3 + 6 + 3 if hooks == "hooks" else 0)


SHOP = """
    @tool(repeatable=os.environ.get("REPEATABLE") != "no")
    def charge(ctx, amount: int):
        did(f"charge {papayya.idempotency_key()}")
        if os.environ.get("DIE"):
            die_once()
        return f"charged {amount} with {ctx.context}"

    class Shop(Agent):
        name, tools = "shop", [charge]
        model_settings = papayya.ModelSettings(max_tokens=100)

    if __name__ == "__main__":
        print(Shop().run_sync("Buy", {"card": 4}, run_id=ID).output)
"""


@pytest.fixture
def shop(project, model):
    model.respond = play(calls(("charge", {"amount": 5})), echo)
    project.write(SHOP)
    return project


def test_a_worker_finishes_the_run_of_a_caller_that_died_in_a_tool(shop, model):
    shop.python(expect=-9, DIE="1")
    shop.worker()

    assert shop.wait_until(shop.id, status="completed")["output"] == "charged 5 with {'card': 4}"
    assert len(model.requests) == 2 and len(shop.effects) == 2 and len(set(shop.effects)) == 1
    assert shop.python() == "charged 5 with {'card': 4}\n" and len(model.requests) == 2


def test_an_unrepeatable_tool_that_was_cut_off_quarantines_the_item(shop):
    shop.python(expect=-9, DIE="1", REPEATABLE="no")

    assert "its outcome is unknown" in shop.python(expect=1, REPEATABLE="no") and len(shop.effects) == 1
    assert shop.client.items.get(shop.id)["status"] == "quarantine"


def test_the_same_class_runs_from_a_file_map_the_client_and_temporals_cli(shop, model):
    (shop.folder / "rows.csv").write_text("id,message,card\na,Buy,1\nb,Buy,2\n")
    shop.cli("run", "app.py", "--file", "rows.csv", "--out", "out.jsonl")
    assert [row["output"] for row in shop.jsonl("out.jsonl")] == [
        f"charged 5 with {{'id': '{id}', 'card': '{card}'}}" for id, card in ("a1", "b2")
    ]
    assert shop.cli("run", "app.py", "Buy").stdout == "charged 5 with None\n"

    shop.write(
        "from app import Shop\nprint(papayya.map(Shop, ['Buy', {'sku': 3}], concurrency=2))", "many.py"
    )
    assert "['charged 5 with None', 'charged 5 with None']" in shop.python("many.py")
    assert '{"sku": 3}' in [request["messages"][0]["content"] for request in model.requests]

    worker = shop.worker()
    run = shop.client.runs.create("shop", [{"input": "Buy"}, {"input": {"message": "Buy", "context": 7}}])
    assert shop.client.runs.wait(run["id"])["counts"] == {"completed": 2}
    start = [
        "workflow",
        "execute",
        "--type",
        "shop",
        "--task-queue",
        shop.queue,
        "--input",
        '"Buy"',
        "-o",
        "json",
    ]
    assert json.loads(shop.temporal.cli(*start).stdout)["result"] == "charged 5 with None"
    assert "asked its model" not in worker.output


def test_a_runs_cap_is_never_passed(shop, model):
    rows = 20 if FULL_SIZE else 6
    (shop.folder / "rows.csv").write_text("message\n" + "".join(f"Buy {n}\n" for n in range(rows)))
    shop.write(SHOP.replace('"shop", [charge]', '"shop", [charge]\n        model = "gpt-4o-mini"'))
    shown = shop.cli("run", "app.py", "--file", "rows.csv", "--budget", "0.002", expect=3).stdout

    assert "budget_exceeded" in shown and 0.001 < len(model.requests) * 0.00021 <= 0.002
    shop.cli("run", "app.py", "--file", "rows.csv", "--budget", "1")
    assert len(model.requests) == 2 * rows


def test_a_replay_reuses_what_still_holds_and_asks_again_for_what_changed(shop, model):
    model.respond = play(calls(("charge", {"amount": 5})), chat("Cut of", "length"))
    shop.python()
    assert shop.client.items.get(shop.id)["outcome"] == "degraded"

    model.respond = play(calls(("charge", {"amount": 5})), "Whole.")
    worker = shop.worker()
    replay = shop.client.items.wait(shop.client.items.replay(shop.id)["run_id"])
    assert (replay["output"], len(model.requests), len(shop.effects)) == ("Whole.", 3, 1)

    worker.stop()
    shop.write(SHOP.replace('"shop", [charge]', '"shop", [charge]\n        instructions = "Be brief."'))
    shop.worker()
    shop.client.items.wait(shop.client.items.replay(replay["id"], force=True)["run_id"])
    assert len(model.requests) == 5


def test_runs_inside_an_item_join_it_and_end_the_same_way_after_a_crash(project, model):
    model.respond = play(quick=["Quick."], slow=[HANG])
    project.write("""
        class Quick(Agent):
            name = instructions = "quick"

        class Slow(Agent):
            name = instructions = "slow"
            timeout = 2

        @agent
        async def job():
            runs = await asyncio.gather(Quick().run("a"), Quick().run("b"), Quick().run("a"))
            late = await Slow().run("a")
            step(lambda: did("after"), label="after")()
            die_once()
            return [run.output for run in runs], late.error[:20], late.run_id == papayya.active_run_id()
    """)
    project.cli("run", "app.py:job", expect=-9)
    output = json.loads(project.cli("run", "app.py:job").stdout)

    assert output == [["Quick."] * 3, "Agent slow timed out", True]
    assert len(model.requests) == 4 and project.effects == ["after"]


def test_ctrl_c_cancels_a_run_that_nobody_could_continue(project, model):
    model.respond = play(HANG)
    project.write("class Slow(Agent):\n    name = 'slow'\nSlow().run_sync('Go', item_id='mine')")
    process = project.start("app.py")
    until(lambda: model.requests, "the model call")
    process.send_signal(signal.SIGINT)

    assert process.wait() != 0 and "KeyboardInterrupt" in process.output
    assert project.client.items.get("mine")["status"] == "cancelled" and model.closed == 1
