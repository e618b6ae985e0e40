"""`papayya ui`."""

from papayya._webhooks import DASHBOARD_PORT
from papayya.cli.arguments import Host, Port
from papayya.cli.log_format import FormatOption, start_logging
from papayya.cli.output.terminal import print_ready
from papayya.client.operator_client import OperatorClient


def command(host: Host = "127.0.0.1", port: Port = DASHBOARD_PORT, log_format: FormatOption = "text") -> None:
    """Serve the dashboard. Off loopback, it needs PAPAYYA_API_KEY."""
    from papayya.dashboard.app import create_dashboard  # These need the `serve` extra.
    from papayya.serve import resolve_api_key
    from papayya.serve._http import listener, loopback

    dashboard = create_dashboard(resolve_api_key(no_auth=loopback.is_loopback(host)))
    start_logging(log_format)
    OperatorClient().connect()
    listener.listen(dashboard, host, port, lambda url: print_ready({"Dashboard": url}))
