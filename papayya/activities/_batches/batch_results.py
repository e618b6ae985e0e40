"""Records the results of a batch that has ended, a page at a time. Every method blocks."""

import itertools
import json
from collections.abc import Iterable, Iterator

from papayya._fences import Fence
from papayya._ledger.commands import batches
from papayya._ledger.commands.batches import Settlement
from papayya._ledger.ledger import Ledger
from papayya._ledger.provider_tables import batch_requests
from papayya._ledger.rows import batch_rows
from papayya._ledger.rows.batch_rows import Batch, RequestRow
from papayya._redaction import credentials
from papayya._util.log import logger
from papayya._util.options import whole_number
from papayya.durable._batching.terms import Terms
from papayya.durable._records import ledger_rows
from papayya.models import provider_errors
from papayya.models._batches.batch_api import BatchResult, BatchStatus, error_body
from papayya.models._protocols import error_bodies
from papayya.models.provider_errors import ProviderError

_PAGE = 100
_ERROR_CHARACTERS = 20_000
_OUTAGE_SIZE = 2
_NO_RESULT = 500, error_body("The batch ended, but had no result for this request that could be read.")


def custom_id(batch: Batch, number: int) -> str:
    """The provider's id for a request. It fits Anthropic's limit of 64 characters."""
    return f"{batch.id}-{number}"


class ResultRecorder:
    def __init__(self, ledger: Ledger, batch: Batch) -> None:
        self._ledger, self._batch = ledger, batch
        self._met_outage = False

    def record(self, status: BatchStatus, results: Iterable[BatchResult]) -> bool:
        """Settle every request of the batch. After a crash, it can be called again with the same results.

        Returns whether it met an outage, whose requests go out again without using a retry.
        """
        batch, succeeded, results = self._batch, set[str](), iter(results)
        # If no request at all was answered, passing errors are an outage, and use up no retry.
        is_outage = status.succeeded == 0 and batch.size >= _OUTAGE_SIZE
        while page := list(itertools.islice(results, _PAGE)):
            succeeded.update(each.custom_id for each in page if each.status == 200)
            own = (each for each in page if each.custom_id.startswith(f"{batch.id}-"))
            by_number = {whole_number(each.custom_id.rpartition("-")[2]): each for each in own}
            among = batch_requests.c.number.in_(list(filter(None, by_number)))
            requests = self._ledger.read(batch_rows.requests, among, batch_id=batch.id).result()
            self._settle([self._settlement(each, by_number[each.number], is_outage) for each in requests])
        # The provider's count shows whether it has billed for a result that is missing or unreadable.
        was_billed = (
            status.succeeded > len(succeeded) if status.succeeded is not None else not status.was_cut_short
        )
        if was_billed and any(self._remaining()):
            logger.warning("Batch %s lacks some of its results. Those requests are sent again.", status.id)
        for requests in self._remaining():
            self._settle([_lost(each) if was_billed else Settlement(each) for each in requests])
        return self._met_outage

    def return_all(self, refusals: dict[int | None, str] | None = None) -> None:
        """Settle a batch that never ran. `refusals` has an error for each line to blame, counting from 1."""
        every = [request for requests in self._remaining() for request in requests]
        refusals = refusals if refusals and len(every) == self._batch.size else {}
        errors = (refusals.get(line) or refusals.get(None) for line in range(1, len(every) + 1))
        settlements = [
            Settlement(each, error=(400, e) if e else None) for each, e in zip(every, errors, strict=True)
        ]
        for start in range(0, len(settlements), _PAGE):
            self._settle(settlements[start : start + _PAGE])

    def _remaining(self) -> Iterator[list[RequestRow]]:
        after = 0
        while page := self._ledger.read(
            batch_rows.requests, batch_requests.c.number > after, batch_id=self._batch.id, limit=_PAGE
        ).result():
            yield page
            after = page[-1].number

    def _settle(self, settlements: list[Settlement]) -> None:
        self._ledger.write(batches.settle, self._batch, settlements).result()

    def _settlement(self, request: RequestRow, result: BatchResult, is_outage: bool) -> Settlement:
        if result.status is None:
            return Settlement(request)
        if result.status == 200 and not error_bodies.has_error(result.body):
            receipt, charge = Terms.from_stored(request.terms).receipt(request.id, result.body)
            return Settlement(request, charge.bill, ledger_rows.step_row(receipt))
        text = credentials.without_secrets(json.dumps(result.body))[:_ERROR_CHARACTERS]
        status = result.status if result.status != 200 else error_bodies.read_error(text).status or 500
        kind = provider_errors.classify_provider_error(ProviderError("", status, text, {}, status))
        if kind == "credit":
            self._ledger.write(batches.pause, request.run_id, Fence.CREDIT, Fence.CREDIT.value).result()
        if kind == "credit" or status == 429:
            return Settlement(request)
        if kind == "transient" and is_outage:
            self._met_outage = True
            return Settlement(request)
        return Settlement(request, error=(status, text), may_pass=kind == "transient")


def _lost(request: RequestRow) -> Settlement:
    receipt, charge = Terms.from_stored(request.terms).receipt_of_loss()
    return Settlement(request, charge.bill, ledger_rows.step_row(receipt), _NO_RESULT, may_pass=True)
