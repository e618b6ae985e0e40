"""How an activity's expected failures appear in Temporal."""

import asyncio
from types import SimpleNamespace

import pytest
from temporalio.exceptions import ApplicationError

from papayya._ledger.ledger import LedgerUnavailable
from papayya.activities.expected_errors import OutageInterceptor
from papayya.errors import UnknownItem


@pytest.mark.parametrize(
    ("error", "name"), [(UnknownItem("a"), "PapayyaAPIError"), (LedgerUnavailable("x"), "LedgerUnavailable")]
)
def test_a_failure_keeps_the_type_that_earlier_histories_have(error, name):
    async def fail(input):
        raise error

    inbound = OutageInterceptor().intercept_activity(SimpleNamespace(execute_activity=fail))
    with pytest.raises(ApplicationError) as raised:
        asyncio.run(inbound.execute_activity(None))
    assert raised.value.type == name
