"""Records an exception so that a later attempt can raise it again, and traces exceptions to their steps."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic_core

from papayya._serialization import values
from papayya._serialization.class_lookup import find_class, name_of
from papayya.errors import message_of
from papayya.models.provider_errors import error_code_of, explanation_of

_STEPS = "_papayya_steps"


@dataclass(frozen=True)
class Failure:
    """Why an item failed."""

    error: str
    code: str
    traceback: str | None = None
    root_cause: tuple[str, str] | None = None
    """If a model's bad reply led to the failure, that step's numbered label and what was wrong."""
    exception: dict[str, Any] | None = None
    """What `encode_exception` made of it."""

    @classmethod
    def of(cls, error: object) -> "Failure":
        """The failure for an exception, a message or `None`."""
        if isinstance(error, BaseException):
            trace = "".join(traceback.format_exception(error))
            record = encode_exception(error) if isinstance(error, Exception) else None
            return cls(describe(error), error_code_of(error), trace, exception=record)
        text = "failed with no error given" if error is None else str(error)
        return cls(text, error_code_of(text))


def describe(error: BaseException) -> str:
    """The exception as `Type: message`."""
    message = explanation_of(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def blame(error: BaseException, item: str, step: str) -> None:
    """Note on an exception which step it ended.

    The step does not keep the exception instead, because that would keep its frames alive.
    """
    vars(error)[_STEPS] = [*vars(error).get(_STEPS, ()), (item, step)]


def blamed_steps(error: BaseException | None, item: str) -> set[str]:
    """The numbered labels of the item's steps that ended with this exception, or with one of its causes."""
    blamed = (pair for cause in _causes(error, set()) for pair in vars(cause).get(_STEPS, ()))
    return {step for owner, step in blamed if owner == item}


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *members):
            yield from _causes(cause, seen)


def encode_exception(error: BaseException) -> dict[str, Any]:
    """The exception's classes, message, and those of its arguments and attributes that can be encoded."""
    args = error.args
    if isinstance(error, OSError) and error.filename is not None:
        args = (error.errno, error.strerror, error.filename, None, error.filename2)
    record = values.encodable_parts({"args": args})
    if isinstance(error, pydantic_core.ValidationError):
        record["title"] = error.title
        record["problems"] = [values.encodable_parts(dict(problem)) for problem in error.errors()]
    record["classes"] = [name_of(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)]
    record["message"] = values.encode(str.__str__(message_of(error)))
    record["attributes"] = values.encodable_parts({k: v for k, v in vars(error).items() if k != _STEPS})
    if isinstance(error, ExceptionGroup):
        record["args"] = values.encode((error.message,))
        record["members"] = [encode_exception(member) for member in error.exceptions]
    return record


def decode_exception(record: dict[str, Any]) -> Exception:
    """The recorded exception, as its own class or else the nearest base class that is imported."""
    message = values.decode(record["message"])
    for name in record["classes"]:
        cls = find_class(name)
        if cls is not None and issubclass(cls, Exception):
            try:
                return _rebuild(cls, record, message)
            except Exception:  # The class has changed since; one of its bases will do.
                continue
    return Exception(message)


def _rebuild(cls: type[Exception], record: dict[str, Any], message: str) -> Exception:
    if issubclass(cls, pydantic_core.ValidationError):
        problems = [_problem(parts) for parts in values.decode(record["problems"])]
        return cls.from_exception_data(record["title"], problems)
    args = values.decode(record["args"]) if "args" in record else (message,)
    if issubclass(cls, ExceptionGroup):
        args = (*args, [decode_exception(member) for member in record["members"]])
    # A subclass's constructor may take anything, so only the built-in part of it runs.
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    vars(error).update(values.decode(record["attributes"]))
    return error


def _problem(parts: dict[str, Any]) -> pydantic_core.InitErrorDetails:
    """One error of a stored `ValidationError`. A type that Pydantic does not know becomes a custom error."""
    problem = pydantic_core.InitErrorDetails(type=parts["type"], loc=parts["loc"], input=parts.get("input"))
    try:
        pydantic_core.PydanticKnownError(parts["type"], parts.get("ctx"))
    except (KeyError, TypeError):
        problem["type"] = pydantic_core.PydanticCustomError(parts["type"], parts["msg"])
    else:
        if parts.get("ctx"):
            problem["ctx"] = parts["ctx"]
    return problem
