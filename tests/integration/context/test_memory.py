"""Memory, on both databases."""

import array
import asyncio
import json
import uuid
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from provider import chat, embeddings, error

import papayya
from papayya import Agent, Memory, UserError, db, guardrail
from papayya._ledger.open_databases import Database
from papayya.context._vectors import postgres_search
from papayya.context._vectors.collection import VectorCollection, record_change
from papayya.context._vectors.embedder import Embedder

ODD = "nul \0 lone \ud800 adjacent \ud83d\ude00"
NOW = {"retry-after": "0"}


class Friend(Agent):
    name, model, memory = "friend", "gpt-4o-mini", "auto"


@pytest.fixture
def ann():
    return f"ann-{uuid.uuid4().hex}"


def extracting(*facts, otherwise="Noted."):
    return lambda r: chat(
        json.dumps(facts) if "long-term notes" in r["messages"][0]["content"] else otherwise
    )


def test_scopes_are_strict_and_near_duplicates_are_one(each_here, model, ann):
    async def use(memory):
        ids = await asyncio.gather(
            *(memory.remember(text, user_id=ann) for text in ["Likes green tea", "likes green TEA!"] * 3)
        )
        odd = await memory.remember(ODD, user_id=ann, metadata={ODD: [ODD]})
        nobodys = await memory.remember("Likes green tea")
        assert len({*ids, odd, nobodys}) == 3
        tea, other = await memory.search("green tea", user_id=ann)
        assert (tea.id, tea.metadata, tea.distance) == (ids[0], None, pytest.approx(0.606, abs=0.001))
        assert (other.text, other.metadata) == (ODD, {ODD: [ODD]})
        assert [await memory.search("tea", user_id=each) for each in ("None", "", ann + "\0")] == [[]] * 3
        for user in (None, "bob", ann):
            assert len(await memory.search("tea", user_id=ann)) == 2
            await memory.forget(odd, user_id=user)
        assert await memory.search("green tea", user_id=ann) == [tea]
        assert [match.id for match in await memory.search("tea")] == [nobodys]
        await memory.forget(nobodys)

    asyncio.run(use(Memory()))


def test_an_agent_remembers_retrieves_and_is_charged_for_both(here, model, ann):
    model.respond = extracting("Ann likes green tea.")
    Friend().run_sync("I like green tea", session=db.session(ann, user_id=ann))
    run = (agent := Friend()).run_sync("Which tea?", user_id=ann)
    Friend().run_sync("Which tea?", user_id=f"not {ann}")

    [block, question], strangers = model.requests[2]["messages"], model.requests[4]["messages"]
    assert (block["role"], question["content"], len(strangers)) == ("system", "Which tea?", 1)
    assert block["content"].endswith("- Ann likes green tea.") and len(agent.history) == 2
    assert (run.usage.requests, run.usage.total_tokens) == (4, 2400)
    item = here.client.items.get(run.run_id)
    assert (item["tokens"], item["outcome"], item["cost_usd"]) == (2400, "ok", pytest.approx(0.000424))
    [root] = run.trace.walk()
    assert [(row.span.type, len(row.children)) for row in root.children] == [
        ("retrieval", 1),
        ("llm", 0),
        ("custom", 2),
    ]
    before = len(model.requests), len(model.embedded)
    assert Friend().run_sync("Which tea?", user_id=ann, run_id=run.run_id).output == "Noted."
    assert (len(model.requests), len(model.embedded)) == before


def test_an_outage_is_marked_and_passed_over_but_a_refused_key_ends_the_run(here, model, ann, caplog):
    model.respond, model.embed = extracting("A fact."), lambda request: error(503, headers=NOW)
    run = Friend().run_sync("Hi", user_id=ann)
    assert run.output == "Noted." and "goes on without" in caplog.text and len(model.embedded) == 6
    assert [span.name for span in run.trace.errors if span.type != "llm"] == ["memory", "remember"]

    model.embed = lambda request: error(401)
    assert "refused the key" in Friend().run_sync("Hi", user_id=ann).error
    model.embedded.clear()
    assert "tripwire" in Friend(guardrails=[guardrail(lambda text: True)]).run_sync("A card number").error
    assert model.embedded == []


def test_embeddings_have_their_own_address_and_are_steps_of_any_item(here, provider, monkeypatch, ann):
    with pytest.raises(UserError, match="OPENAI_API_KEY"):
        asyncio.run(Memory().search("tea"))
    monkeypatch.setenv("PAPAYYA_EMBEDDINGS_BASE_URL", provider.url)

    async def job():
        async with papayya.Papayya().item("job", run_id=ann):
            await Memory().remember("Likes tea", user_id=ann)

    asyncio.run(job())
    assert here.client.items.get(ann)["cost_usd"] == pytest.approx(0.000002)
    with pytest.raises(UserError, match="64 numbers, not 32"):
        asyncio.run(Memory(model="local", dimensions=32).remember("tea"))
    with pytest.raises(UserError, match="dimensions="):
        Memory(model="local")


def test_any_object_may_be_the_memory_and_a_slow_one_does_not_cost_the_answer(here, model, ann):
    class Own:
        async def search(self, query, *, user_id=None, k=5):
            return [SimpleNamespace(text=f"{user_id} asked {query}")]

        async def remember_from_conversation(self, conversation, *, user_id, model):
            seen.append(conversation)
            await asyncio.Event().wait()

    seen = []
    Friend(memory=None).run_sync("Warm up")
    assert Friend(memory=Own(), timeout=4).run_sync("Hi", user_id="ann", session=ann).output == "Hello."
    assert model.requests[1]["messages"][0]["content"].endswith("- ann asked Hi")
    assert seen == ["User: Hi\nAssistant: Hello."]


LARGE = "text-embedding-3-large"


def packed(text, dimensions):
    [row] = embeddings({"model": LARGE, "dimensions": dimensions, "input": [text]})["data"]
    return array.array("f", row["embedding"]).tobytes()


def store_memories(texts_by_user, dimensions):
    """Store many memories in one transaction, and give the last user's collection."""
    ledger, embedder = Database().opening().result(), Embedder(LARGE, dimensions)
    collections = [VectorCollection.of(ledger, ["memory", user], embedder) for user in texts_by_user]

    def insert(db):
        for collection, texts in zip(collections, texts_by_user.values(), strict=True):
            collection.create(db)
            collection.insert(db, [{"text": text, "embedding": packed(text, dimensions)} for text in texts])
            record_change(db, collection.id, len(texts))

    asyncio.run(collections[0].prepare())
    ledger.write(insert).result()
    return collections[-1]


@pytest.mark.parametrize(("database", "dimensions"), [("sqlite", 64), ("postgres", 64), ("postgres", 3072)])
def test_a_user_with_few_memories_among_many_gets_all_k(
    hosted_on, model, ann, monkeypatch, database, dimensions
):
    hosted_on(database)
    # Even the smallest collection goes through the index.
    monkeypatch.setattr(postgres_search, "SCANNED_UP_TO", 0)
    monkeypatch.setattr(postgres_search, "CANDIDATES", 10)
    model.embed = lambda request: embeddings({**request, "dimensions": dimensions})
    others = {f"{ann}-{user}": [f"tea w{n} x{n}" for n in range(user, 80, 20)] for user in range(20)}
    store_memories({**others, ann: [f"far{n} away{n}" for n in range(6)]}, dimensions)

    found = asyncio.run(Memory(model=LARGE, dimensions=dimensions).search("tea", user_id=ann))
    assert [match.text[:3] for match in found] == ["far"] * 5


@pytest.mark.parametrize(("dimensions", "kind"), [(64, "vector"), (3072, "halfvec")])
def test_postgres_keeps_vectors_exactly_and_searches_its_index(hosted_on, ann, monkeypatch, dimensions, kind):
    hosted_on("postgres")
    monkeypatch.setattr(postgres_search, "SCANNED_UP_TO", 0)
    collection = store_memories({ann: ["hot green tea", "black coffee"]}, dimensions)
    index = f"papayya_vectors_hnsw_{dimensions}"
    scans = sa.text(f"SELECT pg_stat_get_xact_numscans('{index}'::regclass)")

    def search(db):
        before = db.scalar(scans)
        [hit] = postgres_search.nearest(db, collection.id, packed("hot green tea", dimensions), 1)
        definition = db.scalar(sa.text(f"SELECT pg_get_indexdef('{index}'::regclass)"))
        return hit, db.scalar(scans) - before, definition

    hit, used, definition = collection.ledger.write(search).result()
    assert (hit.text, hit.distance, used) == ("hot green tea", 0, 1)
    assert definition.endswith(
        f"USING hnsw (((vector)::{kind}({dimensions})) {kind}_l2_ops) WHERE (dimensions = {dimensions})"
    )
