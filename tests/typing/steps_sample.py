"""Steps keep their functions' types. mypy checks this file, and nothing runs it.

A line with `type: ignore` must be an error, since mypy reports an ignore that is not needed.
"""

from typing import assert_type

import papayya


@papayya.step
def count_words(text: str) -> int:
    return len(text.split())


@papayya.llm(retries=2)
async def summarise(text: str, *, words: int = 20) -> str:
    return text[:words]


async def main() -> None:
    assert_type(count_words("two words"), int)
    assert_type(await summarise("text", words=5), str)
    count_words(7)  # type: ignore[arg-type]
    await summarise("text", length=5)  # type: ignore[call-arg]

    with papayya.Papayya().item("job") as item:
        assert_type(item.step("count", count_words)("text"), int)
