"""`papayya answer`."""

from typing import Annotated

from typer import Argument, Option

from papayya.cli.arguments import By, Id, Json
from papayya.cli.output.terminal import print_json, say
from papayya.client._queries.typed_answers import data_from
from papayya.client.operator_client import OperatorClient


def command(
    id: Id,
    answer: Annotated[str, Argument(help="Text, or JSON if the question asks for another type.")],
    question: Annotated[str | None, Option(metavar="ID", help="Needed while several are open.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Answer a question that an item waits on."""
    client = OperatorClient.existing()
    record = client.items.get(client.ids.item(id))
    asked = [wait for wait in record["waits"] if wait["question"] and question in (None, wait["id"])]
    schema, question_id = (asked[0]["schema"], asked[0]["id"]) if len(asked) == 1 else (None, question)
    sent = client.items.answer(record["id"], data_from(answer, schema), question_id=question_id, by=by)
    if json:
        print_json(sent)
    else:
        say(f"Answered, on item {record['id']}.")
