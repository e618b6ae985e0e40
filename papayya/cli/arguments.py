"""The arguments and options that several commands share."""

import contextlib
import getpass
import re
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from papayya._fences import to_nanos

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

APPS_HELP = "Python files or modules that define agents."

Id = Annotated[str, Argument(metavar="ID", help="An id, the start of one, or your own item_id.")]
AgentApp = Annotated[str, Argument(help="A Python file or module, with :name to pick an agent.")]
Json = Annotated[bool, Option("--json", help="Print JSON, with every value in full.")]
Wait = Annotated[bool, Option("--wait", help="Wait until nothing more can happen without a person.")]
RunId = Annotated[str | None, Option(help="Start or continue the run with this id.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if it is not recognised.")]

# Results.
OUT_FORMATS = ".jsonl, .csv, .xlsx or .parquet"
Join = Annotated[
    bool, Option("--join", help="Write the input's columns, then the result's fields as columns.")
]

# Filters.
Agent = Annotated[str | None, Option(help="Only this agent's.")]
Run = Annotated[str | None, Option("--run", metavar="ID", help="Only this run's.")]
Tenant = Annotated[str | None, Option(help="Only this tenant's.")]
Limit = Annotated[int, Option(min=1, max=10**9, help="The most to show.")]

# Long-running processes.
Concurrency = Annotated[int, Option(min=1, help="How many items of each agent run at once.")]
Metrics = Annotated[str | None, Option(metavar="IP:PORT", help="Serve Prometheus's metrics there.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]

# Providers' batches.
Batch = Annotated[bool, Option("--batch", help="Use the provider's batch API: half the price, up to a day.")]
_DEADLINE_HELP = "Wait this long for batches, such as 6h, and then send the rest live."
BatchDeadline = Annotated[str | None, Option(metavar="TIME", help=_DEADLINE_HELP)]


def _loaded(app: str | None) -> str | None:
    """Import the app before the command opens the ledger, since the app may call `papayya.configure`."""
    if app is not None:
        from papayya.cli import app_loader

        app_loader.load_agents(app)
    return app


# Replays.
Fresh = Annotated[bool, Option("--fresh", help="Reuse no recorded step.")]
_REPLAY_APP_HELP = "Run the replay here, with this code, and not on workers."
ReplayApp = Annotated[str | None, Option("--app", metavar="APP", help=_REPLAY_APP_HELP, callback=_loaded)]


def seconds_in(option: str, text: str) -> int:
    """Read a length of time, such as 30d."""
    if not (given := re.fullmatch(r"([0-9]{1,9})([smhdw])", text)):
        raise BadParameter(f"{option} takes a number and a unit, such as 30d or 12h")
    return int(given[1]) * _UNITS[given[2]]


def batch_options(batch: bool, deadline: str | None) -> dict[str, Any]:
    """The keyword arguments for `--batch` and `--batch-deadline`. The second implies the first."""
    seconds = None if deadline is None else seconds_in("--batch-deadline", deadline)
    if seconds is not None and seconds > 366 * _UNITS["d"]:
        raise BadParameter("--batch-deadline can be a year at most")
    return {"batch": batch or deadline is not None, "batch_deadline": seconds}


def budget_option(help: str) -> Any:
    return Option(metavar="DOLLARS", callback=_check_budget, help=help)


def _check_budget(dollars: float | None) -> float | None:
    try:
        to_nanos("a budget", dollars)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    return dollars


def or_login_name(by: str | None) -> str | None:
    with contextlib.suppress(OSError, KeyError):
        return by or getpass.getuser()
    return None


# Approvals.
CallId = Annotated[str | None, Argument(help="Needed once the item has asked more than once.")]
Always = Annotated[bool, Option("--always", help="The same for the item's other calls of the tool.")]

# Decisions of any kind.
_BY_HELP = "Who decides, for the record. Default: your login name."
By = Annotated[str | None, Option(callback=or_login_name, help=_BY_HELP)]

Full = Annotated[bool, Option("--full", help="Do not shorten the long messages of model calls.")]
MESSAGE_CHARACTERS = 1000
