"""How long papayya waits before it decides that a host has died, or that a provider is down."""

from dataclasses import dataclass

from papayya._util.options import number_setting


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Shorter times make recovery from a crash faster, and a slow host more likely to be taken for dead."""

    lease_seconds: int = 8
    """How long a host's lease lasts. The host renews it four times in that period."""
    heartbeat_seconds: int = 14
    """How long Temporal waits for an activity's heartbeat before the workflow checks the host's lease."""
    pickup_seconds: int = 5
    """How long an activity may wait on a host's queue before the workflow checks the host's lease."""
    stall_seconds: int = 600
    """How long a host keeps its lease while its process is alive but makes no progress."""
    sweep_seconds: int = 15
    """How long a worker pauses between its checks of open items against Temporal."""
    outage_seconds: int = 3600
    """How long a run waits for a provider that is down before it pauses for a person."""
    request_seconds: int = 0
    """How long a model request may go without any part of its reply. 0 leaves that to its client."""
    batch_poll_seconds: int = 60
    """The longest pause between two looks at a provider's batch."""
    crash_group_seconds: float = 10
    """After a crash, the longest that an item waits while others are retried in small groups."""

    @property
    def workflow_task_seconds(self) -> int:
        """A workflow task's timeout. A frozen host should not keep one for longer than an activity."""
        return min(self.heartbeat_seconds, 10)

    @property
    def stretch_seconds(self) -> float:
        """How long one workflow task may go on running steps as local activities. It is 4 by default."""
        return 0.4 * self.workflow_task_seconds

    @classmethod
    def load(cls) -> "Timings":
        """Read the times from the environment. Raises `SetupError` for a value that is out of range."""
        return cls(
            lease_seconds=number_setting("PAPAYYA_LEASE_SECONDS", cls.lease_seconds, 1, 3600),
            heartbeat_seconds=number_setting("PAPAYYA_HEARTBEAT_SECONDS", cls.heartbeat_seconds, 1, 3600),
            pickup_seconds=number_setting("PAPAYYA_PICKUP_SECONDS", cls.pickup_seconds, 1, 120),
            stall_seconds=number_setting("PAPAYYA_STALL_SECONDS", cls.stall_seconds, 1, 86_400),
            sweep_seconds=number_setting("PAPAYYA_SWEEP_SECONDS", cls.sweep_seconds, 1, 3600),
            outage_seconds=number_setting("PAPAYYA_OUTAGE_SECONDS", cls.outage_seconds, 1, 30 * 86_400),
            request_seconds=number_setting("PAPAYYA_REQUEST_SECONDS", cls.request_seconds, 0, 86_400),
            batch_poll_seconds=number_setting("PAPAYYA_BATCH_POLL_SECONDS", cls.batch_poll_seconds, 1, 3600),
        )
