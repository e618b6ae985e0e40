"""Knowledge that several processes share."""

import threading

import pytest
from provider import calls, echo, embeddings, play
from servers import until


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


def test_a_search_never_sees_an_index_half_replaced(each_project, model, monkeypatch):
    """The reader keeps using its first scan of the folder, as it would if the folder were large."""
    folder, go = each_project.folder / "app" / "knowledge", threading.Event()
    folder.mkdir(parents=True)
    each_project.write("""
        from papayya.context._knowledge.folder_watcher import FolderWatcher
        from papayya.context._knowledge import ingestion
        ingestion.BATCH_TEXTS = 8
        knowledge = papayya.Knowledge(model="local", dimensions=64)
        print(asyncio.run(knowledge.ingest()))
        FolderWatcher.recent_scan = property(lambda folder: folder._files)
        for moment in sys.argv[1:]:
            did(moment), wait_for(moment)
            print(sorted({m.text[:3] for m in asyncio.run(knowledge.search("x", k=1000))}))
    """)

    def write(word):
        for n in range(12):
            (folder / f"{n}.md").write_text(f"{word} {n}")

    write("old")
    reader = each_project.start("app.py", "during", "after")
    each_project.wait_for("during")
    write("new")
    model.embed = lambda request: (len(request["input"]) != 4 or go.wait()) and embeddings(request)
    writers = [each_project.start("app.py") for _ in range(2)]
    until(lambda: len(model.embedded) == 4)
    each_project.open("during")
    each_project.wait_for("after")
    go.set()
    assert sorted(writer.finish() for writer in writers) == ["0\n", "12\n"]
    each_project.open("after")
    assert reader.finish() == "12\n['old']\n['new']\n"


def test_the_model_may_search_the_default_directory(project, model):
    (project.folder / "app" / "knowledge").mkdir(parents=True)
    (project.folder / "app" / "knowledge" / "tea.md").write_text("Two minutes.")
    project.write(
        'class Guide(Agent):\n    name, model, knowledge = "guide", "gpt-4o-mini", "llm"', "guide.py"
    )
    model.respond = play(calls(("search_knowledge", {"query": "tea", "k": 1})), echo)
    assert project.cli("run", "guide.py", "Tea?").stdout == "[tea.md]\nTwo minutes.\n"
