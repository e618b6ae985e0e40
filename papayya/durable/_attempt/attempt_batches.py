"""What an attempt knows of its run's use of providers' batches."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from papayya._ledger.rows.batch_rows import RECEIPT_PREFIX, BatchUse
from papayya.durable.types import TaskEntry


@dataclass
class AttemptBatches:
    use: BatchUse
    waiting: set[str] = field(default_factory=set)
    """The ids of the requests that the body waits for."""
    _unclaimed: str | None = None
    _asked_anew: str | None = None

    def note_receipts(self, recorded: Iterable[TaskEntry]) -> None:
        """Note the newest reply from a batch, which the body is expected to ask for again."""
        labels = (each.label for each in recorded if (each.call or {}).get("raw_reply"))
        self._unclaimed = next(
            (each for each in reversed(list(labels)) if each.startswith(RECEIPT_PREFIX)), None
        )

    def note_served(self, label: str) -> None:
        if label == self._unclaimed:
            self._unclaimed = None

    def note_waiting(self, id: str, new_in_step: str | None) -> None:
        self.waiting.add(id)
        self._asked_anew = self._asked_anew or new_in_step

    @property
    def objection(self) -> str | None:
        """Why the run should pause, if the body has asked something else in place of what was answered."""
        if self._unclaimed is None or self._asked_anew is None:
            return None
        return (
            f"batch: step {self._asked_anew!r} sent another request than the one that its batch answered, "
            "so a paid reply went unused. Get the time and random values for a prompt from a step"
        )
