"""`map`, `iter`, the decorators and the client keep their types. mypy checks this file, and nothing runs it.

A line with `type: ignore` must be an error, since mypy reports an ignore that is not needed.
"""

from collections.abc import Iterator
from typing import Any, assert_type

import papayya


@papayya.trigger(name="orders", secret_env="ORDERS_SECRET")
@papayya.schedule("0 6 * * *")
@papayya.agent(budget_usd=1)
def count(text: str = "") -> int:
    return len(text)


@papayya.agent
async def shout(run: papayya.Item, text: str) -> str:
    return text.upper()


class Support(papayya.Agent):
    name = "support"


async def main(client: papayya.Papayya) -> None:
    assert_type(count("a"), int)
    assert_type(await shout("a"), str)
    count(1)  # type: ignore[arg-type]

    assert_type(papayya.map(count, ["a"], concurrency=2), list[int])
    assert_type(papayya.map(shout, ["a"]), list[str])
    assert_type(papayya.map(count, ["a"], on_error="continue"), list[int | Exception])
    assert_type(papayya.map(Support, ["a"]), list[Any])
    assert_type(await papayya.map.aio(count, ["a"]), list[int])
    assert_type(await papayya.map.aio(shout, ["a"], on_error="continue"), list[str | Exception])
    assert_type(papayya.iter([1.5], agent="each"), Iterator[float])

    assert_type(client.items.wait("id", timeout=1)["status"], str)
    assert_type(next(client.runs.results("id"))["cost_usd"], float | None)
    assert_type((await client.aio.triage.retry("p1", tenant="acme"))["count"], int)
    client.items.wait("id", timeout="1s")  # type: ignore[arg-type]
