"""OpenAI's batch API, in which requests and results are files."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote

from papayya.models._batches.batch_api import (
    BatchApi,
    BatchLimits,
    BatchResult,
    BatchStatus,
    Search,
    error_body,
    written,
)
from papayya.models._protocols.error_bodies import read_error
from papayya.models._protocols.fields import count, field, items, label

_ENDED = ("completed", "failed", "expired", "cancelled")
_NEVER_RAN = ("batch_expired", "batch_cancelled")
_RECENT_FILES = 1000


class OpenAIBatches(BatchApi):
    limits = BatchLimits(size=190_000_000, inputs=50_000)
    uses_files = True

    def newest(self) -> dict[str, Any]:
        batch = next(self._listed("/batches", "after", limit=1), None)
        return {"created_at": batch["created_at"]} if batch else {}

    def prepare(self, name: str, requests: Iterable[tuple[str, str]]) -> Callable[[], str]:
        url = f"/v1{self._address.operation}"
        lines = (
            f'{{"custom_id":{json.dumps(id)},"method":"POST","url":"{url}","body":{body}}}\n'
            for id, body in requests
        )
        with written(lines) as file:
            upload = {"file": (_file_name(name), file, "application/jsonl")}
            file_id = self._request("POST", "/files", data={"purpose": "batch"}, files=upload)["id"]
        asked = {
            "input_file_id": file_id,
            "endpoint": url,
            "completion_window": "24h",
            "metadata": {"papayya": name},
        }
        return lambda: str(self._request("POST", "/batches", json=asked)["id"])

    def search(self, name: str, size: int, after: dict[str, Any]) -> Search:
        listed = self._listed("/batches", "after", limit=100)
        newer = itertools.takewhile(lambda each: each["created_at"] >= after.get("created_at", 0), listed)
        return Search(
            next((each["id"] for each in newer if field(each, "metadata", "papayya") == name), None)
        )

    def status(self, id: str) -> BatchStatus:
        batch = self._request("GET", f"/batches/{quote(id)}")
        state, output, errors = batch["status"], batch.get("output_file_id"), batch.get("error_file_id")
        succeeded, failed = (count(batch, "request_counts", name) for name in ("completed", "failed"))
        problems = items(batch, "errors", "data") if state == "failed" else []
        refusals = {
            count(each, "line"): error_body(label(each, "message") or "", label(each, "code"))
            for each in problems
        }
        if state == "failed" and not refusals:
            refusals = {None: error_body("The batch failed, and the provider did not say why.")}
        is_silent = state == "completed" and not (output or errors)
        return BatchStatus(
            id=id,
            has_ended=state in _ENDED,
            is_cancelling=state == "cancelling",
            was_cut_short=state in ("expired", "cancelled"),
            succeeded=succeeded,
            finished=(succeeded or 0) + (failed or 0),
            files=tuple(filter(None, (output, errors))),
            lacks_results=state != "failed" and (is_silent or bool(succeeded and not output)),
            is_over_queue_limit=any(label(each, "code") == "token_limit_exceeded" for each in problems),
            refusals=refusals,
        )

    def cancel(self, id: str) -> None:
        self._request("POST", f"/batches/{quote(id)}/cancel")

    def results(self, status: BatchStatus) -> Iterator[BatchResult]:
        for file in status.files:
            for line in self._lines(f"/files/{quote(file)}/content"):
                code, body = count(line, "response", "status_code"), field(line, "response", "body")
                if label(line, "error", "code") in _NEVER_RAN:
                    yield BatchResult(line["custom_id"])
                elif code is not None and body is not None:
                    yield BatchResult(line["custom_id"], code, body)
                elif line.get("error"):
                    error = {"error": line["error"]}
                    yield BatchResult(line["custom_id"], code or read_error(error).status or 500, error)

    def clean_up(self, name: str, id: str | None) -> None:
        if id is None:  # Its file may have been uploaded all the same, perhaps more than once.
            recent = itertools.islice(
                self._listed("/files", "after", purpose="batch", limit=100), _RECENT_FILES
            )
            files = [each["id"] for each in recent if each.get("filename") == _file_name(name)]
        else:
            batch = self._request("GET", f"/batches/{quote(id)}")
            files = [batch.get(f"{kind}_file_id") for kind in ("input", "output", "error")]
        for file in filter(None, files):
            self._delete(f"/files/{quote(file)}")


def _file_name(name: str) -> str:
    return f"papayya-{name}.jsonl"
