"""The limits on each tenant, for items that their caller hosts."""

import time
import uuid

import papayya


def test_callers_wait_for_their_tenants_limits(client):
    inside, most = [], []

    @papayya.agent(str(uuid.uuid4()), concurrency_per_key=2, rate_limit="4/sec")
    def job(n):
        inside.append(n)
        most.append(len(inside))
        time.sleep(0.1)
        inside.remove(n)

    started = time.monotonic()
    papayya.map(job, range(9), concurrency=9)
    assert max(most) <= 2 and time.monotonic() - started >= 2
