"""Memory's arguments, extraction and search tool."""

import asyncio
import base64
import struct
import uuid

import pytest
from provider import calls, echo, play

from papayya import Agent, Memory, MemoryMatch, ModelBehaviorError, UserError
from papayya.testing import ScriptedModel, offline


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


class Friend(Agent):
    name, model, memory = "friend", "gpt-4o-mini", "auto"


@pytest.fixture
def ann():
    return f"ann-{uuid.uuid4().hex}"


def test_the_model_may_search_for_itself(model, ann):
    asyncio.run(Memory().remember("Likes green tea", user_id=ann))
    model.respond = play(calls(("search_memory", {"query": "tea"})), echo)
    run = Friend(memory="llm").run_sync("Which?", user_id=ann)
    assert (run.output, run.usage.requests) == ("- Likes green tea", 3)
    assert Friend(memory="llm").run_sync("Which?", user_id="bob").output == "No memories were found."


@pytest.mark.parametrize(
    ("reply", "facts"),
    [('```json\n["Has a cat.", "Has a cat.", 3]\n```', ["Has a cat."]), ("Nothing [much].", []), ("", [])],
)
def test_extraction_reads_what_it_can_into_a_store_of_the_users_own(model, reply, facts, caplog):
    class Listed(list):
        async def add(self, *, user_id, text, embedding, metadata):
            self.append(MemoryMatch(len(self), text, metadata, len(embedding)))
            return len(self)

        async def search(self, *, user_id, embedding, k):
            return self[:k]

        delete = None

    memory = Memory(store=(store := Listed()))
    assert (
        asyncio.run(memory.remember_from_conversation("...", user_id="a", model=ScriptedModel(reply)))
        == facts
    )
    assert [(match.text, match.distance) for match in store] == [(fact, 1536) for fact in facts]
    assert ("Nothing was remembered" in caplog.text) == (not facts)


@pytest.mark.parametrize(
    ("misuse", "says"),
    [
        (lambda: Memory(model=" "), "model must be"),
        (lambda: Memory(dimensions=0), "dimensions must be a whole number from 1 to 16,000, not 0"),
        (lambda: Memory(dimensions=True), "dimensions must be"),
        (lambda: Memory(store=object()), "add, search, delete"),
        (lambda: asyncio.run(Memory().search("tea", k=1001)), "k must be a whole number from 0 to 1,000"),
        (lambda: asyncio.run(Memory().search("tea", user_id=7)), "user_id must be"),
        (lambda: asyncio.run(Memory().remember(" ")), "not blank"),
        (lambda: asyncio.run(Memory().forget("7")), "memory_id must be"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(misuse, says):
    with pytest.raises(UserError, match=says):
        misuse()


def test_an_embedding_may_come_in_base64_but_must_be_finite(model):
    def remember(embedding):
        model.embed = lambda request: {"data": [{"embedding": embedding}]}
        return asyncio.run(Memory(model="local", dimensions=2).remember("tea"))

    assert remember([0.6, 0.8]) == remember(base64.b64encode(struct.pack("<2f", 0.6, 0.8)).decode())
    with pytest.raises(ModelBehaviorError, match="infinity"):
        remember([1e39, 0])
