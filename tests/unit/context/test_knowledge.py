"""The files that knowledge reads, and a store of the user's own."""

import asyncio
import importlib
import io
import os
import sys
from pathlib import Path
from unittest import mock

import pypdf
import pytest
from knowledge_search import found
from provider import embeddings, error
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from papayya import Knowledge, KnowledgeMatch, UserError
from papayya.errors import SetupError
from papayya.testing import offline


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def make(folder, model):
    return lambda directory=folder, **options: Knowledge(
        directory, **{"model": "local", "dimensions": 64, **options}
    )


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


def test_it_reads_files_as_people_save_them_and_names_the_rest(make, folder, caplog):
    french, russian = "Le café coûte très cher à Genève.", "Возврат товара возможен в течение тридцати дней."
    files = {
        "bom.MD": ("\ufeffone\r\ntwo\rthree".encode(), "one\ntwo\nthree"),
        "notepad.txt": (french.encode("utf-16"), french),
        "bare.txt": (french.encode("utf-16-be"), french),
        "west.markdown": (french.encode("cp1252"), french),
        "deep/er/east.txt": (russian.encode("cp1251"), russian),
        "stray.txt": (russian.encode() + b"\x92", f"{russian}\ufffd"),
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


def test_a_named_encoding_overrides_the_guess_and_has_the_files_read_again(make, folder, caplog):
    polish = "Zwrot jest bezpłatny."
    (folder / "short.txt").write_bytes(polish.encode("cp1250"))
    (folder / "nul.txt").write_bytes(b"one\0 and the rest")

    assert polish not in found(make())["short.txt"]
    assert "short.txt is not UTF-8, and is read as" in caplog.text and caplog.text.count("encoding=") == 2
    assert found(make(encoding="cp1250")) == {"short.txt": polish, "nul.txt": "one\0 and the rest"}
    with pytest.raises(UserError, match="no encoding 'hex'"):
        make(encoding="hex")


def test_a_missing_or_empty_directory_warns(make, folder, model, caplog):
    assert [asyncio.run(make(each).ingest()) for each in (folder, folder / "none")] == [0, 0]
    assert found(make()) == {} and model.embedded == [] and caplog.text.count("There is no knowledge") == 2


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


def test_a_store_of_the_users_own_gets_a_file_once_it_can_be_read(make, folder, model, monkeypatch):
    (folder / "a.md").write_text("a")
    (folder / "b.pdf").write_bytes(pdf("b"))
    store = Listed()
    with monkeypatch.context() as patch:
        patch.setattr(pypdf, "PdfReader", mock.Mock(side_effect=OSError("Too many open files")))
        assert [found(make(store=store), "x") for _ in range(2)] == [{"a.md": "a"}] * 2
    assert model.embedded.count(["a"]) == 1

    # Another encoding has another watcher of the folder, as a new process would.
    assert found(make(store=store, encoding="utf-8"), "x") == {"a.md": "a", "b.pdf": "b"}


def test_a_store_of_the_users_own_is_refilled_from_what_was_embedded(make, folder, model):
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


def test_a_chunk_that_the_model_refuses_is_cut_or_named_and_paid_for_once(make, folder, model, caplog):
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


def test_sqlite_needs_no_pgvector_and_postgres_says_that_it_does(make, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "pgvector.sqlalchemy", None)
    monkeypatch.delitem(sys.modules, "papayya.context._vectors.postgres_search", raising=False)
    monkeypatch.delattr("papayya.context._vectors.postgres_search", raising=False)
    (folder / "tea.md").write_text("tea")

    assert found(make()) == {"tea.md": "tea"}
    with pytest.raises(SetupError, match="pip install pgvector"):
        importlib.import_module("papayya.context._vectors.postgres_search")
