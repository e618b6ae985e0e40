"""Memory and knowledge with a real embedding model, on both databases."""

import asyncio
from pathlib import Path

import pytest

from papayya import Agent, Knowledge, Memory
from papayya.context._vectors import postgres_search

pytestmark = pytest.mark.live

MODEL = {"model": "all-MiniLM-L6-v2", "dimensions": 384}
FACTS = {
    "Which foods could make me ill?": "Has a severe peanut allergy.",
    "What pet do I own?": "Lives with a golden retriever called Biscuit.",
    "How do I earn a living?": "Works as a nurse in a children's hospital.",
    "What instrument can I play?": "Has practised the cello since the age of six.",
    "Where is my home?": "Moved to a flat in Lisbon last spring.",
}
PAGES = {
    "Can I get my money back?": ("refunds.md", "Purchases are reimbursed in full within thirty days."),
    "When will my parcel arrive?": ("shipping.txt", "Delivery takes three to five working days by courier."),
    "I cannot log in": ("account.md", "To reset a forgotten password, use the link on the sign-in page."),
}


@pytest.fixture(autouse=True)
def minilm(model):
    from minilm import MiniLM

    model.embed = MiniLM().answer


def test_a_paraphrase_finds_the_right_memory_and_only_its_own_users(each_here, monkeypatch):
    memory = Memory(**MODEL)

    async def use():
        for fact in FACTS.values():
            await memory.remember(fact, user_id="ann")
        # Other users have the very questions on record, many times over.
        for user in range(440):
            await asyncio.gather(*(memory.remember(f"{each} ({user})", user_id=str(user)) for each in FACTS))
        for limit in (postgres_search.SCANNED_UP_TO, 0):
            monkeypatch.setattr(postgres_search, "SCANNED_UP_TO", limit)
            for question, fact in FACTS.items():
                found = [match.text for match in await memory.search(question, user_id="ann")]
                assert found[0] == fact and sorted(found) == sorted(FACTS.values())

    asyncio.run(use())


def test_a_paraphrase_finds_the_right_passage(each_here, model, tmp_path):
    class Guide(Agent):
        name, model, knowledge = "guide", "gpt-4o-mini", Knowledge(tmp_path, **MODEL)

    for name, text in PAGES.values():
        (tmp_path / name).write_text(text)
    for question, (name, text) in PAGES.items():
        [match] = asyncio.run(Guide.knowledge.search(question, k=1))
        assert Path(match.source).name == name and Guide().run_sync(question).status == "completed"
        assert model.requests[-1]["messages"][0]["content"].split("\n\n")[1] == f"[{name}]\n{text}"
