"""`papayya ui`."""

from papayya._webhooks import DASHBOARD_PORT
from papayya.cli import access_options as access
from papayya.cli.arguments import Host, Port
from papayya.cli.log_format import FormatOption, start_logging
from papayya.cli.output.terminal import print_ready
from papayya.client.operator_client import OperatorClient


def command(
    host: Host = "127.0.0.1",
    port: Port = DASHBOARD_PORT,
    auth: access.Auth = None,
    user_header: access.UserHeader = None,
    groups_header: access.GroupsHeader = None,
    grant: access.Grants = None,
    trusted_proxy: access.Proxies = None,
    sign_out_url: access.SignOutUrl = None,
    log_format: FormatOption = "text",
) -> None:
    """Serve the dashboard. Off loopback, it needs PAPAYYA_API_KEY, --auth or --user-header."""
    from papayya.dashboard import create_dashboard  # These need the `serve` extra.
    from papayya.serve._http import listener, loopback

    hook = access.hook_from(auth, user_header, groups_header, grant, trusted_proxy)
    key = access.key_beside(hook, no_auth=loopback.is_loopback(host))
    dashboard = create_dashboard(key, authenticate=hook, sign_out_url=sign_out_url)
    start_logging(log_format)
    OperatorClient().connect()

    def ready(url: str) -> None:
        print_ready({"Dashboard": url, "Access": access.summary(hook, key)})

    listener.listen(dashboard, host, port, ready, has_hook=hook is not None)
