"""One round of work on a run's batches: poll those that are out, and send what has been stored. It blocks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from papayya import _runtime
from papayya._fences import Fence
from papayya._ledger.commands import batches
from papayya._ledger.commands.batches import Backlog, Overtaken
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import batch_rows, run_rows
from papayya._ledger.rows.batch_rows import Batch, Destination
from papayya._redaction import credentials
from papayya._statuses import BatchState
from papayya.activities._batches.batch_driver import NO_BATCH_API, BatchDriver, may_pass
from papayya.durable._records import ledger_rows
from papayya.errors import message_of
from papayya.models import provider_errors
from papayya.models._batches.addresses import BatchAddress
from papayya.models._batches.anthropic_batches import AnthropicBatches
from papayya.models._batches.batch_api import BatchApi
from papayya.models._batches.openai_batches import OpenAIBatches
from papayya.models.provider_errors import ProviderError

MAX_REQUESTS = 10_000
"""It is below both providers' limits, so that a large run's first results come while the rest is at work."""

_APIS: dict[str, type[BatchApi]] = {"openai": OpenAIBatches, "anthropic": AnthropicBatches}

_checked: set[str] = set()
"""The ids of the destinations that this process has found to have a batch API."""


@dataclass
class RoundResult:
    problem: str | None = None
    """What is holding the run's batches up, if that is more than the provider's work on them."""
    keyless: list[str] = field(default_factory=list)
    """The destinations whose keys this process does not have."""


class BatchRound:
    def __init__(self, ledger: Ledger, backlog: Backlog, host_id: str) -> None:
        self._ledger, self._backlog, self._host_id = ledger, backlog, host_id
        self._result = RoundResult()

    def run(self) -> RoundResult:
        backlog = self._backlog
        for place in backlog.destinations.values():
            due = [each for each in backlog.batches if each.destination == place.id and self._is_due(each)]
            if not (due or self._may_send(place)):
                continue
            address = BatchAddress.from_stored(place.address)
            if (headers := address.find_headers()) is None:
                self._result.keyless.append(place.id)
                continue
            with _APIS[address.api](address, headers) as api:
                for batch in due:
                    with self._noting_problems(address, batch):
                        driver = BatchDriver(
                            self._ledger, api, batch, self._host_id, must_stop=backlog.must_stop
                        )
                        driver.advance(backlog.now)
                        self._result.problem = driver.problem or self._result.problem
                if self._may_send(place):
                    with self._noting_problems(address, None):
                        self._send(place, address, api)
        return self._result

    def _is_due(self, batch: Batch) -> bool:
        backlog = self._backlog
        is_uncancelled = backlog.must_stop and "cancelled_at" not in batch.notes
        return is_uncancelled or seconds_until_due(batch, backlog.now) <= 0

    def _may_send(self, place: Destination) -> bool:
        backlog = self._backlog
        if backlog.run.fence or not (count := backlog.stored.get(place.id)) or backlog.now < place.not_before:
            return False
        return backlog.is_gathered or count >= MAX_REQUESTS or place.id not in _checked

    def _send(self, place: Destination, address: BatchAddress, api: BatchApi) -> None:
        """Send as many batches as are ready. At first this only checks that the address has a batch API."""
        backlog, read, write = self._backlog, self._ledger.read, self._ledger.write
        most, left = min(place.max_requests or MAX_REQUESTS, MAX_REQUESTS), backlog.stored[place.id]
        if place.id not in _checked and not self._has_batch_api(address, api):
            return
        _checked.add(place.id)
        if backlog.run.needs_repricing:
            self._reprice()
        while left > 0 and (backlog.is_gathered or left >= most):
            others = [
                each
                for each in read(batch_rows.of_run, place.run_id).result()
                if each.destination == place.id
            ]
            if (
                place.max_out is not None
                and sum(each.state != BatchState.ENDED for each in others) >= place.max_out
            ):
                return
            if (
                batch := write(batches.form, place, most, api.limits.size, api.limits.inputs).result()
            ) is None:
                return
            driver = BatchDriver(self._ledger, api, batch, self._host_id, must_stop=False)
            driver.send()
            if driver.batch.state != BatchState.OUT:
                return
            left -= batch.size

    def _has_batch_api(self, address: BatchAddress, api: BatchApi) -> bool:
        try:
            api.newest()
        except ProviderError as error:
            if may_pass(error):
                raise
            if error.status_code in NO_BATCH_API:
                reason = f"batch: {address.base_url} has no batch API, so nothing was sent there"
            else:
                reason = f"batch: the provider refused access to its batches ({error})"
            self._ledger.write(batches.pause, self._backlog.run.id, Fence.BATCH, reason).result()
            return False
        return True

    def _reprice(self) -> None:
        run_id, write = self._backlog.run.id, self._ledger.write
        for id in write(ledger_rows.unpriced_items, run_id).result():
            write(ledger_rows.reprice_item, id).result()
        write(run_rows.update, run_id, needs_repricing=False).result()

    @contextlib.contextmanager
    def _noting_problems(self, address: BatchAddress, batch: Batch | None) -> Iterator[None]:
        """A provider's error ends only this part of the round. The next round tries again."""
        try:
            yield
        except Overtaken:
            pass
        except Exception as error:
            if not provider_errors.is_transport_error(error):
                raise
            said = credentials.shorten(message_of(error) or type(error).__name__, 300)
            self._result.problem = f"waiting for the batch API at {address.base_url} ({said})"
            if batch and batch.provider_id and provider_errors.status_of(error) in (401, 403, 404):
                self._result.problem = (
                    f"waiting for batch {batch.provider_id}, which the provider does not show to this key. "
                    f"Run the app with the key that created it ({said})"
                )


def seconds_until_due(batch: Batch, now: float) -> float:
    """A young batch is looked at often, and an old one about once a minute."""
    began = batch.notes.get("cancelled_at") or batch.notes.get("ended_at") or batch.changed_at
    pause = min(max((now - began) / 10, 1), _runtime.current().timings.batch_poll_seconds)
    return float(batch.notes.get("polled_at", 0) + pause - now)


def cancel_now(ledger: Ledger, run_id: str) -> None:
    """Ask the providers to cancel a run's batches, as far as this process has their keys."""
    places = ledger.read(batch_rows.destinations_of, run_id).result()
    for batch in ledger.read(batch_rows.of_run, run_id).result():
        address = BatchAddress.from_stored(places[batch.destination].address)
        if (
            batch.state == BatchState.OUT
            and batch.provider_id
            and (headers := address.find_headers()) is not None
        ):
            with _APIS[address.api](address, headers) as api:
                try:
                    api.cancel(batch.provider_id)
                except Exception as error:  # It may have ended. Otherwise the run's workflow asks again.
                    if not provider_errors.is_transport_error(error):
                        raise
