"""`papayya chat`."""

import asyncio
import contextlib
import importlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from papayya.cli import apps, problems, summaries, terminal
from papayya.cli.terminal import printable, readable
from papayya.client.items import Items
from papayya.errors import InputError, WorkloadPaused
from papayya.settings import Settings

if TYPE_CHECKING:
    from papayya.agents import Agent, Run, RunState


def chat(
    app: Annotated[str, typer.Argument(help="A Python file or module, with :name to pick an agent.")],
) -> None:
    """Talk to an Agent, and answer its requests for approval. Piped input is one turn."""
    spec = apps.load_agent(app)
    if spec.agent_class is None:
        raise InputError(
            f"{spec.name} is a function, and chat needs an Agent class. Use `papayya run` for it."
        )
    agent = spec.agent_class()
    with asyncio.Runner() as runner:
        if sys.stdin.isatty():
            _converse(runner, agent)
        else:
            _answer_once(runner, agent, sys.stdin.read().strip())


def _answer_once(runner: asyncio.Runner, agent: "Agent", message: str) -> None:
    if not message:
        raise InputError("Standard input is empty. Pipe a message in, or run this in a terminal.")
    try:
        run = runner.run(agent.run(message))
    except WorkloadPaused as paused:
        _tell_of(paused)
        raise typer.Exit(3) from None
    if run.status == "error":
        raise InputError(run.error)
    if run.status == "paused":
        out = terminal.console(stderr=True)
        out.print("It waits for approval, after which a worker that has the agent finishes it.")
        summaries.print_interruptions(out, Items(Settings.load()).get(run.run_id))
        raise typer.Exit(3)
    print(readable(run.output) if isinstance(run.output, str) else terminal.as_json(run.output, indent=2))


def _converse(runner: asyncio.Runner, agent: "Agent") -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` line editing.
    print(printable(f"Chatting with {agent.name}. Ctrl-C stops an answer, and Ctrl-D leaves."))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> ").strip():
                _take_turn(runner, agent, message)
    print()


def _take_turn(runner: asyncio.Runner, agent: "Agent", message: str) -> None:
    try:
        run = runner.run(_stream(agent, message))
        while run.status == "paused":
            run = runner.run(_stream(agent, _decide(run)))
    except KeyboardInterrupt:
        print("\nStopped.")
    except WorkloadPaused as paused:
        _tell_of(paused)
    else:
        if run.error:
            print(printable(f"error: {run.error}"), file=sys.stderr)


async def _stream(agent: "Agent", message: "str | RunState") -> "Run":
    stream, is_mid_line = agent.run_streamed(message), False
    event: Any
    async with contextlib.aclosing(stream):
        async for event in stream:
            if event.type == "raw_response_event":
                print(readable(event.data.text or ""), end="", flush=True)
                is_mid_line = is_mid_line or bool(event.data.text)
                continue
            if is_mid_line:
                is_mid_line = False
                print()
            if event.type == "agent_updated_stream_event":
                print(printable(f"[now with {event.new_agent.name}]"))
            elif event.name == "tool_called":
                print(
                    printable(f"[{event.item['function']['name']} {event.item['function']['arguments']}", 200)
                    + "]"
                )
            elif event.name == "message_output_reset":
                print("[that answer broke off]")
    assert stream.run is not None
    return stream.run


def _decide(run: "Run") -> "RunState":
    state, settled = run.to_state(), set()
    for call in (call for call in run.interruptions if call.name not in settled):
        print(printable(f"{call.agent.name} wants to call {call.name} with {call.arguments}"))
        answer = ""
        try:
            while answer not in ("y", "yes", "n", "no", "a", "always"):
                answer = input("Allow it? [y]es, [n]o, [a]lways: ").strip().lower()
        except (EOFError, KeyboardInterrupt):
            Items(Settings.load()).cancel(run.run_id)
            raise
        if answer[0] == "n":
            state.reject(call)
        else:
            state.approve(call, always=answer[0] == "a")
            settled |= {call.name} if answer[0] == "a" else set()
    return state


def _tell_of(paused: WorkloadPaused) -> None:
    look = f" See: papayya status {problems.short(paused.run_id)}" if paused.run_id else ""
    print(printable(f"The run is paused ({paused.reason}).{look}"), file=sys.stderr)
