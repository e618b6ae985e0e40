"""The one object that holds what a program has configured in code.

Functions such as `configure`, `set_price`, `observe` and `project.use` write to it, and the rest of papayya
reads it through `current()`. What the environment configures is in `_settings`.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from papayya._redaction.policy import Policy
from papayya._timings import Timings


@dataclass(frozen=True)
class Price:
    """A model's price, in dollars per million tokens."""

    input: float
    output: float
    cached_input: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Services:
    """What an `Agent` runs against. The defaults are Temporal, the configured database and its own model."""

    item_source: Any = None
    """The `ItemSource` that gives each run its item. It is untyped here, as its package is above this one."""
    model: Any = None
    """A `Model` that takes the place of every agent's own."""
    database_file: Path | None = None
    """A SQLite file that takes the configured database's place, for sessions, memories and other stores."""
    is_durable: bool = True
    """Whether runs outlive the process. If not, their traces are not stored unless an exporter asks."""
    events: dict[str, list[str]] | None = None
    """For items without a ledger, the JSON that `wait_for` has yet to return, by the event's name."""
    rehearsal: Any = None
    """The `Rehearsal` of a dry run. While there is one, no model request is sent."""


@dataclass(frozen=True, kw_only=True)
class TemporalSetup:
    """What `configure` was given for Temporal. It is untyped here, as this module cannot import the SDK."""

    client: Any = None
    data_converter: Any = None
    interceptors: tuple[Any, ...] = ()
    plugins: tuple[Any, ...] = ()


@dataclass(kw_only=True, eq=False)
class Runtime:
    """A process's configuration. A program that configures nothing gets these defaults."""

    root: Path | None = None
    """The folder that relative paths start from, or `None` for the working directory."""
    prices: dict[str, dict[str | None, Price]] = field(default_factory=dict)
    """The prices that override the bundled list, by model name and then by service tier."""
    rate_limits: dict[str, dict[str, float]] = field(default_factory=dict)
    """The limits per minute from `set_rate_limit`, by model name and then by quota."""
    policy: Policy = field(default_factory=Policy)
    """What traces, logs and Temporal's history may show, unless a task overrides it."""
    metrics_address: str | None = None
    """Where Prometheus metrics are served. It must be set before the first connection to Temporal."""
    temporal: TemporalSetup = TemporalSetup()
    database_url: str | None = field(default=None, repr=False)
    """The ledger's address, if it was given in code. It overrides the environment's."""
    is_connected: bool = False
    """Whether the ledger has been opened for items. The two settings above are then in use, and fixed."""
    _services: list[Services] = field(default_factory=lambda: [Services()])

    @functools.cached_property
    def timings(self) -> Timings:
        """Leases and heartbeats. They are read from the environment on first use, unless they were set."""
        return Timings.load()

    @property
    def services(self) -> Services:
        return self._services[-1]

    @contextlib.contextmanager
    def using(self, services: Services) -> Iterator[None]:
        """Use other services in every thread, until the block ends."""
        self._services.append(services)
        try:
            yield
        finally:
            self._services.remove(services)


_runtimes = [Runtime()]


def current() -> Runtime:
    """The runtime in use: the default one, except inside `use`."""
    return _runtimes[-1]


@contextlib.contextmanager
def use(runtime: Runtime) -> Iterator[Runtime]:
    """Use another runtime in every thread, so that what the block configures ends with it."""
    _runtimes.append(runtime)
    try:
        yield runtime
    finally:
        _runtimes.remove(runtime)
