"""Steps keep their function's signature, and a misspelt note is an error. Only mypy reads this file.

Each `type: ignore` marks a mistake. If mypy stopped reporting it, the unused comment would fail the check.
"""

from typing import assert_type

import papayya
from papayya.durable import Item, TaskEntry
from papayya.durable._records import entries
from papayya.durable._records.call_notes import CallNotes, call_notes


@papayya.step
def bare(url: str, *, depth: int = 1) -> bytes:
    return url.encode() * depth


@papayya.step("labelled", retries=2)
async def labelled(url: str) -> int:
    return len(url)


@papayya.llm(timeout=30)
def ask(prompt: str) -> dict[str, str]:
    return {"text": prompt}


def plain(count: int) -> str:
    return str(count)


async def steps(item: Item) -> None:
    assert_type(bare("a", depth=2), bytes)
    assert_type(await labelled("a"), int)
    assert_type(ask("a"), dict[str, str])
    assert_type(item.step(plain)(1), str)
    assert_type(item.step("label", plain, key=1)(count=1), str)
    assert_type(item.task("label")(plain)(1), str)
    assert_type(item.llm_step("label", plain)(1), str)
    bare(1)  # type: ignore[arg-type]
    ask(text="a")  # type: ignore[call-arg]
    item.step("label", plain)("1")  # type: ignore[arg-type]
    item.llm_step("label", plain, retry=1)  # type: ignore[call-arg]


def notes(entry: TaskEntry) -> None:
    assert_type(call_notes(entry).started, bool)
    _ = call_notes(entry).stated  # type: ignore[attr-defined]
    call_notes(entry).started = True  # type: ignore[misc]
    entries.amend(entry, CallNotes(pased=True))  # type: ignore[call-arg]
    entries.amend(entry, CallNotes(passed="yes"))  # type: ignore[arg-type]
