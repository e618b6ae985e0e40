"""`papayya serve`."""

import os
import signal
from typing import Annotated

from typer import Argument, BadParameter, Option

from papayya import _runtime
from papayya.cli import access_options as access
from papayya.cli import app_loader, arguments
from papayya.cli.log_format import FormatOption, start_logging
from papayya.cli.output.terminal import print_ready, say
from papayya.errors import InputError
from papayya.worker.connections import Connections


def command(
    app: Annotated[str, Argument(help="A Python file or module that defines agents.")],
    host: arguments.Host = "127.0.0.1",
    port: arguments.Port = 8000,
    no_auth: Annotated[bool, Option("--no-auth", help="Ask for no PAPAYYA_API_KEY.")] = False,
    auth: access.Auth = None,
    user_header: access.UserHeader = None,
    groups_header: access.GroupsHeader = None,
    grant: access.Grants = None,
    trusted_proxy: access.Proxies = None,
    metrics: arguments.Metrics = None,
    log_format: FormatOption = "text",
) -> None:
    """Serve Agent classes and triggers over HTTP. A triggered item or a background run needs a worker."""
    from papayya.serve import create_app
    from papayya.serve._http import listener, loopback  # These need the `serve` extra.

    if no_auth and (auth or user_header):
        raise BadParameter("--no-auth lets anyone in, so it cannot be combined with --auth or --user-header")
    hook = access.hook_from(auth, user_header, groups_header, grant, trusted_proxy)
    key, agents = access.key_beside(hook, no_auth=no_auth), app_loader.load_agents(app)
    names = [spec.name for spec in agents if spec.agent_class]
    triggers = [f"/triggers/{trigger.name}" for spec in agents for trigger in spec.triggers]
    if not (names or triggers):
        remedy = "Define an Agent class, or put @trigger above an @agent."
        raise InputError(f"{app} has nothing to serve. {remedy}")
    api = create_app(agents, api_key=key, authenticate=hook)
    start_logging(log_format)
    _runtime.current().metrics_address = metrics
    if no_auth and loopback.is_loopback(host):
        api.add_middleware(loopback.LoopbackOnly)
    elif no_auth:
        say(f"warning: anyone who can reach {host} can run these agents.", stderr=True)
    connections = Connections.current()
    item_host = connections.run(connections.host())

    def ready(url: str) -> None:
        api_url = f"{url} (see /openapi.json)"
        served = {"Agents": ", ".join(names), "Triggers": ", ".join(triggers)}
        print_ready({"API": api_url, **served, "Access": access.summary(hook, key)})
        item_host.failure.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))

    listener.listen(api, host, port, ready, has_hook=hook is not None)
    item_host.raise_if_failed()
