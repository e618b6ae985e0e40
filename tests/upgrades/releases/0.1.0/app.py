"""A program of this release. It must keep working as it is."""

import asyncio
import dataclasses
import datetime
import decimal
import sys
from pathlib import Path

from effects import did, wait_for

import papayya
from papayya import Agent, agent, step, tool


@dataclasses.dataclass
class Receipt:
    total: decimal.Decimal
    day: datetime.date
    lines: tuple


RECEIPT = Receipt(decimal.Decimal("1.10"), datetime.date(2026, 1, 2), (b"\0", {1: "é\ud83d"}))


def first(how: str) -> Receipt:
    did(f"first {how}")
    return RECEIPT


@step
def refuse():
    raise KeyError(did("refuse"))


@step
def last(how: str):
    if how in ("running", "quarantined"):
        did(f"waits {how}")
        wait_for("upgraded")
    return "" if how == "degraded" else did(f"last {how}")


@agent
def job(how: str) -> Receipt:
    assert step(first)(how) == RECEIPT
    if how == "caught":
        try:
            refuse()
        except KeyError:
            how = step(lambda: "running", label="recover")()
    if how == "sleeping":
        papayya.sleep(30)
    if how == "failed" and not Path("upgraded.open").exists():
        raise ValueError("It is too early.")
    last(how)
    return step(lambda: RECEIPT, label="finish")()


@tool(needs_approval=True)
def refund(order: int) -> str:
    return did(f"refunded {order}")


class Support(Agent):
    name, model, tools = "support", "gpt-4o-mini", [refund]


def by_hand(run_id, store):
    item = papayya.Papayya(store=store).item("by hand", run_id=run_id)
    assert item.step("first", first)(run_id) == RECEIPT
    return item


async def recall():
    return [match.text for match in await papayya.Memory().search("tea", user_id="ann")]


if __name__ == "__main__":
    handles = [by_hand("detached", None), by_hand("filed", papayya.durable.FileStore("checkpoints"))]
    if sys.argv[1] == "before":
        asyncio.run(papayya.Memory().remember("Ann likes tea.", user_id="ann"))
        Support().run_sync("Hello", session="chat")
        Path("state.json").write_text(Support().run_sync("Refund", session="chat").to_state().to_string())
    else:
        for handle in handles:
            handle.complete("done")
        assert asyncio.run(recall()) == ["Ann likes tea."]
        state = papayya.RunState.from_string(Support(), Path("state.json").read_text())
        state.approve(state.pending[0])
        assert Support().run_sync(state).output == "refunded 7"
        assert len(asyncio.run(papayya.db.session("chat").get_items())) == 6
