"""Tells an outage from a bad row, by how the row's neighbours fare. Nothing here does I/O or reads a clock.

A *neighbour* is any other call to the same endpoint, in any process. A call that keeps failing is a *witness*
of an outage unless its neighbours have shown that the endpoint works. Two witnesses mean that the endpoint
is down. One is enough if its error is of a kind that no request can cause, such as a refused connection.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_MAX_FAILING = 200
_FORGET_SECONDS = 300
_MAX_PROBE_PAUSE_SECONDS = 15
_PROBE_SECONDS = 120
"""How long a probe may take before another is sent beside it."""


class Success(NamedTuple):
    sent_at: float
    received_at: float
    is_recovery: bool
    """Its call had failed before."""


@dataclass(frozen=True, kw_only=True)
class Trouble:
    """The failures of one call so far."""

    call: str
    is_unavailable: bool = False
    """Its latest error is one that no request can cause."""
    failed_before: bool = False
    """It also failed in an earlier attempt at its item, or in the item that is being replayed."""
    has_waited: bool = False
    """It has waited for an outage, so its neighbours' successes may only mean that the outage has ended."""
    failed_at: float | None = None
    recoveries: int = 0
    """The endpoint's count of recoveries at the call's latest failure."""
    vouches: int = 0
    """How often a neighbour was sent and succeeded between two of its failures, while none recovered."""
    saw_recovery: bool = False
    """Between its last two failures, another call that had failed went on to succeed."""

    @property
    def is_to_blame(self) -> bool:
        needed = 2 if self.is_unavailable or self.has_waited else 1
        return self.vouches >= needed or (self.failed_before and not self.is_unavailable)


@dataclass
class _Failing:
    since: float
    at: float
    is_unavailable: bool = False
    is_repeated: bool = False
    outlived: int = 0
    """How many neighbours that were already in flight have succeeded since it began to fail."""


class Finding(enum.Enum):
    """What a call's failures mean."""

    DOWN = enum.auto()
    """The endpoint is down, so the call is to wait."""
    GIVEN_UP = enum.auto()
    """It has been down for too long."""
    PASSING = enum.auto()
    """Other calls fail and then succeed, so this one may too."""
    UNCLEAR = enum.auto()
    """No neighbour has shown anything."""
    OWN = enum.auto()
    """Its neighbours succeed."""


@dataclass
class Health:
    proven_at: float = 0
    """When the latest request was sent that has succeeded."""
    recoveries: int = 0
    failing: dict[str, _Failing] = field(default_factory=dict)
    """The calls that have failed since `proven_at`, and are not known to be to blame."""
    problem: str = ""
    down_since: float | None = None
    probe_at: float = 0
    given_up_at: float = 0
    at: float = 0

    def advance(self, now: float, successes: Sequence[Success]) -> None:
        if now - self.at > _FORGET_SECONDS:  # Nobody is waiting, so nobody knows how the endpoint is now.
            self.failing = {}
        self.at, self.recoveries = now, self.recoveries + sum(each.is_recovery for each in successes)
        self.proven_at = max([self.proven_at, *(each.sent_at for each in successes)])
        self.failing = {id: each for id, each in self.failing.items() if each.at > self.proven_at}
        for call in self.failing.values():
            call.outlived += sum(each.received_at > call.since for each in successes)
        self._update()

    def note_failure(self, trouble: Trouble, problem: str) -> Trouble:
        """Count a failure, and return the call's trouble with it."""
        if trouble.failed_at is not None:
            saw_recovery = self.recoveries > trouble.recoveries
            is_vouched = self.proven_at > trouble.failed_at and not saw_recovery
            trouble = replace(trouble, saw_recovery=saw_recovery, vouches=trouble.vouches + is_vouched)
        earlier = self.failing.pop(trouble.call, None)
        if not trouble.is_to_blame:
            call = self.failing[trouble.call] = earlier or _Failing(self.at, self.at)
            call.at, call.is_unavailable, call.is_repeated = (
                self.at,
                trouble.is_unavailable,
                earlier is not None,
            )
            self.failing, self.problem = dict(list(self.failing.items())[-_MAX_FAILING:]), problem
        self._update()
        if trouble.has_waited and self.down_since is not None:
            self.probe_at = self.at + min(max(self.at - self.down_since, 1), _MAX_PROBE_PAUSE_SECONDS)
        return replace(trouble, failed_at=self.at, recoveries=self.recoveries)

    def finding(self, trouble: Trouble) -> Finding:
        if self.down_since is not None:
            return Finding.DOWN
        if trouble.saw_recovery or self.recoveries > trouble.recoveries:
            return Finding.PASSING
        call = self.failing.get(trouble.call)
        is_shown = trouble.vouches or trouble.failed_before or (call is not None and call.outlived)
        return Finding.OWN if is_shown else Finding.UNCLEAR

    def forget(self, trouble: Trouble) -> None:
        """Drop a call that has failed for good."""
        self.failing.pop(trouble.call, None)

    def take_probe(self, patience: float) -> bool:
        """Whether one waiting call may try again now. After `patience` seconds, the outage is given up."""
        if self.down_since is not None and self.at - self.down_since > patience:
            self.failing, self.down_since, self.given_up_at = {}, None, self.at
        if is_due := self.down_since is not None and self.at >= self.probe_at:
            self.probe_at = self.at + _PROBE_SECONDS
        return is_due

    def _update(self) -> None:
        calls = self.failing.values()
        witnesses = [each for each in calls if each.is_unavailable or each.outlived < len(calls)]
        is_down = any(each.is_repeated and (each.is_unavailable or len(witnesses) > 1) for each in witnesses)
        if not is_down:
            self.down_since = None
        elif self.down_since is None:
            self.down_since, self.probe_at = self.at, self.at + 1
