"""`--sample`, `--limit` and `--dry-run`."""

import re

import pytest
from billing_provider import Say
from commands import cli, refusal
from sorting_app import APP, RUN, run_id, write_rows

TEXTS = [f"text {n}" for n in range(10, 22)]


def asked(billing):
    return [turn.prompt for turn in billing.answered]


def test_a_sample_projects_the_whole_and_the_whole_keeps_its_rows(sorter, billing):
    write_rows(sorter, *TEXTS)
    shown = cli(sorter, *RUN, "--sample", "3")
    sampled = [int(row["item_id"][1:]) for row in sorter.jsonl("out.jsonl")]
    assert [(number - 1) // 4 for number in sampled] == [0, 1, 2] and len(billing.answered) == 3
    assert re.search(rf'r{sampled[0]} +text \d+ +{{"size": "long", "letters": 7}} +ok', shown.stdout)
    live, batch = (
        float(re.search(rf"{way} +about \$([\d.]+) \(", shown.stdout)[1]) for way in ("live", "--batch")
    )

    whole = sorter.client.runs.get(run_id(cli(sorter, *RUN)))
    assert sorted(asked(billing)) == [f"Sort: {text}" for text in TEXTS] and sorted(sorter.effects) == TEXTS
    assert (live, batch) == pytest.approx((billing.bill, billing.bill / 2), abs=1e-4)
    assert whole["cost_usd"] == pytest.approx(billing.bill * 9 / 12)
    assert [row["output"]["size"] for row in sorter.jsonl("out.jsonl")] == ["long"] * 12


def test_a_sampled_row_is_asked_again_only_if_its_request_has_changed(sorter, billing):
    write_rows(sorter, "first", "odd one", "third")
    assert "going by" not in cli(sorter, *RUN, "--limit", "2").stdout and len(sorter.jsonl("out.jsonl")) == 2

    sorter.write(APP.replace("HARD = ()", "HARD = ['odd one']").replace("len(text)", "-len(text)"))
    cli(sorter, *RUN)
    assert sorted(asked(billing)[2:]) == ["Look twice: odd one", "Sort: third"]
    assert [[*row["output"].values()] for row in sorter.jsonl("out.jsonl")] == [
        ["short", -5],
        ["long", -7],
        ["short", -5],
    ]


@pytest.mark.parametrize("call", ["one(text)", "papayya.map(one, [text])[0]"], ids=["own", "child"])
def test_a_step_before_the_request_runs_again_unless_it_must_not(sorter, billing, call):
    sorter.write(
        """
        from model_clients import ask

        @step(repeatable=False)
        def charge(text):
            did(text)
            return True

        @step
        def prompt():
            return open("prompt").read()

        def one(text):
            charge(text)
            return ask(f"{prompt()}: {text}")

        @agent(ID)
        def sort(text: str): return CALL
    """.replace("CALL", call)
    )
    write_rows(sorter, "odd one")
    for prompt, options in (("Sort", ["--sample", "1"]), ("Look twice", [])):
        (sorter.folder / "prompt").write_text(prompt)
        cli(sorter, *RUN, *options)
    assert sorter.jsonl("out.jsonl")[0]["output"] == "long" and sorter.effects == ["odd one"]


@pytest.mark.parametrize("edited", [None, "app.py", "prompt.txt"])
def test_a_call_that_papayya_cannot_see_is_kept_only_if_nothing_was_edited(sorter, edited):
    sorter.write("""
        @llm
        def unseen(text): return did(text) or "fine"

        @agent(ID)
        def sort(text: str): return unseen(text)
    """)
    write_rows(sorter, "a")
    cli(sorter, *RUN, "--sample", "1")
    if edited:
        with (sorter.folder / edited).open("a") as file:
            file.write("# An edit.")
    cli(sorter, *RUN, "--columns", "text")
    assert sorter.effects == ["a"] * (2 if edited else 1)


def test_every_recent_sample_counts_and_a_row_that_fails_for_free_is_not_projected(sorter, billing):
    write_rows(sorter, "odd one")
    for app, is_failing in ((APP, 0), (APP.replace("Sort:", "Tidy:"), 0), (APP.replace("ask(", "int("), 1)):
        sorter.write(app.replace("@llm", "@llm(retries=0)"))
        assert ("going by" in cli(sorter, *RUN, "--sample", "1", expect=is_failing).stdout) != is_failing
    sorter.write(APP)
    cli(sorter, *RUN)
    assert asked(billing) == ["Sort: odd one", "Tidy: odd one"]


def test_an_agent_keeps_its_sampled_turns_and_never_sees_a_column_that_is_held_back(sorter, billing):
    sorter.write("""
        @tool
        def look_up(text: str) -> str:
            "Look a text up."
            did(text)
            return "found"

        class Sorter(Agent):
            name, model, instructions, tools = ID, "gpt-5.5", "Sort it.", [look_up]
    """)
    billing.brain = lambda turn: (
        Say("done") if turn.results else Say(calls=[("look_up", {"text": turn.prompt})])
    )
    write_rows(sorter, "a", "b")
    shown = cli(sorter, *RUN, "--columns", "text", "--limit", "1")
    cli(sorter, *RUN, "--columns", "text")

    assert "The model sees the column text, but not id, Gold Size." in shown.stderr
    assert len(billing.answered) == 4 and sorter.effects == ['{"text": "a"}', '{"text": "b"}']


def test_a_samples_id_is_not_taken_for_the_whole_run(sorter):
    write_rows(sorter, "a", "b")
    cli(sorter, *RUN, "--sample", "1", "--run-id", sorter.id)
    assert "has only a sample" in cli(sorter, *RUN, "--run-id", sorter.id, expect=1).stderr


def test_a_dry_run_shows_the_first_request_and_pays_nothing(sorter, billing):
    write_rows(sorter, "first", "second")
    shown = cli(sorter, *RUN, "--dry-run").stdout
    assert re.search(r"rows.csv, line 2 .*/chat/completions\n\ngpt-5.5\n +user: +Sort: first\n", shown)
    assert "max_completion_tokens: 200" in shown and "and 2 like it at most $" in shown
    assert not (billing.received or sorter.effects or sorter.client.runs.list(agent=sorter.id))
    assert not (sorter.folder / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("return Sorter().run_sync(text)", "system:    Sort it."),
        ("return papayya.map(ask, [text], budget_usd=1)", "user:      first"),
        (
            "return ThreadPoolExecutor().submit(ask, text, 'messages', 'async stream').result()",
            "/v1/messages",
        ),
        ("return unseen(text)", "step 'unseen' was about to call out"),
        ("return charge(text), ask(text)", "step 'charge' comes first"),
        ("return text", "it finished without making one"),
    ],
    ids=["agent", "map", "thread", "unseen", "unrepeatable", "none"],
)
def test_a_dry_run_sends_nothing_however_the_request_is_made(sorter, billing, body, says):
    sorter.write(f"""
        import urllib.request
        from concurrent.futures import ThreadPoolExecutor
        from model_clients import ask

        class Sorter(Agent):
            name, model, instructions = "sorter", "gpt-5.5", "Sort it."

        @llm
        def unseen(text):
            return urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b"{{}}").read()

        @step(repeatable=False)
        def charge(text): did(text)

        @agent(ID)
        def sort(text: str): {body}
    """)
    assert says in cli(sorter, "run", "app.py:sort", "first", "--dry-run").stdout
    assert not (billing.received or billing.refused or sorter.effects)


def test_results_are_not_written_among_the_input_files(sorter):
    assert "among the input files" in refusal(sorter, "run", "app.py", "--file", ".", "--out", "out.csv")

    (sorter.folder / "notes").mkdir()
    (sorter.folder / "notes/a.txt").write_text("A note")
    cli(sorter, "run", "app.py", "--file", "notes", "--run-id", sorter.id)
    assert "among the input files" in refusal(sorter, "runs", "export", sorter.id, "--out", "notes/out.csv")


def test_a_request_that_the_cap_refuses_is_not_counted_as_possibly_billed(sorter, billing):
    write_rows(sorter, "a")
    shown = cli(sorter, *RUN, "--budget", "0.0001", expect=3).stdout
    assert "The cap is $0.000100.\n" in shown and not billing.received
