"""The billing provider's batch APIs: OpenAI's and Anthropic's, with the faults that users have reported.

Neither takes an idempotency key, results come in any order, and each key sees only its own batches.
"""

import datetime
import email.parser
import email.policy
import itertools
import json
import math
import random
import re
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

import billing_protocols

_ERROR_TYPES = {429: "rate_limit_error", 500: "api_error", 503: "api_error", 529: "overloaded_error"}


@dataclass
class Refuse(Exception):
    status: int
    message: str = "It went wrong."
    code: str | None = None

    @property
    def body(self):
        kind = "invalid_request_error" if self.status < 429 else "api_error"
        return {"type": "error", "error": {"message": self.message, "type": kind, "code": self.code}}


class Drop(Exception):
    """The connection is closed with no response."""


@dataclass(eq=False)
class Batch:
    id: str
    key: str
    path: str
    requests: dict
    """The bodies by `custom_id`."""
    created_at: float = field(default_factory=time.time)
    results: dict = field(default_factory=dict)
    """A response or a `Refuse`, by `custom_id`."""
    state: str = "in_progress"
    extra: dict = field(default_factory=dict)
    """More fields of OpenAI's batch object."""
    is_deleted: bool = False

    @property
    def is_open(self):
        return self.state in ("in_progress", "cancelling")

    @property
    def succeeded(self):
        return sum(not isinstance(each, Refuse) for each in self.results.values())


class Batches:
    def __init__(self, provider):
        self._provider, self._lock, self._numbers = provider, threading.RLock(), itertools.count(1)
        self.all, self.files = [], {}
        self.exists = True
        self.is_held = False
        """While this is set, a batch ends only through `finish`, or by being cancelled."""
        self.queue_limit = self.max_requests = math.inf
        """The most requests in open batches, and in one batch."""
        self.unready_files = self.late_results = 0
        """How many creations find their file missing, and how many looks find no output file yet."""
        self.spoil = lambda lines: lines
        """Changes the lines of a file of results."""
        self.on = lambda stage: None
        """It is called before the response to each stage is sent, and may raise `Drop` or `Refuse`."""

    @property
    def open(self):
        return [each for each in self.all if each.is_open]

    @property
    def sizes(self):
        return [len(each.requests) for each in self.all]

    @property
    def leftovers(self):
        """What a client should have deleted."""
        kept = [each.id for each in self.all if each.id.startswith("msgbatch") and not each.is_deleted]
        return [*self.files, *kept]

    def work(self, batch, count=None):
        """Answer so many more of the batch's requests."""
        with self._lock:
            for id in [id for id in batch.requests if id not in batch.results][:count]:
                try:
                    protocol = billing_protocols.BY_PATH[batch.path]
                    if refused := batch.requests[id].keys() & {
                        "stream",
                        "stream_options",
                        "speed",
                        "extra_body",
                    }:
                        raise Refuse(400, f"{refused.pop()}: Extra inputs are not permitted")
                    batch.results[id] = self._provider.answer(
                        protocol, batch.requests[id], {}, in_batch=True
                    )[1]
                except Refuse as refusal:
                    batch.results[id] = refusal

    def finish(self, batch, state="completed"):
        """End the batch. Unless it is `completed`, the requests that have no result never run."""
        with self._lock:
            self.work(batch, None if state == "completed" else 0)
            batch.state = state
            if batch.id.startswith("batch"):
                self._write_files(batch)

    def serve(self, method, url, headers, data):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        key = headers.get("x-api-key") or headers.get("authorization")
        if "/messages" in path and "anthropic-version" not in headers:
            raise Refuse(400, "anthropic-version: header is required")
        for pattern, stage, handler in self._routes() if self.exists else ():
            if found := re.fullmatch(pattern, f"{method} {path}"):
                if not key:
                    raise Refuse(401, "You did not provide an API key.")
                self.on(f"before {stage}")
                with self._lock:
                    response = handler(key, *found.groups(), query=query, headers=headers, data=data)
                self.on(stage)
                return response
        raise Refuse(404, "There is no such path.")

    def _routes(self):
        return [
            ("POST /v1/files", "upload", self._upload),
            ("GET /v1/files", "list files", self._list_files),
            ("GET /v1/files/([^/]+)/content", "download", lambda key, id, **_: self._file(key, id)["data"]),
            ("DELETE /v1/files/([^/]+)", "delete", self._delete_file),
            ("POST /v1/batches", "create", self._create_openai),
            ("POST /v1/messages/batches", "create", self._create_anthropic),
            ("GET /v1/(messages/)?batches", "list", self._list),
            ("GET /v1/(?:messages/)?batches/([^/]+)", "poll", self._poll),
            ("POST /v1/(?:messages/)?batches/([^/]+)/cancel", "cancel", self._cancel),
            ("GET /v1/messages/batches/([^/]+)/results", "download", self._results),
            ("DELETE /v1/messages/batches/([^/]+)", "delete", self._delete_batch),
        ]

    # Both providers

    def _find(self, key, id):
        for batch in self.all:
            if (batch.id, batch.key, batch.is_deleted) == (id, key, False):
                return batch
        raise Refuse(404, f"No batch found with id '{id}'.")

    def _list(self, key, is_anthropic, query, **_):
        own = [e for e in self.all[::-1] if e.key == key and not e.is_deleted]
        own = [each for each in own if each.id.startswith("msgbatch") == bool(is_anthropic)]
        return _page(list(map(self._shown, own)), query, "after_id" if is_anthropic else "after")

    def _poll(self, key, id, **_):
        batch = self._find(key, id)
        shown = self._shown(batch)
        if shown.get("output_file_id") and self.late_results:
            self.late_results -= 1
            shown["output_file_id"] = None
        return shown

    def _cancel(self, key, id, **_):
        if not (batch := self._find(key, id)).is_open:
            raise Refuse(409, "The batch has already ended.")
        batch.state = "cancelling"
        return {"id": id}

    def _shown(self, batch):
        if batch.state == "cancelling" or (batch.is_open and not self.is_held):
            self.finish(batch, "cancelled" if batch.state == "cancelling" else "completed")
        total, failed = len(batch.requests), len(batch.results) - batch.succeeded
        if batch.id.startswith("batch"):
            counts = {"total": total, "completed": batch.succeeded, "failed": failed}
            shown = {"status": batch.state, "created_at": int(batch.created_at), "request_counts": counts}
            return {"id": batch.id, "object": "batch", **shown, **batch.extra}
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        if batch.is_open:  # The other counts stay zero until it has ended.
            counts["processing"] = total
        else:
            unrun = "expired" if batch.state == "expired" else "canceled"
            counts |= {"succeeded": batch.succeeded, "errored": failed, unrun: total - len(batch.results)}
        return {
            "id": batch.id,
            "processing_status": "in_progress" if batch.is_open else "ended",
            "created_at": datetime.datetime.fromtimestamp(batch.created_at, datetime.UTC).isoformat(),
            "request_counts": counts,
            "results_url": None
            if batch.is_open
            else f"{self._provider.url}/v1/messages/batches/{batch.id}/results",
        }

    def _is_queue_full(self, size):
        return size + sum(len(each.requests) for each in self.open) > self.queue_limit

    def _as_file(self, lines):
        random.Random(1).shuffle(lines)
        return "".join(f"{line}\n" for line in self.spoil(list(map(json.dumps, lines)))).encode()

    # OpenAI

    def _add_file(self, key, name, data, purpose):
        id = f"file-{next(self._numbers)}"
        self.files[id] = {"key": key, "filename": name, "data": data, "purpose": purpose}
        return id

    def _file(self, key, id):
        if self.files.get(id, {}).get("key") != key:
            raise Refuse(404, f"No such File object: {id}")
        return self.files[id]

    def _upload(self, key, headers, data, **_):
        head = f"Content-Type: {headers['content-type']}\r\n\r\n".encode()
        form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + data)
        parts = {part.get_param("name", header="content-disposition"): part for part in form.iter_parts()}
        if parts["purpose"].get_payload() != "batch" or not parts["file"].get_filename().endswith(".jsonl"):
            raise Refuse(400, "Invalid file format for Batch API. Must be .jsonl")
        return {
            "id": self._add_file(
                key, parts["file"].get_filename(), parts["file"].get_payload(decode=True), "batch"
            )
        }

    def _list_files(self, key, query, **_):
        own = [(id, each) for id, each in self.files.items() if each["key"] == key]
        shown = [
            {"id": id, "filename": each["filename"]}
            for id, each in own
            if each["purpose"] == query["purpose"]
        ]
        return _page(shown[::-1], query, "after")

    def _delete_file(self, key, id, **_):
        self._file(key, id)
        del self.files[id]
        return {"id": id, "deleted": True}

    def _create_openai(self, key, data, **_):
        asked = json.loads(data)
        if self.unready_files:
            self.unready_files -= 1
            raise Refuse(
                400, f"Cannot find file {asked['input_file_id']}, or organization does not have access."
            )
        if asked["completion_window"] != "24h" or asked["endpoint"] not in billing_protocols.BY_PATH:
            raise Refuse(400, "Invalid value.")
        lines = list(map(json.loads, self._file(key, asked["input_file_id"])["data"].splitlines()))
        requests = {line["custom_id"]: line["body"] for line in lines}
        problems = {
            "token_limit_exceeded": self._is_queue_full(len(lines)),
            "too_many_tasks": len(lines) > 50_000,
            "duplicate_custom_id": len(requests) < len(lines),
            "url_mismatch": {(line["method"], line["url"]) for line in lines}
            != {("POST", asked["endpoint"])},
            "model_mismatch": len({body["model"] for body in requests.values()}) > 1,
        }
        errors = [
            {"code": code, "message": code, "line": None} for code, applies in problems.items() if applies
        ]
        for number, line in enumerate(lines, 1):
            if "malformed" in line["body"]:
                errors.append(
                    {"code": "invalid_request", "message": "This line is not valid.", "line": number}
                )
        extra = {name: asked.get(name) for name in ("input_file_id", "metadata")}
        self.all.append(
            batch := Batch(f"batch_{next(self._numbers)}", key, asked["endpoint"], requests, extra=extra)
        )
        if errors:  # Creating it succeeds all the same.
            batch.state, extra["errors"] = "failed", {"data": errors}
        return {"id": batch.id, "status": "validating"}

    def _write_files(self, batch):
        files = {"output": [], "error": []}
        for id in batch.requests:
            result, line = batch.results.get(id), {"id": f"batch_req_{id}", "custom_id": id, "error": None}
            if result is None:
                line |= {
                    "response": None,
                    "error": {"code": f"batch_{batch.state}", "message": "It never ran."},
                }
            elif isinstance(result, Refuse):
                line["response"] = {"status_code": result.status, "body": {"error": result.body["error"]}}
            else:
                line["response"] = {"status_code": 200, "body": result}
            files["output" if isinstance(result, dict) else "error"].append(line)
        for kind, lines in files.items():
            if lines:
                batch.extra[f"{kind}_file_id"] = self._add_file(
                    batch.key, kind, self._as_file(lines), "batch_output"
                )

    # Anthropic

    def _create_anthropic(self, key, data, **_):
        entries = json.loads(data)["requests"]
        requests = {each["custom_id"]: each["params"] for each in entries}
        if len(requests) < len(entries) or not all(
            re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", id) for id in requests
        ):
            raise Refuse(400, "custom_id: it must be unique, and match the pattern")
        for number, each in enumerate(entries):
            if "malformed" in each["params"]:
                raise Refuse(400, f"requests.{number}.params.malformed: Extra inputs are not permitted")
        if len(entries) > self.max_requests:
            raise Refuse(413, "The request is too large.", "request_too_large")
        if self._is_queue_full(len(entries)):
            raise Refuse(429, "This would exceed the number of requests that may be in the queue.")
        self.all.append(batch := Batch(f"msgbatch_{next(self._numbers)}", key, "/v1/messages", requests))
        return {"id": batch.id, "processing_status": "in_progress"}

    def _results(self, key, id, **_):
        if (batch := self._find(key, id)).is_open:
            raise Refuse(400, "The batch has not ended.")
        lines = []
        for name in batch.requests:
            result = {"type": "expired" if batch.state == "expired" else "canceled"}
            if isinstance(said := batch.results.get(name), Refuse):
                error = {
                    "type": _ERROR_TYPES.get(said.status, "invalid_request_error"),
                    "message": said.message,
                }
                result = {"type": "errored", "error": {"type": "error", "error": error}}
            elif said is not None:
                result = {
                    "type": "succeeded",
                    "message": {**said, "usage": {**said["usage"], "service_tier": "batch"}},
                }
            lines.append({"custom_id": name, "result": result})
        return self._as_file(lines)

    def _delete_batch(self, key, id, **_):
        if (batch := self._find(key, id)).is_open:
            raise Refuse(400, "A batch that has not ended cannot be deleted.")
        batch.is_deleted = True
        return {"id": id}


def _page(entries, query, cursor):
    ids = [each["id"] for each in entries]
    start = ids.index(query[cursor]) + 1 if cursor in query else 0
    end = start + int(query.get("limit", 20))
    return {"object": "list", "data": entries[start:end], "has_more": end < len(entries)}
