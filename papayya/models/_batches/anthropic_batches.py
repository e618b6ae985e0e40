"""Anthropic's Message Batches API, in which a batch can carry no label."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

from papayya.models._batches.batch_api import BatchApi, BatchLimits, BatchResult, BatchStatus, Search, written
from papayya.models._protocols.fields import as_dict, count, field, label

_PATH = "/messages/batches"
_STATUS_BY_ERROR = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


class AnthropicBatches(BatchApi):
    limits = BatchLimits(size=245_000_000, inputs=0)

    def newest(self) -> dict[str, Any]:
        batch = next(self._listed(_PATH, "after_id", limit=1), None)
        return {"id": batch["id"], "created_at": _created_at(batch)} if batch else {}

    def prepare(self, name: str, requests: Iterable[tuple[str, str]]) -> Callable[[], str]:
        entries = (
            f'{"," if number else ""}{{"custom_id":{json.dumps(id)},"params":{body}}}'
            for number, (id, body) in enumerate(requests)
        )
        file = written(itertools.chain(['{"requests":['], entries, ["]}"]))

        def create() -> str:
            with file:
                batch = self._request(
                    "POST", _PATH, content=file, headers={"content-type": "application/json"}
                )
            return str(batch["id"])

        return create

    def search(self, name: str, size: int, after: dict[str, Any]) -> Search:
        def is_newer(batch: dict[str, Any]) -> bool:
            return bool(batch["id"] != after.get("id") and _created_at(batch) >= after.get("created_at", 0))

        is_undecided = False
        for batch in list(itertools.takewhile(is_newer, self._listed(_PATH, "after_id", limit=100))):
            if sum(as_dict(batch.get("request_counts")).values()) != size:
                continue
            if batch["processing_status"] != "ended":
                is_undecided = True
            elif any(each.custom_id.startswith(name) for each in self.results(_status_of(batch))):
                return Search(batch["id"])
        return Search(is_undecided=is_undecided)

    def status(self, id: str) -> BatchStatus:
        return _status_of(self._request("GET", f"{_PATH}/{quote(id)}"))

    def cancel(self, id: str) -> None:
        self._request("POST", f"{_PATH}/{quote(id)}/cancel")

    def results(self, status: BatchStatus) -> Iterator[BatchResult]:
        # `results_url` has this path too, but behind a gateway it names a host that the key is not meant for.
        for line in self._lines(f"{_PATH}/{quote(status.id)}/results"):
            kind, error = label(line, "result", "type"), field(line, "result", "error")
            if kind == "succeeded":
                yield BatchResult(line["custom_id"], 200, field(line, "result", "message"))
            elif kind == "errored":
                code = _STATUS_BY_ERROR.get(label(error, "error", "type") or "", 500)
                yield BatchResult(line["custom_id"], code, error)
            elif kind in ("canceled", "expired"):
                yield BatchResult(line["custom_id"])

    def clean_up(self, name: str, id: str | None) -> None:
        if id is not None:
            self._delete(f"{_PATH}/{quote(id)}")


def _created_at(batch: dict[str, Any]) -> float:
    return datetime.fromisoformat(batch["created_at"]).timestamp()


def _status_of(batch: dict[str, Any]) -> BatchStatus:
    state, counts = batch["processing_status"], as_dict(batch.get("request_counts"))
    return BatchStatus(
        id=batch["id"],
        has_ended=state == "ended",
        is_cancelling=state == "canceling",
        was_cut_short=bool(counts.get("canceled") or counts.get("expired")),
        succeeded=count(counts, "succeeded"),
        finished=sum(counts.values()) - counts.get("processing", 0),
        lacks_results=state == "ended" and not batch.get("results_url"),
    )
