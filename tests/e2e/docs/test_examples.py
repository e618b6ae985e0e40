"""The examples, against their stand-in, scripted providers and (with `make test-live`) a real model."""

import asyncio
import re
import subprocess
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import frameworks
import pytest
from provider import chat, message
from servers import TOOLS, conda_programs, free_port, until

import papayya

EXAMPLES = Path(__file__).parents[3] / "examples"
TICKETS = (EXAMPLES / "tickets.csv").read_text().splitlines(keepends=True)


def run_example(project, rows, **env):
    (project.folder / "tickets.csv").write_text("".join(TICKETS[: rows + 1]))
    return project.cli("run", EXAMPLES / "tickets.py", "--file", "tickets.csv", "--out", "out.jsonl", **env)


def test_offline_it_says_so_and_catches_one_silent_failure(make_project):
    project = make_project()
    result = run_example(project, 36)

    assert "offline stand-in" in result.stderr and "Web UI: http://127.0.0.1" in result.stdout
    assert re.search(r"completed +35 .*\n +degraded +1 .*\n +failed +0", result.stdout)
    assert re.search(r"1 degraded at find_account, .*: empty_dict\n +Example: T-1023 ", result.stdout)
    assert project.jsonl("out.jsonl")[0]["output"]["topic"] == "billing"


def test_the_agent_demo_trips_its_guardrail_and_is_approved_by_signal(project):
    project.cold = True
    shown = project.python(EXAMPLES / "refunds.py")

    assert re.search(
        "error: Input guardrail has_card_number.*paused: .*completed: Refunded \\$240", shown, re.S
    )
    [decision] = project.client.items.decisions(shown.split()[-1])
    assert (decision["action"], decision["refusal"]) == ("approve", None)


@pytest.mark.parametrize("maker", ["OPENAI", "ANTHROPIC"])
def test_with_a_key_it_calls_that_provider(project, provider, maker):
    provider.script = [chat("billing") if maker == "OPENAI" else message("billing")]
    result = run_example(project, 2, **{f"{maker}_API_KEY": "test", f"{maker}_BASE_URL": provider.url})

    assert "stand-in" not in result.stderr and len(provider.requests) == 4
    assert [(row["outcome"], row["cost_usd"] > 0) for row in project.jsonl("out.jsonl")] == [("ok", True)] * 2


@pytest.fixture(scope="session")
def llama_server():
    from small_model import convert

    programs = conda_programs("llama", "llama.cpp=*=cpu*")
    assert programs, "llama-server comes from conda-forge: install micromamba, mamba or conda"
    model, port = TOOLS / "smollm2.gguf", free_port()
    if not model.exists():
        convert(model)
    options = ["--host", "127.0.0.1", "--port", str(port), "--jinja", "--ctx-size", "8192", "--temp", "0"]
    command = [programs / "llama-server", "--model", model, "--alias", "smollm2", *options]

    def ready():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        until(ready, "llama-server")
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.mark.live
@pytest.mark.parametrize(("protocol", "cut_off"), [("openai", "length"), ("anthropic", "max_tokens")])
def test_a_real_models_reply_that_is_cut_off_is_degraded(make_project, llama_server, protocol, cut_off):
    project = make_project()
    env = {"OPENAI_BASE_URL": f"{llama_server}/v1"}
    if protocol == "anthropic":
        env = {"ANTHROPIC_BASE_URL": llama_server, "ANTHROPIC_API_KEY": "none"}
    shown = run_example(project, 4, MODEL="smollm2", REPLY_TOKENS="5", **env).stdout

    assert "No price is known for smollm2" in shown
    for row in project.jsonl("out.jsonl"):
        assert (row["status"], row["outcome"], row["cost_usd"]) == ("completed", "degraded", None)
        draft = project.client.items.steps(row["item_id"])[-1]
        assert (draft["outcome_reason"], draft["llm_completion_tokens"]) == (f"llm_stop_reason:{cut_off}", 5)
        assert row["output"]["reply"].strip()


@pytest.mark.live
def test_a_real_models_whole_reply_is_ok(make_project, llama_server):
    project = make_project()
    project.write("""
        import openai

        @agent
        def capital(country: str):
            messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
            ask = llm(openai.OpenAI(api_key="none").chat.completions.create)
            reply = ask(model="smollm2", messages=messages)
            return reply.choices[0].message.content
    """)
    result = project.cli("run", "app.py", "France", OPENAI_BASE_URL=f"{llama_server}/v1")

    assert "Paris" in result.stdout and re.search("outcome +ok", result.stderr)


@dataclass
class Capital:
    city: Literal["Paris", "Rome", "Oslo"]


@pytest.mark.live
@pytest.mark.parametrize("protocol", ["openai", "openai-responses", "anthropic"])
def test_an_agent_on_a_real_model_plain_streamed_and_typed(here, llama_server, monkeypatch, protocol):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{llama_server}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", llama_server)
    question = "What is the capital of France?"

    class Geographer(papayya.Agent):
        name, model, model_settings = (
            "geographer",
            f"{protocol}:smollm2",
            papayya.ModelSettings(max_tokens=100),
        )

    async def stream():
        events = Geographer().run_streamed(question)
        return [
            e.data.text async for e in events if e.type == "raw_response_event" and e.data.text
        ], events.run

    plain, (pieces, streamed) = Geographer().run_sync(question), asyncio.run(stream())
    assert "Paris" in plain.output and len(pieces) > 1 and "".join(pieces) == streamed.output == plain.output
    assert plain.usage.total_tokens == streamed.usage.total_tokens > 10
    agent = Geographer(output_type=Capital)
    if protocol != "openai":  # There the server enforces no schema, and so small a model needs examples.
        for country, city in (("Italy", "Rome"), ("Norway", "Oslo")):
            agent.history.append({"role": "user", "content": question.replace("France", country)})
            agent.history.append({"role": "assistant", "content": f'{{"city": "{city}"}}'})
    typed = agent.run_sync(question)
    assert isinstance(typed.output, Capital), typed.error


@pytest.mark.live
def test_pydantic_ai_on_a_real_model_is_killed_and_continues(project, llama_server):
    project.write("""
        from pydantic_ai import Agent

        papayya.set_price("smollm2", input=1, output=1)
        geographer = Agent("openai-chat:smollm2", model_settings={"max_tokens": 100})

        async def capitals(country: str):
            first = await geographer.run(f"What is the capital of {country}?")
            history = first.all_messages()
            async with geographer.run_stream("And that of Italy?", message_history=history) as second:
                answer = await second.get_output()
            did(f"{[first.output, answer]} {first.usage.total_tokens + second.usage.total_tokens}")
            die_once()

        papayya.map(capitals, ["France"], run_id=ID, budget_usd=1)
    """)
    for code in (-9, 0):
        with frameworks.start(
            project, "app.py", OPENAI_BASE_URL=f"{llama_server}/v1", OPENAI_API_KEY="none"
        ) as process:
            errors = process.communicate()[1]
        assert process.returncode == code, errors

    [before, after], [item] = project.effects, project.client.items.list()
    assert before == after and "Paris" in before and item["tokens"] == int(before.split()[-1])
    assert [step["label"] for step in project.client.items.steps(item["id"])] == ["llm", "llm#2"]
    assert item["cost_usd"] == pytest.approx(item["tokens"] / 1e6)
