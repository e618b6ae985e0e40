"""Errors that activities raise in the normal course of things, which Temporal logs without a traceback."""

import functools
import logging

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from papayya._ledger.ledger import Ledger

logger = logging.getLogger("papayya")

expected_error = functools.partial(ApplicationError, category=ApplicationErrorCategory.BENIGN)


def check_ledger(ledger: Ledger, wanted_id: str | None, item: str) -> None:
    """Refuse another ledger's item. The activity is retried, and may reach a process that has that ledger."""
    if wanted_id not in (None, ledger.id):
        raise expected_error(
            f"Item {item!r} is in a different ledger from this process's ({ledger.location}). "
            "Give every worker and client of this task queue the same PAPAYYA_DATABASE_URL.",
            type="WrongLedger",
        )


def missing_from_ledger(ledger: Ledger, kind: str, id: str) -> ApplicationError:
    """Log that an item or a run has a workflow but no row, and return the error that ends the workflow."""
    message = (
        f"The {kind} {id!r} has a workflow but is not in the ledger ({ledger.location}), which was "
        "probably restored from an older backup. Its input is lost, so submit it again."
    )
    logger.warning("%s", message)
    return expected_error(message, type="InputError", non_retryable=True)
