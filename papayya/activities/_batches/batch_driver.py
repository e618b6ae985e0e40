"""Takes one batch through its life at the provider. Every method blocks.

The ledger has the intent before the provider is asked for anything, so each step can be taken up by another
process after a crash:

    formed -> creating -> out -> ended -> deleted

A batch that is found in `creating` may exist at the provider. It is looked for there before it is given up.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

from papayya import _runtime
from papayya._fences import Fence
from papayya._ledger.commands import batches
from papayya._ledger.commands.batches import Overtaken
from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import batch_rows
from papayya._ledger.rows.batch_rows import Batch
from papayya._statuses import BatchState
from papayya._util.display_text import counted
from papayya._util.log import logger
from papayya.activities._batches.batch_results import ResultRecorder, custom_id
from papayya.models import provider_errors
from papayya.models._batches.batch_api import BatchApi, BatchStatus
from papayya.models._protocols.error_bodies import read_error
from papayya.models.provider_errors import ProviderError

NO_BATCH_API = (404, 405, 501)

_BODIES_AT_ONCE = 100
_SEARCH_SECONDS = 20
"""How long a batch must stay missing before its creation is taken to have failed."""
_LATE_RESULTS_SECONDS = 3600
_NEW_FILE_TRIES = 4
_MAX_REFUSALS = 5
_BLAMED_REQUEST = re.compile(r"\brequests[.\[](\d+)")


def may_pass(error: ProviderError) -> bool:
    """Whether the same call of the batch API may work later."""
    return provider_errors.is_transient_status(error.http_status) and error.http_status not in NO_BATCH_API


class BatchDriver:
    """`must_stop` is whether the batch is to be cancelled."""

    def __init__(self, ledger: Ledger, api: BatchApi, batch: Batch, host_id: str, *, must_stop: bool) -> None:
        self._ledger, self._api, self._host_id, self._must_stop = ledger, api, host_id, must_stop
        self.batch = batch
        self.problem: str | None = None
        """What is holding the batch up, if that is more than the provider's work on it."""

    def advance(self, now: float) -> None:
        """Do all that is due for a batch that an earlier call, or another process, has left."""
        if self.batch.state == BatchState.FORMED:
            self._give_up()
        elif self.batch.state == BatchState.CREATING:
            self._search(now)
        if self.batch.state == BatchState.OUT:
            self._poll(now)
        if self.batch.state == BatchState.ENDED:
            self._clean_up()

    def send(self) -> None:
        """Create a batch that has just been formed."""
        try:
            marker = self._api.newest()
            create = self._api.prepare(self.batch.id, self._requests())
        except ProviderError as error:
            if may_pass(error):
                raise
            return self._turned_down(error)
        self._change(state=BatchState.CREATING, notes={"after": marker, "creator": self._host_id})
        for tries in range(1, _NEW_FILE_TRIES + 1):
            try:
                id = create()
                break
            except Exception as error:
                status = provider_errors.status_of(error)
                if (
                    status == 400
                    and "file" in str(error).lower()
                    and self._api.uses_files
                    and tries < _NEW_FILE_TRIES
                ):
                    time.sleep(tries)  # A file that was just uploaded may not be usable yet.
                elif (
                    isinstance(error, ProviderError) and status and status < 500 and status not in (408, 409)
                ):
                    return self._turned_down(error)
                else:
                    self._change(notes={"after": marker})
                    raise
        try:
            self._change(state=BatchState.OUT, provider_id=id, notes={})
        except Overtaken:
            self._cancel_if_given_up(id)
            raise
        logger.info(
            "Run %s: sent %s as batch %s.", self.batch.run_id, counted(self.batch.size, "request"), id
        )
        return None

    def _requests(self) -> Iterator[tuple[str, str]]:
        after = 0
        while page := self._ledger.read(batch_rows.bodies, self.batch.id, after, _BODIES_AT_ONCE).result():
            yield from ((custom_id(self.batch, number), body) for number, body in page)
            after = page[-1][0]

    def _cancel_if_given_up(self, id: str) -> None:
        """This process was taken for dead while it created the batch, whose requests may have gone again."""
        current = self._ledger.read(batch_rows.of_run, self.batch.run_id).result()
        if all(each.provider_id != id for each in current) and not self._api.status(id).has_ended:
            self._api.cancel(id)

    def _turned_down(self, error: ProviderError) -> None:
        """The provider has refused to create the batch, so nothing was billed."""
        status, blamed = error.http_status, _BLAMED_REQUEST.search(error.body)
        if provider_errors.classify_provider_error(error) == "credit":
            self._pause(Fence.CREDIT, Fence.CREDIT.value)
        elif status == 400 and blamed:
            return self._give_up({int(blamed[1]) + 1: error.body})
        elif status == 413 and self.batch.size == 1:
            return self._give_up({None: error.body})
        elif status in (413, 429):
            self._note_refusal(is_too_large=True)
        elif status in NO_BATCH_API:
            self._pause(Fence.BATCH, f"batch: the provider has no batch API for these requests ({error})")
        elif status != 400 or self._note_refusal(is_too_large=False) >= _MAX_REFUSALS:
            self._pause(Fence.BATCH, f"batch: the provider refused to create a batch ({error})")
        return self._give_up()

    def _search(self, now: float) -> None:
        notes = self.batch.notes
        creator = notes.get("creator")
        if creator not in (None, self._host_id) and self._ledger.read(hosts.is_alive, creator).result():
            return
        search = self._api.search(self.batch.id, self.batch.size, notes["after"])
        self.problem = "looking for a batch whose creation was cut off"
        if search.found is not None:
            self._change(state=BatchState.OUT, provider_id=search.found, notes={})
            self.problem = None
        elif "missing_since" not in notes:
            self._change(notes={"after": notes["after"], "missing_since": now})
        elif search.is_undecided:
            self.problem = (
                "waiting for a batch whose creation was cut off to end, so that it can be recognised"
            )
        elif now - notes["missing_since"] > min(
            _SEARCH_SECONDS, _runtime.current().timings.batch_poll_seconds
        ):
            self._give_up()

    def _poll(self, now: float) -> None:
        assert self.batch.provider_id is not None
        status, notes = self._api.status(self.batch.provider_id), self.batch.notes | {"polled_at": now}
        if not status.has_ended:
            if self._must_stop and not status.is_cancelling:
                self._api.cancel(status.id)
            notes |= {"cancelled_at": notes.get("cancelled_at", now)} if self._must_stop else {}
            self._change(finished=status.finished, notes=notes)
        elif status.lacks_results and now - notes.setdefault("ended_at", now) < _LATE_RESULTS_SECONDS:
            self._change(finished=status.finished, notes=notes)
            self.problem = "waiting for the results of a batch that has ended"
        elif status.refusals:
            self._refused_whole(status)
        else:
            results = () if status.lacks_results and not status.files else self._api.results(status)
            was_outage = ResultRecorder(self._ledger, self.batch).record(status, results)
            is_unanswered = not (status.succeeded or status.was_cut_short)
            if is_unanswered and self._note_refusal(is_too_large=False) >= _MAX_REFUSALS and was_outage:
                self._pause(Fence.BATCH, f"batch: {_MAX_REFUSALS} batches in a row had only errors")
            self._change(state=BatchState.ENDED, notes={})

    def _refused_whole(self, status: BatchStatus) -> None:
        """The batch was created, and then failed before any request ran."""
        refusals = status.refusals
        error = ProviderError("", 400, text := next(iter(refusals.values())), {}, 400)
        if status.is_over_queue_limit:
            is_hopeless = self._note_refusal(is_too_large=True) >= _MAX_REFUSALS * 4 and self.batch.size == 1
            refusals = {None: text} if is_hopeless else {}
        elif provider_errors.classify_provider_error(error) == "credit":
            self._pause(Fence.CREDIT, Fence.CREDIT.value)
            refusals = {}
        elif (
            None in refusals
            or len(refusals) == self.batch.size > 1
            or "model" in " ".join(read_error(text).codes)
        ):
            self._pause(
                Fence.BATCH, f"batch: the provider refused a whole batch ({read_error(text).message[:500]})"
            )
            refusals = {}
        self._give_up(refusals)

    def _give_up(self, refusals: dict[int | None, str] | None = None) -> None:
        """End a batch that never ran. Its state changes first, so that a late creator finds it gone."""
        self._change(state=BatchState.ENDED, notes={})
        ResultRecorder(self._ledger, self.batch).return_all(refusals)

    def _clean_up(self) -> None:
        ResultRecorder(self._ledger, self.batch).return_all()  # A crash may have cut `_give_up` short.
        try:
            self._api.clean_up(self.batch.id, self.batch.provider_id)
        except ProviderError as error:
            if may_pass(error):
                raise
            if error.http_status not in NO_BATCH_API:
                logger.warning(
                    "The files of batch %s could not be deleted: %s", self.batch.provider_id, error
                )
        self._ledger.write(batch_rows.delete, self.batch).result()

    def _note_refusal(self, *, is_too_large: bool) -> int:
        return self._ledger.write(batches.note_refusal, self.batch, is_too_large=is_too_large).result()

    def _pause(self, fence: Fence, reason: str) -> None:
        self._ledger.write(batches.pause, self.batch.run_id, fence, reason).result()

    def _change(self, **fields: Any) -> None:
        if (changed := self._ledger.write(batch_rows.change, self.batch, **fields).result()) is None:
            raise Overtaken
        self.batch = changed
