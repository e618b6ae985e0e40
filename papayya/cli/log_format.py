"""The log of a long-running command. Each record says which run, item and step it is about."""

import json
import logging
from typing import Annotated, Any, Literal

from typer import Option

from papayya._redaction import credentials
from papayya._util.clock import timestamp
from papayya._util.display_text import printable, readable
from papayya.durable import active_context

_FIELDS = ("run", "item", "step")
_HTTP = ("httpx", "httpcore", "httpx2", "httpcore2")
_CHATTY = ("alembic", *_HTTP, "mcp", "openai", "anthropic", "uvicorn", "temporalio", "asyncio")

Format = Literal["text", "json"]
FormatOption = Annotated[
    Format, Option("--log-format", envvar="PAPAYYA_LOG_FORMAT", help="The log's format.")
]


def start_logging(format: Format) -> None:
    """Give every log record the attributes `papayya_run`, `papayya_item` and `papayya_step`.

    Also log to standard error, unless the app has set up handlers of its own.
    """
    make = logging.getLogRecordFactory()

    def make_with_location(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        for name, value in zip(_FIELDS, active_context.log_location(), strict=True):
            setattr(record, f"papayya_{name}", value)
        return record

    logging.setLogRecordFactory(make_with_location)
    if not (root := logging.getLogger()).handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter(format))
        # The default hooks log each model call and tool, and a worker needs only one line for each item.
        handler.addFilter(lambda record: not hasattr(record, "from_hooks"))
        root.addHandler(handler)
        root.setLevel(logging.INFO)
        for name in _CHATTY:
            logging.getLogger(name).setLevel(logging.getLogger(name).level or logging.WARNING)


class _Formatter(logging.Formatter):
    def __init__(self, format: Format) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._format = format

    def format(self, record: logging.LogRecord) -> str:
        place = {name: value for name in _FIELDS if (value := getattr(record, f"papayya_{name}", None))}
        message = credentials.without_secrets(record.getMessage())
        trace = record.exc_info and credentials.without_secrets(self.formatException(record.exc_info))
        if self._format == "json":
            fields = {"time": timestamp(record.created), "level": record.levelname, "logger": record.name}
            fields |= {"message": message, **place}
            return json.dumps({**fields, "traceback": trace} if trace else fields)
        level = "" if record.levelno == logging.INFO else f"{record.levelname} "
        where = " ".join(f"{name}={value}" for name, value in place.items())
        when = self.formatTime(record, self.datefmt)
        line = printable(f"{when} {level}{message}" + (f" [{where}]" if where else ""))
        return f"{line}\n{readable(trace)}" if trace else line
