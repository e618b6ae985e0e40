"""Classifies providers' errors, to decide on retries and to give a failed item its error code."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from papayya import errors
from papayya.errors import CreditExhausted, UserError, message_of
from papayya.models._limits.throttling import Throttling, asked_wait, read_throttling
from papayya.models._protocols.error_bodies import ErrorBody, read_error
from papayya.models._protocols.fields import field

_CREDIT_CODES = re.compile(
    r"insufficient_(quota|balance|credits?|funds)|billing_(hard_limit_reached|error|not_active)|arrearage"
    r"|credit_balance_(too_low|exhausted)|_spend_limit_(exceeded|reached)|exceeded_current_quota",
    re.I,
)
_CREDIT_WORDS = re.compile(
    r"credit balance is too low|payment required|billing (hard )?limit|out of credits|余额不足"
    r"|insufficient (credits?|balance|funds)|reached your specified [\w ]{0,20}usage limits?"
    r"|(used all|no) (available )?credits|credits (are|have been) (depleted|exhausted)|key limit exceeded"
    r"|(reached|exceeded) (its|your|the) [\w ]{0,20}spend(ing)? (limit|cap)|budget has been exceeded",
    re.I,
)
_THROTTLE_WORDS = re.compile(r"aliyun|alibabacloud|dashscope|allocated quota|throttling", re.I)
"""DashScope gives its limit on tokens per minute the code that OpenAI gives to an empty account."""
_CONTEXT_WORDS = re.compile(
    r"context.(length|window|size|limit)|maximum context|token limit|(prompt|input) is too long"
    r"|input token count.{0,30}exceeds|range of input length|maximum (prompt|model) length|too many tokens",
    re.I | re.S,
)
_AUTH_WORDS = re.compile(r"(invalid|incorrect).api.key|api.key.(invalid|not valid|expired)", re.I)
_TRANSIENT_WORDS = re.compile(
    r"timeout|timed out|connection|reset by peer|broken ?pipe|(?<![a-z])eof"
    r"|temporarily unavailable|service unavailable",
    re.I,
)
_CODE_WORDS = {
    code: re.compile(words, re.I | re.S)
    for code, words in {
        "provider_rate_limit": r"rate.?limit|\b429\b|too many requests",
        "provider_overloaded": r"overloaded|\b(529|503)\b|service unavailable",
        "provider_credit": r"insufficient.(credits?|balance|quota)|payment required|\b402\b|billing",
        "provider_auth": r"invalid.api.key|unauthorized|\b401\b|authentication",
        "provider_context": _CONTEXT_WORDS.pattern,
        "provider_bad_request": r"bad request|invalid.request|\b400\b",
        "provider_server": r"internal server error|\b(500|502)\b",
        "budget_exceeded": r"budget exceeded",
        "timeout": r"timeout|timed out|deadline exceeded",
        "tool_execution": r"tool.(call|execution|function).{0,200}(failed|error)",
        "tool_json": r"(malformed|invalid).{0,200}(json|tool arg)",
    }.items()
}
_CODE_BY_STATUS = {
    401: "provider_auth",
    403: "provider_auth",
    408: "timeout",
    429: "provider_rate_limit",
    503: "provider_overloaded",
    529: "provider_overloaded",
}
_NOT_SENT = (
    *("ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror", "PoolTimeout"),
    *("ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
)
_UNAVAILABLE = (502, 503, 521, 522, 523, 529)
_TRANSPORT_ERRORS = {"APIError", "BrokenReply", "ProviderError", "TransportError", "SSLError"}
"""Exception classes, given by name so that no SDK has to be imported to recognise them."""
_SCANNED_CHARACTERS = 4000

PROGRAMMING_ERRORS = (
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    NameError,
    ArithmeticError,
    AssertionError,
    ImportError,
    SyntaxError,
    NotImplementedError,
    RecursionError,
    StopIteration,
)
"""The exceptions that show a bug in the code that raised them, and not a fault in a service."""


class ProviderError(Exception):
    """An error that a provider answered a request with. It has the attributes of an SDK's exception."""

    def __init__(
        self, message: str, status_code: int | None, body: str, headers: dict[str, str], http_status: int
    ) -> None:
        super().__init__(message)
        self.http_status = http_status
        """It differs from `status_code` for an error that was reported under status 200."""
        self.status_code, self.body, self.headers = status_code, body, headers


def classify_provider_error(exc: BaseException) -> Literal["credit", "transient", "permanent"]:
    """Classify an exception from a model provider's SDK, or from an HTTP library.

    Returns:
        `"credit"` if the account is out of credit, or has reached a spending limit. `"transient"` if another
            try may work, as after a timeout, a lost connection, or status 408, 409, 429 or 5xx. Otherwise
            `"permanent"`.
    """
    # A body may quote the request, which the exception's message then repeats. Its own message does not.
    message = (_body_of(exc).message or message_of(exc))[:_SCANNED_CHARACTERS]
    has_credit_words = _CREDIT_CODES.search(message) or _CREDIT_WORDS.search(message)
    if reports_no_credit(exc) or (has_credit_words and not _is_throttle(exc)):
        return "credit"
    if status := status_of(exc):
        return "transient" if is_transient_status(status) else "permanent"
    return "transient" if _TRANSIENT_WORDS.search(f"{type(exc).__name__} {message}") else "permanent"


def reports_no_credit(exc: BaseException) -> bool:
    """Whether the error's type, status or structured code, not its wording, says the credit is gone."""
    own = (field(exc, name) for name in ("code", "type", "error_code"))
    codes = [code for code in (*own, *_body_of(exc).codes) if isinstance(code, str)]
    has_code = any(map(_CREDIT_CODES.search, codes)) and not _is_throttle(exc)
    return has_code or isinstance(exc, CreditExhausted) or status_of(exc) == 402


def exceeds_context(exc: BaseException) -> bool:
    """Whether the provider refused a request because it does not fit in the model's context window."""
    status = status_of(exc)
    if status in (None, 429) or isinstance(exc, CreditExhausted):
        return False
    return _CONTEXT_WORDS.search(_all_text(exc)) is not None


def explanation_of(exc: BaseException) -> str:
    """The error's message, with the provider's explanation if the SDK has left that out."""
    # Only an SDK's exception has a body that is a provider's. Any other library's may hold anything.
    is_sdks = any(cls.__name__ == "APIError" for cls in type(exc).__mro__)
    message, explanation = message_of(exc), _body_of(exc).message[:1000] if is_sdks else ""
    is_included = explanation in message or repr(explanation)[1:-1] in message
    return message if is_included else f"{message} - {explanation}"


def status_of(exc: BaseException) -> int | None:
    """The HTTP error status that an SDK's or HTTP library's exception carries."""
    for path in (["status_code"], ["status"], ["response", "status_code"], ["code"]):
        if isinstance(status := field(exc, *path), int) and 400 <= status < 600:
            return int(status)
    # An error in the middle of a stream comes under status 200.
    return _body_of(exc).status or read_error({"type": field(exc, "type")}).status


def _body_of(exc: BaseException) -> ErrorBody:
    """What the response said. SDKs keep only the part of a body that has the shape that they expect."""
    for path in (["response", "text"], ["body"], ["details"]):
        if (body := field(exc, *path)) and isinstance(body, str | dict | list):
            return read_error(body)
    return ErrorBody()


def _all_text(exc: BaseException) -> str:
    body = _body_of(exc)
    return " ".join([*body.codes, (body.message or message_of(exc))[:_SCANNED_CHARACTERS]])


def _is_throttle(exc: BaseException) -> bool:
    host = field(exc, "request", "url", "host") or ""
    return status_of(exc) == 429 and _THROTTLE_WORDS.search(f"{host} {_all_text(exc)}") is not None


def causes_of(exc: BaseException) -> Iterator[BaseException]:
    """The exception, and then the ones that it was explicitly raised from."""
    cause: BaseException | None = exc
    for _ in range(10):
        if cause is not None:
            yield cause
            cause = cause.__cause__


def was_free(exc: BaseException) -> bool:
    """Whether a call that failed with this error cannot have been billed: it was refused, or never sent."""
    return any(
        isinstance(cause, CreditExhausted | UserError)
        or type(cause).__name__ in _NOT_SENT
        or status_of(cause)
        for cause in causes_of(exc)
    )


def is_transport_error(exc: BaseException) -> bool:
    """Whether the error came from the connection or from an SDK, and not from the caller's code."""
    has_known_name = any(cls.__name__ in _TRANSPORT_ERRORS for cls in type(exc).__mro__)
    return has_known_name or isinstance(exc, ConnectionError | TimeoutError)


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def retry_after(exc: BaseException) -> float | None:
    """The seconds that the response asks to wait, in its `Retry-After` header or in its body."""
    return asked_wait(*_response_of(exc))


def throttling_of(exc: BaseException) -> Throttling | None:
    """What the error says about a rate limit, or `None` if it is about something else, such as credit."""
    if status_of(exc) != 429 or classify_provider_error(exc) == "credit":
        return None
    return read_throttling(*_response_of(exc))


def is_unavailable(exc: BaseException) -> bool:
    """Whether the provider cannot be reached, or says that it is overloaded. No request can cause that."""
    return any(status_of(each) in _UNAVAILABLE or type(each).__name__ in _NOT_SENT for each in causes_of(exc))


def _response_of(exc: BaseException) -> tuple[dict[str, str], str]:
    """The headers, with their names in lower case, and the text of the response behind an error."""
    headers = field(exc, "response", "headers") or field(exc, "headers")
    pairs = headers.items() if hasattr(headers, "items") else ()
    body = field(exc, "response", "text") or field(exc, "body") or field(exc, "details")
    text = str(body or message_of(exc)) if status_of(exc) == 429 else ""
    return {str(name).lower(): str(value) for name, value in pairs}, text


def error_code_of(exc: BaseException | str) -> str:
    """The `error_code` of an item that failed with this exception or message."""
    message = (exc if isinstance(exc, str) else message_of(exc))[:_SCANNED_CHARACTERS]
    if not isinstance(exc, str):
        if code := _code_from_type(exc):
            return code
        message = f"{type(exc).__name__} {message}"
    return next((code for code, words in _CODE_WORDS.items() if words.search(message)), "logic_error")


def _code_from_type(exc: BaseException) -> str | None:
    """The error code that the exception's type or status shows, or `None` if its wording must decide."""
    exc = next(filter(status_of, causes_of(exc)), exc)  # A library may have wrapped the SDK's exception.
    status = status_of(exc)
    if reports_no_credit(exc) or (status and classify_provider_error(exc) == "credit"):
        return "provider_credit"
    if status:
        if exceeds_context(exc):
            return "provider_context"
        if status == 400 and _AUTH_WORDS.search(_all_text(exc)):  # Gemini and xAI refuse a key with a 400.
            return "provider_auth"
        return _CODE_BY_STATUS.get(status, "provider_server" if status >= 500 else "provider_bad_request")
    # OpenAI's SDK and Anthropic's both use this class name.
    if type(exc).__name__ == "APIConnectionError" or isinstance(exc, errors.ServiceUnavailable):
        return "provider_server"
    if isinstance(exc, errors.StepLimitExceeded | errors.MaxTurnsExceeded | errors.MaxTokensExceeded):
        return "budget_exceeded"
    if isinstance(exc, TimeoutError):
        return "timeout"
    if isinstance(exc, json.JSONDecodeError):
        return "tool_json"
    # A KeyError about "billing" is a bug, whatever it says. People raise a bare ValueError for
    # anything, so that one is still judged by its wording.
    return "logic_error" if isinstance(exc, PROGRAMMING_ERRORS) and type(exc) is not ValueError else None
