"""`papayya serve` and `papayya ui`."""

import os
import signal
import sys
from typing import Annotated

import typer

from papayya import _runtime
from papayya._settings import Settings
from papayya._util.display_text import printable
from papayya.cli import app_loader, arguments
from papayya.cli.log_format import Format, FormatOption, start_logging
from papayya.errors import InputError
from papayya.worker.connections import Connections

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


def serve(
    app: Annotated[str, typer.Argument(help="A Python file or module that defines agents.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Ask for no PAPAYYA_API_KEY.")] = False,
    metrics: arguments.Metrics = None,
    log_format: FormatOption = Format.TEXT,
) -> None:
    """Serve Agent classes and triggers over HTTP. A triggered item needs a worker."""
    from papayya.serve import create_app, resolve_api_key
    from papayya.serve._http import listener, loopback  # FastAPI is an extra.

    key, agents = resolve_api_key(no_auth=no_auth), app_loader.load_agents(app)
    names = [spec.name for spec in agents if spec.agent_class]
    triggers = [f"/triggers/{trigger.name}" for spec in agents for trigger in spec.triggers]
    if not (names or triggers):
        raise InputError(
            f"{app} has nothing to serve. Define an Agent class, or put @trigger above an @agent."
        )
    api = create_app(agents, api_key=key)
    start_logging(log_format)
    _runtime.current().metrics_address = metrics
    if no_auth and loopback.is_loopback(host):
        api.add_middleware(loopback.LoopbackOnly)
    elif no_auth:
        print(f"warning: anyone who can reach {printable(host)} can run these agents.", file=sys.stderr)
    project = Connections.of(Settings.load())
    item_host = project.run(project.host())

    def ready(url: str) -> None:
        lines = {
            "API": f"{url} (see /openapi.json)",
            "Agents": ", ".join(names),
            "Triggers": ", ".join(triggers),
        }
        print(
            "".join(f"{name + ':':<12}{printable(value)}\n" for name, value in lines.items() if value), end=""
        )
        print("Ready. Press Ctrl-C to stop.", flush=True)
        item_host.failure.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))

    listener.listen(api, host, port, ready)
    item_host.raise_if_failed()


def ui(host: Host = "127.0.0.1", port: Port = 8765, log_format: FormatOption = Format.TEXT) -> None:
    """Serve the dashboard. Off loopback, it needs PAPAYYA_API_KEY."""
    from papayya.dashboard.app import create_dashboard
    from papayya.serve import resolve_api_key
    from papayya.serve._http import listener, loopback

    dashboard = create_dashboard(resolve_api_key(no_auth=loopback.is_loopback(host)))
    start_logging(log_format)
    project = Connections.of(Settings.load())
    project.run(project.ledger())
    if project.embedded:  # Its Web UI is then there to link to.
        project.run(project.workflows())
    listener.listen(
        dashboard,
        host,
        port,
        lambda url: print(f"Dashboard:  {url}\nReady. Press Ctrl-C to stop.", flush=True),
    )
