"""A program of this release. It must keep working as it is."""

import asyncio
import dataclasses
import datetime
import decimal
import os
import subprocess
import sys
from pathlib import Path

import openai
from effects import did, wait_for
from servers import until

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


@agent
def ask(text: str) -> str:
    # A request's address is part of its key, and the tests' provider has a new port each time.
    through_provider = openai.DefaultHttpxClient(proxy=os.environ["OPENAI_BASE_URL"])
    model = openai.OpenAI(base_url="http://model.invalid/v1", http_client=through_provider)
    messages = [{"role": "user", "content": text}]
    return model.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content


@agent
def batched(text: str) -> str:
    model, messages = openai.OpenAI(base_url=os.environ["BATCHES_URL"]), [{"role": "user", "content": text}]
    return model.chat.completions.create(model="gpt-5.5", messages=messages).choices[0].message.content


@step(needs_approval=True)
def ship(order: int) -> int:
    return order


@agent
def part(name: str) -> int:
    return ship(7) if name == "ship" else papayya.wait_for("paid") if name == "pay" else len(name)


@agent
def order(text: str) -> list:
    return [ask(text), *papayya.map(part, ["count", "pay", "ship"], concurrency=3, item_id=str)]


def by_hand(run_id, store):
    item = papayya.Papayya(store=store).item("by hand", run_id=run_id)
    assert item.step("first", first)(run_id) == RECEIPT
    return item


async def recall():
    return [match.text for match in await papayya.Memory().search("tea", user_id="ann")]


def is_order_at_rest():
    parts = {each["item_id"]: each for each in client.items.list(agent="part")}
    is_waiting = len(parts) == 3 and "paid" in (parts["pay"]["reason"] or "")
    return is_waiting and (parts["count"]["status"], parts["ship"]["status"]) == ("completed", "paused")


if __name__ == "__main__":
    client = papayya.Papayya()
    handles = [by_hand("detached", None), by_hand("filed", papayya.durable.FileStore("checkpoints"))]
    if sys.argv[1] == "before":
        asyncio.run(papayya.Memory().remember("Ann likes tea.", user_id="ann"))
        Support().run_sync("Hello", session="chat")
        Path("state.json").write_text(Support().run_sync("Refund", session="chat").to_state().to_string())
        papayya.map(ask, ["Hello", "Again"], run_id="asked")
        client.items.create("order", "Hello", item_id="order")
        until(is_order_at_rest)
    else:
        assert papayya.map(ask, ["Hello", "Again"], run_id="asked") == ["Hello."] * 2
        Path("rows.csv").write_text("text\nHello\nAgain\n")
        command = ["papayya", "run", "app.py:ask", "--file", "rows.csv", "--reuse", "asked"]
        subprocess.run([sys.executable, "-m", *command], check=True)
        client.items.send("pay", "paid", 20)
        client.items.approve("ship")
        until(lambda: client.items.get("order")["output"] == ["Hello.", 5, 20, 7])
        for handle in handles:
            handle.complete("done")
        assert asyncio.run(recall()) == ["Ann likes tea."]
        state = papayya.RunState.from_string(Support(), Path("state.json").read_text())
        state.approve(state.pending[0])
        assert Support().run_sync(state).output == "refunded 7"
        assert len(asyncio.run(papayya.db.session("chat").get_items())) == 6
