"""Decides what a step's model requests mean for its outcome, its retries, and earlier steps' outcomes."""

import itertools
from collections.abc import Iterator, Sequence

from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._metering.exchange import Exchange
from papayya.durable._outcomes.inspectors import reply_problem
from papayya.durable._pacing.endpoints import Endpoint
from papayya.durable._records.call_notes import call_notes
from papayya.durable._records.transcript import StoredRequest
from papayya.durable.types import TaskEntry
from papayya.errors import CreditExhausted, NonRetriable, PapayyaError, ServiceUnavailable
from papayya.models import provider_errors
from papayya.models._protocols.readings import Reply

Fault = tuple[BaseException, Endpoint | None]


def bad_reply(meter: CallMeter, returned: Reply | None = None) -> str | None:
    """What is wrong with the response that the step returned, or else with one that it was seen to get.

    A bad reply does not count if a later request of the same ask made it good.
    """
    step = meter.step
    # A captured stream that its caller closed early must not be taken for an empty reply.
    problem = returned and not step.captured and reply_problem(returned, allow_empty=step.allow_empty)
    if problem or (step.part and step.kind == "llm"):  # An agent's model may have made any requests.
        return problem or None
    for number, exchange in enumerate(meter.ask):
        problem = exchange.reply and reply_problem(exchange.reply, allow_empty=step.allow_empty)
        if problem and not any(_makes_good(later, exchange.record) for later in _good(meter, number + 1)):
            return problem
    return None


def made_good(meter: CallMeter, setbacks: Sequence[TaskEntry]) -> list[str]:
    """The labels of those failed or degraded steps whose question this step has had answered."""
    good = list(_good(meter, 0)) if setbacks else []
    return [
        each.label for each in setbacks if any(_makes_good(e, call_notes(each).requests[-1]) for e in good)
    ]


def _good(meter: CallMeter, start: int) -> Iterator[Exchange]:
    answered = (each for each in meter.ask[start:] if each.reply and each.conversation)
    return (each for each in answered if each.reply and not reply_problem(each.reply, allow_empty=False))


def _makes_good(later: Exchange, earlier: StoredRequest | None) -> bool:
    """Whether a good reply answers an earlier request, which failed or got a bad one."""
    if earlier is None or (sent := later.conversation) is None or sent.system != earlier["system"]:
        return False
    if earlier.get("unanswered"):  # A library may add a complaint before it asks again.
        return earlier["asked"] in sent.prefixes[1:]
    # The very same request is a second sample, and the caller may well use both.
    return earlier["asked"] == sent.prefixes[-1] and earlier.get("body") != (later.fingerprint or "")[:12]


def provider_fault(meter: CallMeter, error: BaseException) -> BaseException:
    """The provider's error behind a step's exception, which a library may have wrapped beyond recognition."""
    behind = meter.ask[-1].error if meter.ask else None
    return (
        error
        if behind is None or provider_errors.status_of(error) or not isinstance(behind, Exception)
        else behind
    )


def passing_fault(meter: CallMeter, error: BaseException) -> Fault | None:
    """The provider's error behind a step's exception, with its endpoint, if that error may pass."""
    last = meter.ask[-1] if meter.ask else None
    if isinstance(error, NonRetriable | PapayyaError | CreditExhausted):
        return None
    if last is not None and isinstance(last.error, Exception):
        error = last.error
    elif (last is None or last.error is None) and (
        meter.step.kind != "llm" or (last and not meter.step.part)
    ):
        return None  # It has nothing to do with a model's request.
    status = provider_errors.status_of(error)
    is_passing = provider_errors.is_transient_status(status) if status else _is_fault(error)
    return (error, last.endpoint if last else None) if is_passing else None


def is_providers(meter: CallMeter, error: BaseException) -> bool:
    """Whether an ask failed because its model is down or refused, so that another model might answer."""
    has_failed = bool(meter.ask and meter.ask[-1].error)
    return has_failed or was_declined(meter) or _is_fault(error) or provider_errors.reports_no_credit(error)


def was_declined(meter: CallMeter) -> bool:
    """Whether the model of the latest ask, or a filter, declined to answer."""
    replies = meter.returned, meter.ask[-1].reply if meter.ask else None
    return any(reply.was_declined for reply in replies if reply)


def as_credit_error(meter: CallMeter, error: Exception) -> CreditExhausted | None:
    """The exception that pauses the item, if the step's error means that a provider has no credit left."""
    is_from_provider = meter.step.kind == "llm" or (meter.ask and meter.ask[-1].error)
    if not is_from_provider or isinstance(error, CreditExhausted) or came_from_reply(meter, error):
        return None
    if provider_errors.classify_provider_error(cause := provider_fault(meter, error)) != "credit":
        return None
    credit = CreditExhausted(provider_errors.explanation_of(cause))
    credit.__cause__ = error
    return credit


def came_from_reply(meter: CallMeter, error: BaseException) -> bool:
    """Whether the step raised because of what a model answered. Asking again would only pay again."""
    if not meter.ask or meter.ask[-1].reply is None or meter.ask[-1].error or _is_fault(error):
        return False
    is_invalid = any(isinstance(cause, ValueError) for cause in provider_errors.causes_of(error))
    return meter.ask[-1].is_generation and (meter.step.kind == "llm" or is_invalid or bool(bad_reply(meter)))


def library_retries(meter: CallMeter) -> int:
    """How often the step's own library has just sent a failing request again."""
    last = meter.ask[-1].fingerprint if meter.ask else None
    failed = itertools.takewhile(lambda each: each.error and each.fingerprint == last, reversed(meter.ask))
    return max(len(list(failed)) - 1, 0)


def _is_fault(error: BaseException) -> bool:
    is_unavailable = isinstance(error, ServiceUnavailable) or provider_errors.is_transport_error(error)
    return is_unavailable or provider_errors.status_of(error) is not None
