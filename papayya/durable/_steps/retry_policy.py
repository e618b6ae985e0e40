"""Decides whether a step is retried after a failed try, and when. Every backend uses these rules."""

import random

from papayya.errors import NonRetriable, PapayyaError, RunaError, ServiceUnavailable
from papayya.models import provider_errors

DEFAULT_RETRIES = 4
MAX_RETRY_AFTER_SECONDS = 3600


def retry_delay(error: BaseException, *, retried: int, retries: int | None) -> float | None:
    """Seconds to wait before the next try, or `None` if the step has failed for good.

    `retried` counts the retries so far. `retries` is the step's option, where `None` asks for the default.
    """
    if retried >= (DEFAULT_RETRIES if retries is None else retries):
        return None
    if isinstance(error, NonRetriable | PapayyaError) or provider_errors.reports_no_credit(error):
        return None
    if isinstance(error, RunaError) and not isinstance(error, ServiceUnavailable):
        return None
    if status := provider_errors.status_of(error):
        if not provider_errors.is_transient_status(status):
            return None
    elif retries is None and isinstance(error, provider_errors.PROGRAMMING_ERRORS):
        return None
    refusal = provider_errors.throttling_of(error)
    if refusal and (
        refusal.never_fits or (refusal.is_daily and (refusal.seconds or 0) > MAX_RETRY_AFTER_SECONDS)
    ):
        return None
    if (asked := provider_errors.retry_after(error)) is not None:
        return min(asked, MAX_RETRY_AFTER_SECONDS)
    return float(2 ** min(retried, 3) * random.uniform(0.8, 1.2))
