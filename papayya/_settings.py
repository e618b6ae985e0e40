"""Reads the environment variables that say where Temporal and the ledger are, and that set the fences."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from papayya import _runtime, project
from papayya._fences import RateRule
from papayya._util.options import number_setting


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One project's settings. Equal settings share one connection within a process."""

    home: Path
    environment_database_url: str = field(repr=False)
    task_queue: str
    temporal_env: tuple[tuple[str, str], ...] = field(repr=False)
    """The `TEMPORAL_*` variables, which Temporal's SDK interprets."""
    has_own_server: bool = False
    """Whether a client named another server or key than the environment does."""

    @classmethod
    def load(cls, *, address: str | None = None, api_key: str | None = None) -> "Settings":
        """Read the environment. The arguments override Temporal's address and API key."""
        home = project.locate(os.environ.get("PAPAYYA_HOME") or ".papayya")
        temporal = {name: os.environ[name] for name in os.environ if name.startswith("TEMPORAL_")}
        given = {"TEMPORAL_ADDRESS": address, "TEMPORAL_API_KEY": api_key}
        own = {name: value for name, value in given.items() if value and value != temporal.get(name)}
        url = os.environ.get("PAPAYYA_DATABASE_URL") or f"sqlite:///{home / 'papayya.db'}"
        return cls(
            home=home,
            environment_database_url=located(url),
            task_queue=os.environ.get("PAPAYYA_TASK_QUEUE") or "papayya",
            temporal_env=tuple(sorted((name, value) for name, value in (temporal | own).items() if value)),
            has_own_server=bool(own),
        )

    @property
    def database_url(self) -> str:
        """The ledger's address. It is looked up on each use, so a client can be made before `configure`."""
        return _runtime.current().database_url or self.environment_database_url

    def make_home(self) -> None:
        """Create the home folder, hidden from git."""
        if not self.home.is_dir():
            self.home.mkdir(parents=True, exist_ok=True)
            (self.home / ".gitignore").write_text("*\n")


def located(database_url: str) -> str:
    """The same address, with an absolute path if it is that of a SQLite file."""
    scheme, _, path = database_url.partition(":///")
    is_sqlite = path and scheme.partition("+")[0] == "sqlite"
    return f"sqlite:///{project.locate(path)}" if is_sqlite else database_url


def has_webhook() -> bool:
    """Whether this process sends notifications."""
    return bool(os.environ.get("PAPAYYA_WEBHOOK_URL"))


def rate_rule() -> RateRule:
    """The rate fence's thresholds, from the `PAPAYYA_WORKLOAD_PAUSE_*` variables."""
    usual = RateRule()
    return RateRule(
        window=number_setting("PAPAYYA_WORKLOAD_PAUSE_WINDOW", usual.window, 0, 10_000),
        minimum=number_setting("PAPAYYA_WORKLOAD_PAUSE_MIN_DEGRADED", usual.minimum, 0, 10_000),
        percent=number_setting("PAPAYYA_WORKLOAD_PAUSE_PCT", usual.percent, 0, 100),
    )


def streak_limit(configured: int | None) -> int:
    """How many degraded steps in a row pause an item. The environment overrides the agent's setting."""
    return number_setting("PAPAYYA_PAUSE_AFTER_DEGRADED", 3 if configured is None else configured, 0, 10_000)
