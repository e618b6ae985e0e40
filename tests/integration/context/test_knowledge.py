"""Knowledge, on both databases."""

import asyncio
import logging
import shutil
import uuid

import pytest
from knowledge_search import found
from provider import embeddings, error

from papayya import Agent, Knowledge, ServiceUnavailable


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def make(folder, model):
    """Tests share a database, where equal files share vectors. A model of the test's own keeps them apart."""
    name = f"model-{uuid.uuid4().hex}"
    return lambda directory=folder, **options: Knowledge(
        directory, **{"model": name, "dimensions": 64, **options}
    )


def test_only_what_has_changed_is_embedded_again(each_here, make, folder, model, tmp_path):
    text = "".join(f"{n:04} " for n in range(400))
    for name, content in {"long.md": text, "tea.md": "green tea", "old.md": "old news"}.items():
        (folder / name).write_text(content)
    assert (asyncio.run(make().ingest()), asyncio.run(make().ingest())) == (5, 0)
    assert model.embedded == [[text[:999], text[800:1799], text[1600:1999], "old news", "green tea"]]

    (folder / "tea.md").write_text("black tea")
    (folder / "old.md").unlink()
    (folder / "long.md").rename(folder / "moved.md")
    assert found(make(), "tea").keys() == {"tea.md", "moved.md"} and model.embedded[1:] == [
        ["black tea"],
        ["tea"],
    ]
    (folder / "tea.md").write_text("white tea")
    assert found(make(), "tea", k=1) == {"tea.md": "white tea"}

    shutil.copytree(folder, other := tmp_path / "other")
    (other / "extra.md").write_text("extra")
    assert len(found(make(other))) == 3 and len(found(make())) == 2 and model.embedded[-3] == ["extra"]
    assert asyncio.run(make(model=f"another-{uuid.uuid4()}").ingest()) == 4
    assert len(found(make())) == 2


def test_batches_fit_the_provider_show_progress_and_survive_a_failure(each_here, make, folder, model, caplog):
    caplog.set_level(logging.INFO, "papayya")
    (folder / "big.md").write_text("".join(f"{uuid.uuid4().hex:x<800}" for _ in range(600)))
    served = []

    def picky(request):
        if len(request["input"]) > 100:
            return error(400, "at most 100 requests can be in one batch")
        if is_down and len(served) >= 249:
            return error(503, headers={"retry-after": "0"})
        served.extend(request["input"])
        return embeddings(request)

    model.embed, is_down, knowledge = picky, True, make(model="text-embedding-3-small")
    with pytest.raises(ServiceUnavailable):
        asyncio.run(knowledge.ingest())
    is_down = False
    assert asyncio.run(knowledge.ingest()) == 600 - (kept := len(served) - knowledge.last_ingestion.chunks)
    assert (
        0 < kept < 600 == len(set(served)) == len(served) == len(asyncio.run(knowledge.search("x", k=1000)))
    )
    assert knowledge.last_ingestion.cost_usd == pytest.approx((600 - kept) * 100 * 0.02 / 1e6)
    assert f"{600 - kept} chunks" in caplog.text


def test_agents_share_one_ingest_which_is_on_the_bill(each_here, make, folder, model):
    class Guide(Agent):
        name, model = "guide", "gpt-4o-mini"

    (folder / "tea.md").write_text("Steep green tea for two minutes.")

    async def ask():
        return await asyncio.gather(*(Guide(knowledge=make()).run("Green tea?") for _ in range(4)))

    assert sorted(run.usage.requests for run in asyncio.run(ask())) == [2, 2, 2, 3]
    assert model.requests[0]["messages"][0]["content"].endswith("[tea.md]\nSteep green tea for two minutes.")


def test_a_chunk_and_its_path_may_hold_any_text(each_here, make, folder):
    (folder / "thé.txt").write_text(text := "Thé\0 \uffff0000")
    assert found(make()) == {"thé.txt": text}
