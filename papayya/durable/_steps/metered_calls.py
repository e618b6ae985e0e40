"""Makes the model calls that papayya needs for itself, such as to embed text or to judge an answer.

Each call becomes a step of the active `Agent` run or item, so it is recorded, priced and fenced.
"""

import asyncio
import contextvars
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from papayya import errors
from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.threads import set_within
from papayya.durable import active_context
from papayya.durable._attempt.attempt import ItemAttempt
from papayya.durable._steps import step_runner
from papayya.durable._steps.retry_policy import retry_delay
from papayya.durable._steps.step_call import Step
from papayya.durable._steps.waiter import run_async
from papayya.models import provider_errors
from papayya.models._protocols.fields import field
from papayya.models._wire.stream_assembly import as_completion, as_response
from papayya.models.interface import TRY_SECONDS, Model, ModelRequest, ModelResponse, settings_identity
from papayya.models.providers import NamedModel, check_model_name, name_of

RETRIES = 2

ModelCall = Callable[[], Awaitable[dict[str, Any]]]
"""One try. Its result has a chat completion's `model` and `usage`, and anything else to be recorded."""


@dataclass(frozen=True)
class Meter:
    """Records metered calls as steps of the `Agent` run that is in progress."""

    attempt: ItemAttempt
    make: Callable[[str, object, str, ModelCall], Awaitable[dict[str, Any]]]
    """Runs the step, given its label, the model, the request's key and the call."""


meter: contextvars.ContextVar[Meter | None] = contextvars.ContextVar("papayya_meter", default=None)
is_unrepeatable_request = contextvars.ContextVar("papayya_unrepeatable_request", default=False)
"""True during a call that a later attempt would not recognise, and that therefore cannot wait for a batch."""


async def call_metered(label: str, model: object, asked: Any, call: ModelCall) -> dict[str, Any]:
    """Make a model call with retries, as a step if an item is active.

    `asked` identifies the request, so that a resume finds its record. With `None` the call is always made.
    """
    key = uuid.uuid4().hex if asked is None else digests.digest([name_of(model), asked])

    async def try_once() -> dict[str, Any]:
        seconds = None if active_context.current() else TRY_SECONDS  # A step has its own timeout.
        try:
            async with asyncio.timeout(seconds):
                with set_within(is_unrepeatable_request, asked is None):
                    return await call()
        except Exception as error:
            if provider_errors.classify_provider_error(error) == "credit":
                raise errors.CreditExhausted(
                    credentials.shorten(provider_errors.explanation_of(error), 1500)
                ) from None
            if (named := as_run_error(error, model)) is None or named is error:
                raise
            raise named from None  # The original error may quote an API key.

    frame, own = active_context.current(), meter.get()
    if frame is not None and own is not None and own.attempt is frame.attempt:
        return await own.make(label, model, key, try_once)
    if frame is not None and frame.item is not None:
        step = Step(
            label=label,
            fn=try_once,
            kind="llm",
            key=key,
            retries=RETRIES,
            has_own_retries=False,
            timeout=TRY_SECONDS,
            internal=True,
            snapshot=False,
            returns_reply=True,
        )
        return dict(await run_async(partial(step_runner.execute, frame.item, step, (), {})))
    retried = 0
    while True:
        try:
            return await try_once()
        except Exception as error:
            if (delay := retry_delay(error, retried=retried, retries=RETRIES)) is None:
                raise
        await asyncio.sleep(delay)
        retried += 1


class MeteredModel:
    """Wraps a model so that each of its calls goes through `call_metered`, with this label."""

    def __init__(self, model: str | Model, label: str) -> None:
        if isinstance(model, str):
            check_model_name(model)
            model = NamedModel(model)
        elif isinstance(model, type) or not isinstance(model, Model):
            raise errors.UserError(f"A model is a name, or an object with get_response, not {model!r}.")
        self._inner: Model = model._inner if isinstance(model, MeteredModel) else model
        self._label, self.model = label, name_of(self._inner)

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        async def call() -> dict[str, Any]:
            return as_completion(await self._inner.get_response(request), self.model)

        asked = {**asdict(request), "model_settings": settings_identity(request.model_settings)}
        return as_response(await call_metered(self._label, self._inner, asked, call))


def as_run_error(error: Exception, asked: object) -> errors.RunaError | None:
    """Translate a provider's error into the `RunaError` that a run reports, or `None` for any other error."""
    if isinstance(error, errors.RunaError):
        return error
    model = name_of(asked)
    credentials.hide(field(asked, "_client", "api_key"))
    status = provider_errors.status_of(error)
    text = credentials.shorten(provider_errors.explanation_of(error), 1500) or type(error).__name__
    named: errors.RunaError
    if field(error, "code") == "tool_use_failed":  # Groq rejects its model's bad call. A retry may work.
        return errors.ServiceUnavailable(
            f"The model {model} wrote a tool call that its provider refused: {text}"
        )
    if status in (401, 403):
        named = errors.UserError(
            f"The provider of {model} refused the key ({status}). Check the key and its rights. {text}"
        )
    elif status is not None and not provider_errors.is_transient_status(status):
        named = errors.ModelBehaviorError(f"The provider of {model} refused the request ({status}): {text}")
    elif status is not None or provider_errors.is_transport_error(error):
        named = errors.ServiceUnavailable(f"The model {model} is unavailable: {text}")
    else:
        return None
    seconds = provider_errors.retry_after(error)
    vars(named).update(status_code=status, headers=None if seconds is None else {"retry-after": str(seconds)})
    return named
