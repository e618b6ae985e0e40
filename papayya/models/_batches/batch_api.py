"""What the two providers' batch APIs have in common. Every method blocks.

No request is retried here. Creating a batch is not idempotent, so the caller decides what is safe.
"""

import abc
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

from papayya._redaction import credentials
from papayya.models._batches.addresses import BatchAddress
from papayya.models._protocols import error_bodies, event_stream
from papayya.models._protocols.fields import field as field_of
from papayya.models.provider_errors import ProviderError

_TIMEOUT_SECONDS = 120
_ERROR_CHARACTERS = 20_000


class BatchLimits(NamedTuple):
    """The most that one batch may have. Neither provider's limit on requests is ever reached."""

    size: int
    """In bytes, counting the bodies alone."""
    inputs: int
    """The most texts to embed."""


@dataclass(frozen=True, kw_only=True)
class BatchStatus:
    id: str
    has_ended: bool
    is_cancelling: bool = False
    was_cut_short: bool = False
    """It expired, or was cancelled."""
    succeeded: int | None = None
    """How many requests were answered, and so billed, if the provider says."""
    finished: int = 0
    files: tuple[str, ...] = ()
    """The ids of the files that have its results."""
    lacks_results: bool = False
    """It has ended, but its results cannot be fetched yet."""
    is_over_queue_limit: bool = False
    refusals: dict[int | None, str] = field(default_factory=dict)
    """If the provider refused the whole batch, an error body for each line to blame, or else for `None`."""


class BatchResult(NamedTuple):
    """What became of one request. With no `status`, the request never ran."""

    custom_id: str
    status: int | None = None
    body: Any = None


class Search(NamedTuple):
    """The result of looking for a batch whose creation may have succeeded."""

    found: str | None = None
    is_undecided: bool = False
    """A batch may be the one, but only its results can show that."""


class BatchApi(abc.ABC):
    """A connection to one address. Use it as a context manager."""

    limits: ClassVar[BatchLimits]
    uses_files: ClassVar[bool] = False

    def __init__(self, address: BatchAddress, headers: dict[str, str]) -> None:
        import httpx2

        credentials.hide_named(headers)
        self._address = address
        self._client = httpx2.Client(base_url=address.base_url, headers=headers, timeout=_TIMEOUT_SECONDS)

    def __enter__(self) -> "BatchApi":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @abc.abstractmethod
    def newest(self) -> dict[str, Any]:
        """A marker for the newest batch, or `{}`. Raises a 404 if the provider has no batch API."""

    @abc.abstractmethod
    def prepare(self, name: str, requests: Iterable[tuple[str, str]]) -> Callable[[], str]:
        """Do all that can be repeated, given each request's id and body. Returns what creates the batch.

        The ids must start with `name`.
        """

    @abc.abstractmethod
    def search(self, name: str, size: int, after: dict[str, Any]) -> Search:
        """Look for the batch among those that are newer than a marker."""

    @abc.abstractmethod
    def status(self, id: str) -> BatchStatus: ...

    @abc.abstractmethod
    def cancel(self, id: str) -> None: ...

    @abc.abstractmethod
    def results(self, status: BatchStatus) -> Iterator[BatchResult]:
        """Yield the results in any order. A line that cannot be read is left out."""

    @abc.abstractmethod
    def clean_up(self, name: str, id: str | None) -> None:
        """Delete what the provider holds of a batch that has ended, or that was never created."""

    def _request(self, method: str, path: str, **options: Any) -> Any:
        response = self._client.request(method, path, **options)
        self._raise_for(response)
        return event_stream.parse_json(response.content)

    def _delete(self, path: str) -> None:
        try:
            self._request("DELETE", path)
        except ProviderError as error:
            if error.status_code != 404:
                raise

    def _listed(self, path: str, cursor: str, **query: Any) -> Iterator[dict[str, Any]]:
        """Yield every entry of a list that comes in pages, newest first."""
        while True:
            page = self._request("GET", path, params=query)
            if not isinstance(entries := field_of(page, "data"), list):
                raise ProviderError(f"{self._address.base_url}{path} gave no list.", 404, "", {}, 200)
            yield from entries
            if not (entries and page.get("has_more")):
                return
            query[cursor] = entries[-1]["id"]

    def _lines(self, path: str) -> Iterator[dict[str, Any]]:
        """Download a file of JSON lines whole, so that a slow reader cannot break the connection."""
        with tempfile.TemporaryFile() as file:
            with self._client.stream("GET", path, follow_redirects=self._address.api == "openai") as response:
                self._raise_for(response)
                file.writelines(response.iter_bytes())
            file.seek(0)
            for line in map(event_stream.parse_json, file):
                if isinstance(field_of(line, "custom_id"), str):
                    yield line

    def _raise_for(self, response: Any) -> None:
        if not response.is_success:
            text = credentials.without_secrets(response.read().decode(errors="replace"))[:_ERROR_CHARACTERS]
            said = credentials.shorten(error_bodies.read_error(text).message or text, 500)
            message = f"{response.url.host} answered with code: {response.status_code}. {said}".strip()
            kept = {name: response.headers[name] for name in ("retry-after",) if name in response.headers}
            raise ProviderError(message, response.status_code, text, kept, response.status_code)


def written(parts: Iterable[str]) -> IO[bytes]:
    """A temporary file that holds this text, ready to be read."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(part.encode() for part in parts)
    file.seek(0)
    return file


def error_body(message: str, code: str | None = None) -> str:
    return json.dumps({"error": {"message": message, "type": "invalid_request_error", "code": code}})
