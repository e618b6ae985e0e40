"""Records of 0.1.0 still match their calls, and no longer match others."""

import shutil
from pathlib import Path

import pytest
from weak_keys import program

import papayya
from papayya.durable import FileStore


@pytest.fixture
def store(tmp_path):
    return FileStore(shutil.copytree(Path(program.__file__).with_name("checkpoints"), tmp_path / "store"))


@pytest.fixture
def item(store):
    with papayya.Papayya(store=store).item("job", run_id="doc7") as item:
        yield item


def test_the_same_calls_run_nothing(item):
    ran = []
    assert program.pages(item, ran, 1, 2) == ["doc7:page:1", "doc7:page:2"]
    assert program.charges(item, ran) == ["doc7:charge:1", "doc7:charge#2:1"]
    assert (program.polls(ran), program.total(item, ran), ran) == ([1, 2], 6, [])


def test_text_that_looks_like_a_key_finds_its_own_record(item):
    ran = []
    assert program.pages(item, ran, 3, 2, 1) == ["doc7:page:3", "doc7:page:2", "doc7:page:1"]
    assert ran == ["doc7:page:3"]


def test_calls_that_only_an_array_told_apart_keep_their_records_with_a_warning(item, caplog):
    ran = []
    assert (program.sizes(item, ran, 1, 2, 3), ran) == ([1, 2, 3], [3])
    assert "recorded by papayya 0.1.0" in caplog.text


def test_rows_whose_content_was_not_recorded_run_again_once_and_say_so(store):
    ran = []
    with pytest.warns(UserWarning, match="begun by papayya 0.1.0"):
        assert program.rows(store, ran, program.FRAME[::-1]) == ["B", "A"]
    assert (program.rows(store, ran, program.FRAME), ran) == (["A", "B"], ["b", "a"])
