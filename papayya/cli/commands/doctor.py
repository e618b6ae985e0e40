"""`papayya doctor`."""

from typing import Annotated

from typer import Argument, Exit

from papayya.cli import app_loader
from papayya.cli.arguments import Json
from papayya.cli.output.terminal import print_json, say
from papayya.client import health_checks

Apps = Annotated[list[str] | None, Argument(metavar="[APP...]", help="Check these agents' needs too.")]


def command(apps: Apps = None, json: Json = False) -> None:
    """Check Temporal, the ledger, workers and keys, and name the remedy for each problem. It exits 1 on one.

    No provider is called, so a key is only known to be there.
    """
    try:
        agents, found = app_loader.load_all(apps or []), []
    except health_checks.SETUP_ERRORS as error:
        agents, found = [], [health_checks.problem("app", str(error))]
    found += health_checks.examine(agents)
    if not apps:
        found.append(health_checks.provider_keys())
    findings = dict.fromkeys(found)
    if json:
        print_json([each._asdict() for each in findings])
    else:
        for level, subject, text in findings:
            say(f"{level:<9}{subject + ':':<11} {text}")
    raise Exit(any(each.level == "problem" for each in findings))
