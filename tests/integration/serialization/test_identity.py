"""The elements of a run on Temporal keep their own results."""

import uuid

import pandas as pd
import pytest

import papayya
from papayya._serialization.identities import Describer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def ran():
    return []


class Slotted:
    __slots__ = ("text",)

    def __init__(self, text):
        self.text = text


def test_pandas_rows_keep_their_own_results_when_reversed_moved_or_edited(client, ran):
    frame, run_id = pd.DataFrame({"id": list("abcd"), "n": range(4)}), str(uuid.uuid4())

    def run(frame, run_id, **options):
        work = lambda row: ran.append(row["id"]) or f"{row['id']}{row['n']}"  # noqa: E731
        rows = [row for _, row in frame.iterrows()]
        return papayya.map(work, rows, run_id=run_id, concurrency=4, **options)

    assert run(frame, run_id) == ["a0", "b1", "c2", "d3"]
    assert run(frame[::-1], run_id) == ["d3", "c2", "b1", "a0"] and len(ran) == 4

    keyed = {"run_id": str(uuid.uuid4()), "item_id": lambda row: row["id"]}
    run(frame[:2], **keyed)
    ran.clear()
    assert run(pd.DataFrame({"id": list("ba"), "n": [1, 9]}), **keyed) == ["b1", "a9"] and ran == ["a"]
    assert client.runs.get(keyed["run_id"])["counts"] == {"completed": 2}
    assert client.items.list(run_id=keyed["run_id"])[0]["input"].to_dict() == {"id": "a", "n": 9}


def test_an_edited_element_stops_counting_even_if_the_pass_is_cut_short(here):
    run_id = str(uuid.uuid4())

    def run(*rows):
        with pytest.raises(ZeroDivisionError):
            papayya.map(lambda row: 1 / row[1], rows, item_id=lambda row: row[0], run_id=run_id)
        return papayya.Papayya().runs.get(run_id)["counts"]

    assert run(("a", 0)) == {"failed": 1}
    assert run(("a", 1), ("b", 0)) == {"completed": 1, "failed": 1}
    assert run(("a", 0)) == {"failed": 2}


def test_a_failed_element_whose_shared_object_has_counted_is_resumed(here, ran):
    run_id = str(uuid.uuid4())

    def work(pair):
        pair[1].text += 1
        ran.append(pair[0])
        if ran == ["a", "b"]:
            raise ValueError("not yet")
        return pair[0]

    def run():
        stats = Slotted(0)
        return papayya.map(work, [(text, stats) for text in "ab"], run_id=run_id)

    with pytest.raises(ValueError, match="not yet"):
        run()
    assert (run(), ran) == (["a", "b"], ["a", "b", "b"])


class Job:
    """Holds all the documents, and one of them a second time."""

    def __init__(self, documents, own):
        self.documents, self.own = documents, own


def jobs(texts):
    documents = [Slotted(text) for text in texts]
    return [Job(documents, each) for each in documents]


@pytest.fixture
def upgrade(monkeypatch):
    """Makes papayya write identities in the older, coarse format. Call the result to end that."""
    monkeypatch.setitem(Describer.__init__.__kwdefaults__, "is_coarse", True)
    return lambda: monkeypatch.setitem(Describer.__init__.__kwdefaults__, "is_coarse", False)


def test_an_older_run_of_elements_that_hold_an_object_twice_is_continued(any_store, ran, upgrade):
    run_id = str(uuid.uuid4())

    def run(count):
        read = papayya.step(lambda text: ran.append(text) or text, label="read")
        return papayya.map(
            lambda job: read(job.own.text), jobs("abc")[:count], run_id=run_id, store=any_store
        )

    assert run(2) == ["a", "b"]
    upgrade()
    assert run(3) == run(3) == ran == ["a", "b", "c"]


def test_an_older_parent_finds_its_children_that_hold_an_object_twice(here, upgrade):
    run_id, is_mended = str(uuid.uuid4()), []

    def parent(texts):
        [setting, _] = jobs("<>")
        found = papayya.map(lambda job: setting.own.text + job.own.text, jobs(texts))
        assert is_mended
        return found

    with pytest.raises(AssertionError):
        papayya.map(parent, ["ab"], run_id=run_id)
    upgrade()
    is_mended.append(True)

    assert papayya.map(parent, ["ab"], run_id=run_id) == [["<a", "<b"]]
    items = papayya.Papayya().items
    [record] = items.list(run_id=run_id)
    assert len(items.list(parent_id=record["id"])) == 2
