"""`papayya status`."""

from papayya.cli.arguments import Id, Json
from papayya.cli.output.status_text import show_item, show_run
from papayya.client.operator_client import OperatorClient


def command(id: Id, json: Json = False) -> None:
    """Show how a run or an item stands, and what it is waiting for."""
    client = OperatorClient.existing()
    is_run, id = client.ids.identify(id)
    (show_run if is_run else show_item)(client, id, json)
