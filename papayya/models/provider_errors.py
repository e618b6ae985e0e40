"""Classifies providers' exceptions, to decide on retries and to give a failed item its error code."""

import email.utils
import json
import math
import re
import time
from typing import Literal

from papayya import errors
from papayya.errors import CreditExhausted, UserError, message_of
from papayya.models.reply_reader import field

_CREDIT_CODES = re.compile(
    r"insufficient_quota|insufficient_balance|billing_hard_limit_reached|billing_error|billing_not_active"
    r"|credit_balance_(too_low|exhausted)|_spend_limit_(exceeded|reached)",
    re.I,
)
_CREDIT_WORDS = re.compile(
    r"credit balance is too low|payment required|billing (hard )?limit|out of credits"
    r"|insufficient (credits?|balance|funds)",
    re.I,
)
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
        "provider_context": r"context.(length|window|size)|maximum context|token limit|prompt is too long",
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
# Anthropic reports an error in mid-stream under status 200, with only its type to go by.
_STATUS_BY_TYPE = {"overloaded_error": 529, "rate_limit_error": 429, "api_error": 500}
_NOT_CONNECTED = ("ConnectError", "ConnectTimeout", "ConnectionRefusedError", "gaierror")
_TRANSPORT_ERRORS = {"APIError", "BrokenReply", "TransportError", "SSLError"}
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


def classify_provider_error(exc: BaseException) -> Literal["credit", "transient", "permanent"]:
    """Classify an exception from a model provider's SDK, or from an HTTP library.

    Returns:
        `"credit"` if the account is out of credit. `"transient"` if another try may work, as after a timeout,
            a lost connection, or status 408, 409, 429 or 5xx. Otherwise `"permanent"`.
    """
    message = message_of(exc)[:_SCANNED_CHARACTERS]
    if reports_no_credit(exc) or _CREDIT_CODES.search(message) or _CREDIT_WORDS.search(message):
        return "credit"
    if status := status_of(exc):
        return "transient" if is_transient_status(status) else "permanent"
    return "transient" if _TRANSIENT_WORDS.search(f"{type(exc).__name__} {message}") else "permanent"


def reports_no_credit(exc: BaseException) -> bool:
    """Whether the error's type, status or structured code, not its wording, says the credit is gone."""
    body = field(exc, "body")
    sources = (exc, body, field(body, "error"), field(body, "error", "details"))
    codes = (field(source, name) for source in sources for name in ("code", "type", "error_code"))
    return (
        isinstance(exc, CreditExhausted)
        or status_of(exc) == 402
        or any(isinstance(code, str) and _CREDIT_CODES.search(code) for code in codes)
    )


def status_of(exc: BaseException) -> int | None:
    """The HTTP error status that an SDK's or HTTP library's exception carries."""
    for path in (["status_code"], ["status"], ["response", "status_code"], ["code"]):
        if isinstance(status := field(exc, *path), int) and 400 <= status < 600:
            return int(status)
    kind = field(exc, "type")
    return _STATUS_BY_TYPE.get(kind) if isinstance(kind, str) else None


def was_free(exc: BaseException) -> bool:
    """Whether a call that failed with this error cannot have been billed: it was refused, or never sent."""
    cause: BaseException | None = exc
    for _ in range(10):
        if cause is None:
            break
        unsent = isinstance(cause, CreditExhausted | UserError) or type(cause).__name__ in _NOT_CONNECTED
        if unsent or status_of(cause):
            return True
        cause = cause.__cause__
    return False


def is_transport_error(exc: BaseException) -> bool:
    """Whether the error came from the connection or from an SDK, and not from the caller's code."""
    has_known_name = any(cls.__name__ in _TRANSPORT_ERRORS for cls in type(exc).__mro__)
    return has_known_name or isinstance(exc, ConnectionError | TimeoutError)


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def retry_after(exc: BaseException) -> float | None:
    """The seconds that the response's `Retry-After` header asks for."""
    headers = field(exc, "response", "headers") or field(exc, "headers")
    if not hasattr(headers, "items"):
        return None
    values = {str(name).lower(): str(value) for name, value in headers.items()}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(values[name]) * unit
        except KeyError:
            continue
        except ValueError:
            if not (date := email.utils.parsedate_tz(values[name])):
                continue
            seconds = email.utils.mktime_tz(date) - time.time()
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    return None


def error_code_of(exc: BaseException | str) -> str:
    """The `error_code` of an item that failed with this exception or message."""
    message = (exc if isinstance(exc, str) else message_of(exc))[:_SCANNED_CHARACTERS]
    if not isinstance(exc, str):
        if code := _code_from_type(exc, message):
            return code
        message = f"{type(exc).__name__} {message}"
    return next((code for code, words in _CODE_WORDS.items() if words.search(message)), "logic_error")


def _code_from_type(exc: BaseException, message: str) -> str | None:
    """The error code that the exception's type or status shows, or `None` if its wording must decide."""
    if reports_no_credit(exc):
        return "provider_credit"
    if status := status_of(exc):
        if status < 500 and status != 429 and _CODE_WORDS["provider_context"].search(message):
            return "provider_context"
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
