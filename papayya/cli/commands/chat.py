"""`papayya chat`."""

import asyncio
import contextlib
import importlib
import shlex
import sys
import uuid
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from papayya import db
from papayya._settings import Settings
from papayya._util.display_text import counted, printable, readable
from papayya.cli import app_loader, arguments
from papayya.cli.arguments import or_login_name
from papayya.cli.output import advice, status_text, terminal
from papayya.cli.output.terminal import say
from papayya.client.resources.items import Items
from papayya.errors import CreditExhausted, InputError, WorkloadPaused

if TYPE_CHECKING:
    from papayya.agents import Agent, Interruption, Run, RunState, RunStream
    from papayya.context import Session

_ANSWERS = ("y", "yes", "n", "no", "a", "always")


def command(
    app: arguments.AgentApp,
    session: Annotated[str | None, Option(metavar="ID", help="Start or continue this session.")] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Whose memories the agent uses.")] = None,
) -> None:
    """Talk to an Agent, and answer its requests for approval. Piped input is one turn."""
    agent = app_loader.build_agent(app, "chat")
    with asyncio.Runner() as runner:
        if sys.stdin.isatty():
            id = f"chat-{uuid.uuid4().hex[:8]}" if session is None else session
            _Chat(runner, agent, db.session(id, user_id=user)).converse()
        elif message := sys.stdin.read().strip():
            _answer_once(runner, agent.run(message, session=session, user_id=user), app)
        else:
            raise InputError("Standard input is empty. Pipe a message in, or run this in a terminal.")


def _answer_once(runner: asyncio.Runner, work: Coroutine[Any, Any, "Run"], app: str) -> None:
    try:
        run = runner.run(work)
    except (WorkloadPaused, CreditExhausted) as paused:
        _print_pause(paused)
        raise Exit(3) from None
    if run.status == "error":
        raise InputError(run.error)
    if run.status == "paused":
        finisher = f"papayya worker {shlex.quote(app)}"
        say(f"It waits for approval. After that, `{finisher}` finishes it.", stderr=True)
        say("Piping the message in again would start another run.", stderr=True)
        status_text.print_interruptions(Items(Settings.load()).get(run.run_id), stderr=True)
        raise Exit(3)
    print(readable(run.output) if isinstance(run.output, str) else terminal.as_json(run.output, indent=2))


class _Chat:
    """A conversation in a terminal."""

    def __init__(self, runner: asyncio.Runner, agent: "Agent", session: "Session") -> None:
        self._runner, self._agent, self._session = runner, agent, session
        self._allowed: set[str] = set()
        """The tools that were approved for the rest of the chat."""

    def converse(self) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` line editing.
        id, earlier = self._session.session_id, len(self._runner.run(self._session.get_items()))
        so_far = f", which has {counted(earlier, 'message')}" if earlier else ""
        print(printable(f"Chatting with {self._agent.name} on session {id}{so_far}."))
        print("Ctrl-C stops an answer, and Ctrl-D or exit leaves.")
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while (message := input("> ").strip()).lstrip("/") not in ("exit", "quit"):
                if message:
                    self._answer(message)
        user = () if self._session.user_id is None else ("--user", self._session.user_id)
        print(f"\nTo go on later, add: {printable(shlex.join(['--session', id, *user]))}")

    def _answer(self, message: str) -> None:
        try:
            run = self._stream(message)
            while run.status == "paused":
                run = self._stream(self._decide(run))
        except KeyboardInterrupt:
            print("\nStopped.")
        except (WorkloadPaused, CreditExhausted) as paused:
            _print_pause(paused)
        else:
            if run.error:
                say(f"error: {run.error}", stderr=True)

    def _stream(self, message: "str | RunState") -> "Run":
        return self._runner.run(_show(self._agent.run_streamed(message, session=self._session)))

    def _decide(self, run: "Run") -> "RunState":
        """Ask about each call that needs approval. If the person leaves instead, cancel the item."""
        state = run.to_state()
        for call in run.interruptions:
            try:
                answer = "y" if call.name in self._allowed else _ask(call)
            except (EOFError, KeyboardInterrupt):
                Items(Settings.load()).cancel(run.run_id, by=or_login_name(None))
                raise
            self._allowed |= {call.name} if answer == "a" else set()
            (state.reject if answer == "n" else state.approve)(call, by=or_login_name(None))
        return state


def _ask(call: "Interruption") -> str:
    print(printable(f"{call.agent.name} wants to call {call.name} with {call.arguments}"))
    while (answer := input("Allow it? [y]es, [n]o, [a]lways: ").strip().lower()) not in _ANSWERS:
        print("Type y, n or a.")
    return answer[0]


async def _show(stream: "RunStream") -> "Run":
    """Print a run's text and tool calls as they come, and return the finished run."""
    is_mid_line = False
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
                function = event.item["function"]
                print(printable(f"[{function['name']} {function['arguments']}", 200) + "]")
            elif event.name == "message_output_reset":
                print("[that answer broke off]")
    assert stream.run is not None
    return stream.run


def _print_pause(paused: WorkloadPaused | CreditExhausted) -> None:
    if isinstance(paused, CreditExhausted):
        say(f"The provider's account is out of credit ({paused}). Top it up.", stderr=True, limit=500)
        return
    look = f" See: papayya status {advice.short(paused.run_id)}" if paused.run_id else ""
    say(f"The run is paused ({paused.reason}).{look}", stderr=True)
