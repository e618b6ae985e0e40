"""After a change, only what has changed is paid for, and the two runs can be compared."""

import csv
import io
import itertools
import json
import re

import pytest
from billing_provider import Say
from commands import cli, sharing
from sorting_app import APP, RUN, brain, run_id, write_rows

LOOK_TWICE = APP.replace("HARD = ()", "HARD = ['odd one']")


def test_a_second_run_pays_for_what_changed_and_is_compared_with_the_first(each_here, make_project, billing):
    project, billing.brain = sharing(make_project(), each_here), brain
    project.write(APP)
    write_rows(project, "a", "odd one", "a long one", "cut short")
    first = run_id(cli(project, *RUN, "--columns", "text"))
    paid = billing.bill

    project.write(LOOK_TWICE)
    write_rows(project, "a", "odd one", "a long one", "cut short", "new")
    shown = cli(project, *RUN, "--columns", "text", "--reuse", first[:13])
    second = run_id(shown)
    assert sorted(turn.prompt for turn in billing.answered[4:]) == ["Look twice: odd one", "Sort: new"]
    assert project.client.runs.get(second)["cost_usd"] == pytest.approx(billing.bill - paid)
    assert "Reused 3 replies" in shown.stdout

    diff = project.client.runs.diff(first, second, expected="gold size", field="size")
    assert [diff[name] for name in ("compared", "changed", "only_in_b", "fixed", "broken")] == [4, 1, 1, 1, 0]
    assert (diff["a"]["accuracy"], diff["b"]["accuracy"], diff["changed_fields"]) == (0.75, 1, {"size": 1})
    assert diff["b"]["outcomes"] == {"ok": 3, "degraded": 1, "failed": 0} and diff["b"]["reused_usd"] > 0
    command = "runs", "diff", first, second, "--expected", "Gold Size"
    assert "one of: size, letters" in cli(project, *command, expect=1).stderr
    shown = cli(project, *command, "--field", "size").stdout
    assert re.search(r"accuracy +75.0% \(3 of 4\) +100.0% \(4 of 4\)", shown)
    assert re.search(r"r2 +odd one +long +size: short +size: long", shown)

    cli(project, "runs", "export", second, "--join", "--out", "joined.csv")
    rows = list(csv.reader((project.folder / "joined.csv").read_text().splitlines()))
    assert rows[0] == ["id", "text", "Gold Size", "size", "letters", "outcome", "reason", "cost_usd"]
    assert rows[1] == ["r1", "a", "short", "short", "1", "ok", "", "0.0"] and len(rows) == 6

    cli(project, *RUN, "--reuse", second)  # The input now has more columns, but the requests are the same.
    assert len(billing.answered) == 6


def test_identical_requests_keep_their_own_replies(sorter, billing):
    numbers = itertools.count()
    billing.brain = lambda turn: str(next(numbers))
    sorter.write("""
        from model_clients import ask

        @llm
        def vote(): return [ask(way="stream"), ask(way="stream")]

        @agent(ID)
        def poll(text: str): return [*vote(), *papayya.map(ask, ["Hi"])]
    """)
    write_rows(sorter, "a", "b")
    first = run_id(cli(sorter, *RUN))
    before = [row["output"] for row in sorter.jsonl("out.jsonl")]

    write_rows(sorter, "a", "b", "c")
    cli(sorter, *RUN, "--reuse", first, "--concurrency", "1")
    assert [row["output"] for row in sorter.jsonl("out.jsonl")] == [*before, ["6", "7", "8"]]


def test_a_reused_reply_that_fails_its_step_is_not_served_again(sorter, billing):
    billing.brain = lambda turn: "not a number" if len(billing.answered) < 1 else "7"
    sorter.write(APP.replace("return ask(", "return int(ask(").replace("=200)", "=200))"))
    write_rows(sorter, "a")
    command = *RUN, "--reuse", run_id(cli(sorter, *RUN, expect=1))
    cli(sorter, *command, expect=1)
    assert len(billing.answered) == 1 and "Continuing run" in cli(sorter, *command).stdout
    assert sorter.jsonl("out.jsonl")[0]["output"]["size"] == 7

    cli(sorter, *RUN, "--reuse", sorter.client.runs.list(agent=sorter.id)[0]["id"])
    assert len(billing.answered) == 2  # It took the reply that mended the row, not the one before.


def test_a_run_without_replies_cannot_be_reused(sorter):
    sorter.write(APP.replace("size = classify(text)", "size = 1"))
    write_rows(sorter, "a")
    assert "has no reply to reuse" in cli(sorter, *RUN, "--reuse", run_id(cli(sorter, *RUN)), expect=1).stderr


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("answer", "paid", "rows"), [("\nx\nn\n", ["new"], 3), ("c\n", ["new", "odd one"], 3), ("", [], 2)]
)
def test_a_terminal_is_asked_before_a_finished_file_is_paid_for_again(sorter, billing, answer, paid, rows):
    write_rows(sorter, "a", "odd one")
    cli(sorter, *RUN)
    sorter.write(LOOK_TWICE)
    write_rows(sorter, "a", "odd one", "new")
    cli(sorter, *RUN, input=Terminal(answer), terminal=(screen := Terminal()), expect=int(not answer))

    assert "2 rows of this file" in screen.getvalue() and "run only the 1 new row" in screen.getvalue()
    assert sorted(turn.prompt.partition(": ")[2] for turn in billing.answered[2:]) == paid
    assert len(sorter.jsonl("out.jsonl")) == rows


def test_a_replay_says_that_it_reused_everything_and_can_be_done_again(sorter, billing):
    write_rows(sorter, "a", "odd one")
    first = run_id(cli(sorter, *RUN))
    sorter.write(LOOK_TWICE)
    command = "replay", first, "--outcome", "any", "--app", "app.py"
    assert "This replay reused every step" in cli(sorter, *command).stdout and len(billing.answered) == 2

    shown = cli(sorter, *command, "--fresh")
    assert "reused every step" not in shown.stdout and len(billing.answered) == 4
    assert [each["output"]["size"] for each in sorter.client.runs.results(first)] == ["short", "long"]
    assert sorter.client.runs.diff(first, run_id(shown))["changed"] == 1


def test_a_replay_picks_rows_by_reason_and_takes_a_concurrency(sorter, billing):
    billing.brain = lambda turn: Say("") if "blank" in turn.prompt else brain(turn)
    write_rows(sorter, "cut 1", "blank", "cut 2", "fine")
    command = "replay", run_id(cli(sorter, *RUN)), "--app", "app.py"
    assert "papayya triage --run" in cli(sorter, *command, "--reason", "%").stdout

    replay = json.loads(cli(sorter, *command, "--reason", "LENGTH", "--concurrency", "1", "--json").stdout)
    assert [turn.prompt for turn in billing.answered[4:]] == ["Sort: cut 1", "Sort: cut 2"]
    assert (
        replay["concurrency_cap"] == 1 and "add --fresh" in cli(sorter, *command, "--reason", "length").stdout
    )


@pytest.mark.parametrize(
    "body",
    [
        "await asyncio.gather(*map(branch, range(12)))",
        "await asyncio.gather(*map(unseen, range(12)))",
        "await asyncio.gather(*(ask_async(str(n)) for n in range(12)))",
        "[await branch(n) for n in range(12)]",
        "await all_in_one()",
    ],
    ids=["steps", "unseen", "requests", "in turn", "one step"],
)
def test_replaying_one_bad_branch_does_not_buy_its_siblings_again(sorter, billing, body):
    billing.brain = lambda turn: Say("fine", stop="length" if turn.prompt == "0" else "stop")
    sorter.write(f"""
        from model_clients import ask_async
        import json, urllib.request

        @llm
        async def branch(n): return await ask_async(str(n))

        @llm
        async def unseen(n):
            await asyncio.sleep(0.05 * bool(n))
            body = {{"model": "gpt-5.5", "messages": [{{"role": "user", "content": str(n)}}]}}
            address = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
            return json.load(urllib.request.urlopen(address, json.dumps(body).encode()))

        @step
        async def all_in_one(): return await asyncio.gather(*(ask_async(str(n)) for n in range(12)))

        @agent(ID)
        async def fan_out(text: str): return len({body})
    """)
    write_rows(sorter, "a")
    first = run_id(cli(sorter, *RUN))
    billing.brain = lambda turn: "mended"
    assert "1 recovered" in cli(sorter, "replay", first, "--app", "app.py").stdout
    assert [turn.prompt for turn in billing.answered[12:]] == ["0"]


def test_a_step_after_the_bad_one_in_its_own_branch_runs_again(sorter):
    sorter.write("""
        @step
        async def stage(name):
            did(name)
            return name != "draft" or os.path.exists("mended.open") or None

        async def chain(): return await stage("draft"), await stage("read")

        @agent(ID)
        async def both(text: str): return await asyncio.gather(chain(), stage("other"))
    """)
    write_rows(sorter, "a")
    first = run_id(cli(sorter, *RUN))
    sorter.open("mended")
    cli(sorter, "replay", first, "--app", "app.py")
    assert sorter.effects[3:] == ["draft", "read"]


def test_rows_that_a_run_has_yet_to_start_are_not_said_to_be_missing_from_it(sorter):
    write_rows(sorter, *"abcdefghijkl")
    cli(sorter, *RUN, "--run-id", (whole := f"{sorter.id}-whole"))
    capped = "--run-id", (paused := f"{sorter.id}-paused"), "--budget", "0.000001", "--concurrency", "1"
    cli(sorter, *RUN, *capped, expect=3)

    diff = sorter.client.runs.diff(whole, paused)

    assert [diff[name] for name in ("compared", "unfinished", "only_in_a", "only_in_b")] == [0, 12, 0, 0]
