"""Knowledge, on both databases."""

import asyncio
import io
import logging
import os
import shutil
import threading
import uuid
from pathlib import Path

import pypdf
import pytest
from provider import calls, echo, embeddings, error, play
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from servers import until

from papayya import Agent, Knowledge, KnowledgeMatch, ServiceUnavailable, UserError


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


def found(knowledge, query="anything", k=1000):
    return {Path(match.source).name: match.text for match in asyncio.run(knowledge.search(query, k=k))[::-1]}


def pdf(text, password=None):
    writer, out, content = pypdf.PdfWriter(), io.BytesIO(), DecodedStreamObject()
    page = writer.add_blank_page(200, 200)
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    page[NameObject("/Resources")] = DictionaryObject(
        {NameObject("/Font"): DictionaryObject({NameObject("/F1"): font})}
    )
    content.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(out)
    return out.getvalue()


def test_it_reads_files_as_people_save_them_and_names_the_rest(each_here, make, folder, caplog):
    french, russian = "Le café coûte très cher à Genève.", "Возврат товара возможен в течение тридцати дней."
    files = {
        "bom.MD": ("\ufeffone\r\ntwo\rthree".encode(), "one\ntwo\nthree"),
        "notepad.txt": (french.encode("utf-16"), french),
        "bare.txt": (french.encode("utf-16-be"), french),
        "west.markdown": (french.encode("cp1252"), french),
        "deep/er/east.txt": (russian.encode("cp1251"), russian),
        "bare.csv": (b"Boots,49\nHat,10", "Boots,49\nHat,10"),
        "nul.txt": (b"one\0 and all the rest of it", "one\0 and all the rest of it"),
        "excel.csv": (
            'sep=;\r\nItem;Prix\r\n"Thé; vert";1,50\r\n'.encode("cp1252"),
            "Item: Thé; vert; Prix: 1,50",
        ),
        "tabs.csv": ("a\tb\n1\t\n\n3\t4\t5\n".encode("utf-16"), "a: 1\na: 3; b: 4; 5"),
        "open.csv": (b'a,b\n"1,2\n', 'a,b\n"1,2'),
        "manual.PDF": (pdf("Hold the button."), "Hold the button."),
        "no-copying.pdf": (pdf("Still readable.", password=""), "Still readable."),
    }
    bad = {
        "cut.pdf": pdf("x")[:60],
        "locked.pdf": pdf("x", "pw"),
        "scan.pdf": pdf(""),
        "word.txt": b"PK\x03\x04..",
        "noise.txt": bytes(range(32)) * 9,
    }
    ignored = {
        "blank.txt": b" \n",
        "._manual.pdf": b"junk",
        ".git/notes.md": b"hidden",
        "picture.png": b"png",
    }
    for name, data in {**{name: data for name, (data, _) in files.items()}, **bad, **ignored}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    os.mkfifo(folder / "pipe.txt")
    (folder / "dangling.md").symlink_to("nowhere")
    (folder / "deep" / "loop").symlink_to(folder)

    knowledge = make()
    assert found(knowledge) == {Path(name).name: text for name, (_, text) in files.items()}
    unreadable = {Path(path).name: why for path, why in knowledge.last_ingestion.unreadable.items()}
    assert unreadable.keys() == {*bad, "pipe.txt", "dangling.md"}
    assert "password" in unreadable["locked.pdf"] and "OCR" in unreadable["scan.pdf"]
    assert asyncio.run(knowledge.ingest()) == 0
    assert [caplog.text.count(f"{name}' is left out") for name in unreadable] == [1] * 7


def test_a_named_encoding_overrides_the_guess_and_has_the_files_read_again(here, make, folder, caplog):
    russian = "Возврат товара возможен в течение тридцати дней."
    (folder / "stray.txt").write_bytes(russian.encode() + b"\x92")
    (folder / "nul.txt").write_bytes(b"one\0 and the rest")

    assert russian not in found(make())["stray.txt"]
    assert "stray.txt is not UTF-8, and is read as" in caplog.text and caplog.text.count("encoding=") == 2
    assert found(make(encoding="UTF8")) == {"stray.txt": f"{russian}\ufffd", "nul.txt": "one\0 and the rest"}
    with pytest.raises(UserError, match="no encoding 'hex'"):
        make(encoding="hex")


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


def test_a_missing_or_empty_directory_warns(each_here, make, folder, model, caplog):
    assert [asyncio.run(make(each).ingest()) for each in (folder, folder / "none")] == [0, 0]
    assert found(make()) == {} and model.embedded == [] and caplog.text.count("There is no knowledge") == 2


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


def test_a_search_never_sees_a_corpus_half_replaced(each_project, model, monkeypatch):
    """The reader's own look at the folder is held back, as that of a large folder is."""
    folder, go = each_project.folder / "app" / "knowledge", threading.Event()
    folder.mkdir(parents=True)
    each_project.write("""
        from papayya.context._knowledge.folder_watcher import FolderWatcher
        knowledge = papayya.Knowledge(model="local", dimensions=64)
        print(asyncio.run(knowledge.ingest()))
        FolderWatcher.recent_scan = property(lambda folder: folder._files)
        for gate in sys.argv[1:]:
            did(gate), wait_for(gate)
            print(sorted({m.text[:3] for m in asyncio.run(knowledge.search("x", k=1000))}))
    """)

    def write(word):
        for n in range(300):
            (folder / f"{n}.md").write_text(f"{word} {n}")

    write("old")
    reader = each_project.start("app.py", "during", "after")
    each_project.wait_for("during")
    write("new")
    model.embed = lambda request: (len(request["input"]) != 44 or go.wait()) and embeddings(request)
    writers = [each_project.start("app.py") for _ in range(2)]
    until(lambda: len(model.embedded) == 4)
    each_project.open("during")
    each_project.wait_for("after")
    go.set()
    assert sorted(writer.finish() for writer in writers) == ["0\n", "300\n"]
    each_project.open("after")
    assert reader.finish() == "300\n['old']\n['new']\n"


def test_agents_share_one_ingest_which_is_on_the_bill(each_here, make, folder, model):
    class Guide(Agent):
        name, model = "guide", "gpt-4o-mini"

    (folder / "tea.md").write_text("Steep green tea for two minutes.")

    async def ask():
        return await asyncio.gather(*(Guide(knowledge=make()).run("Green tea?") for _ in range(4)))

    assert sorted(run.usage.requests for run in asyncio.run(ask())) == [2, 2, 2, 3]
    assert model.requests[0]["messages"][0]["content"].endswith("[tea.md]\nSteep green tea for two minutes.")


def test_the_model_may_search_the_default_directory(project, model):
    (project.folder / "app" / "knowledge").mkdir(parents=True)
    (project.folder / "app" / "knowledge" / "tea.md").write_text("Two minutes.")
    project.write(
        'class Guide(Agent):\n    name, model, knowledge = "guide", "gpt-4o-mini", "llm"', "guide.py"
    )
    model.respond = play(calls(("search_knowledge", {"query": "tea", "k": 1})), echo)
    assert project.cli("run", "guide.py", "Tea?").stdout == "[tea.md]\nTwo minutes.\n"


def test_a_store_of_the_users_own_is_refilled_from_what_was_embedded(here, make, folder, model):
    class Listed(list):
        stamped = None

        async def add(self, *, text, source, embedding):
            self.append(KnowledgeMatch(len(self), text, source, 0))

        async def search(self, *, embedding, k):
            return self[:k]

        async def reset(self):
            self.clear()

        async def stamp(self, version):
            self.stamped = version

        async def version(self):
            return self.stamped

    for name in "ab":
        (folder / f"{name}.md").write_text(name)
    knowledge = make(store=(store := Listed()))
    assert (asyncio.run(knowledge.ingest()), asyncio.run(make(store=store).ingest())) == (2, 0)
    (folder / "b.md").write_text("c")
    assert found(knowledge, "x") == {"a.md": "a", "b.md": "c"} and model.embedded == [
        ["a", "b"],
        ["c"],
        ["x"],
    ]


def test_a_chunk_that_the_model_refuses_is_cut_or_named_and_paid_for_once(here, make, folder, model, caplog):
    for name, text in {"a.md": "fine", "b.md": "poison", "c.md": "long " * 150, "d.md": "good"}.items():
        (folder / name).write_text(text)
    model.embed = lambda r: (
        error(400) if any(t == "poison" or len(t) > 400 for t in r["input"]) else embeddings(r)
    )
    assert found(make(), "x") == {"a.md": "fine", "c.md": ("long " * 150).strip(), "d.md": "good"}
    assert "b.md' is left out" in caplog.text
    model.embedded.clear()
    for name in "efg":
        (folder / f"{name}.md").write_text(name)
    assert asyncio.run(make().ingest()) == 3 and model.embedded == [["e", "f", "g"]]
