"""A result goes to the call or the row that it was made for, and never to another."""

import functools
import io
import itertools
import re
import threading
import time
import types
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

import papayya
from papayya import llm, step
from papayya.durable import DurableRunConfig, Item, MemoryStore
from papayya.durable._matching.call_arguments import Arguments

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def again():
    store = MemoryStore()
    return lambda: Item(DurableRunConfig("tester", "doc7", store=store))


@pytest.fixture
def ran():
    return []


class Doc:
    def __init__(self, text, connection=None):
        self.text, self.connection, self.pages = text, connection, [types.SimpleNamespace(doc=self)]

    @llm
    def summarise(self):
        return self.text

    @llm
    def translate(self, language):
        return f"{self.text} in {language}"

    def read(self):
        return self.text


class Slotted:
    __slots__ = ("text",)

    def __init__(self, text):
        self.text = text


class OneSchema(pydantic.BaseModel):
    pass


class AnotherSchema(pydantic.BaseModel):
    pass


MAKERS = {
    "array": lambda n: np.arange(5000) * n,
    "scalar": lambda n: {"n": np.int64(n)},
    "row": lambda n: pd.Series({"n": n, "text": "same"}),
    "frame": lambda n: pd.DataFrame({"n": [n]}),
    "timestamp": lambda n: {"day": pd.Timestamp(2026, 1, n)},
    "polars": lambda n: pl.DataFrame({"n": [n]}),
    "object": lambda n: Doc(str(n)),
    "object with a connection": lambda n: Doc(str(n), threading.Lock()),
    "slots": lambda n: Slotted(str(n)),
    "namespace": lambda n: types.SimpleNamespace(n=n),
    "class": lambda n: (OneSchema, AnotherSchema, Doc)[n - 1],
    "buffer": lambda n: io.BytesIO(bytes([n])),
    "range": range,
    "pattern": lambda n: re.compile("a" * n),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_argument_that_is_not_plain_data_counts_by_its_content(again, ran, make):
    def attempt(*numbers):
        with again() as item:
            return [item.llm_step("ask", lambda value, n=n: ran.append(n) or n)(make(n)) for n in numbers]

    assert (attempt(1, 2), attempt(3, 2, 1), ran) == ([1, 2], [3, 2, 1], [1, 2, 3])


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_element_that_is_not_plain_data_counts_by_its_content(ran, make):
    store = MemoryStore()

    def run(*numbers):
        elements = [make(n) for n in numbers]
        number_of = dict(zip(map(id, elements), numbers, strict=True))
        work = lambda each: ran.append(n := number_of[id(each)]) or n  # noqa: E731
        return papayya.map(work, elements, run_id="run", store=store)

    assert (run(1, 2), run(3, 2, 1), ran) == ([1, 2], [3, 2, 1], [1, 2, 3])


@pytest.mark.parametrize("frame", [pd.DataFrame({"text": ["a"]}), pl.DataFrame({"text": ["a"]})])
def test_a_whole_frame_is_refused(frame):
    with pytest.raises(TypeError, match="gives its columns, not its rows"):
        papayya.map(pytest.fail, frame, store=MemoryStore())
    with pytest.raises(TypeError, match="gives its columns, not its rows"):
        papayya.iter(frame, agent="tester", store=MemoryStore())


@pytest.mark.parametrize("wrap", [lambda node: node, lambda node: {"node": node}, lambda node: Doc("", node)])
def test_elements_that_cannot_be_read_run_again_with_a_warning(wrap):
    store = MemoryStore()

    def run(*tags):
        elements = [wrap(Element(tag)) for tag in tags]
        tag_of = dict(zip(map(id, elements), tags, strict=True))
        with pytest.warns(UserWarning, match="hold a Element, whose content cannot be read"):
            return papayya.map(lambda each: tag_of[id(each)], elements, run_id="run", store=store)

    assert (run("a", "b"), run("b", "a")) == (["a", "b"], ["b", "a"])


def test_a_client_that_all_elements_share_does_not_make_them_new(ran):
    store = MemoryStore()
    for texts in ("ab", "ba"):
        lock = threading.Lock()
        pairs = ((lock, text) for text in texts)
        results = papayya.map(lambda pair: ran.append(pair[1]) or pair[1], pairs, run_id="run", store=store)
        assert results == list(texts)
    assert ran == ["a", "b"]


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_map_raises_if_it_cannot_start_a_thread(monkeypatch, on_error):
    start = threading.Thread.start

    def start_unless_for_map(thread):
        if thread.name == "papayya-map":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_for_map)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        papayya.map(abs, range(5), concurrency=2, on_error=on_error, store=MemoryStore())


def test_text_that_only_looks_like_an_idempotency_key_counts(again):
    assert again().llm_step("load", str)("doc7:page:1") == "doc7:page:1"
    assert again().llm_step("load", str)("doc7:page:2") == "doc7:page:2"

    assert again().step("read", str)("doc7:page:1") == "doc7:page:1"
    with pytest.raises(papayya.WorkloadPaused, match=r"diverged.*page:1.*page:2"):
        again().step("read", str)("doc7:page:2")


def test_a_key_that_one_step_returns_still_identifies_the_next(again, ran):
    for _ in range(2):
        with again() as item:
            key = item.step("prepare", papayya.idempotency_key)()
            item.step("charge", lambda key: ran.append(key) or key)(key)
    assert ran == ["doc7:prepare:1"]


def test_methods_of_several_objects_keep_their_own_records(again):
    def attempt(texts):
        with again() as item:
            docs = [Doc(text) for text in texts]
            return [(d.summarise(), d.translate("French"), item.llm_step("read", d.read)()) for d in docs]

    for texts in ("ab", "cba"):
        assert attempt(texts) == [(text, f"{text} in French", text) for text in texts]


def test_a_service_whose_state_has_changed_still_finds_its_records(again, ran):
    class Service:
        def __init__(self):
            self.started, self.calls, self.lock = time.time(), 0, threading.Lock()

        @step
        def fetch(self, url):
            self.calls += 1
            return ran.append(url) or url

        def ping(self):
            return ran.append("ping") or "pong"

    def post(service, text):
        service.calls += 1
        return ran.append(text) or text

    for _ in range(3):
        with again() as item:
            service = Service()
            assert [service.fetch("a"), service.fetch("b"), service.fetch("a")] == ["a", "b", "a"]
            assert [item.step(post)(service, "c"), item.step(post)(service, "c")] == ["c", "c"]
            assert item.step(service.ping)() == "pong"
            assert item.step("own", lambda run: ran.append("own") or "own")(item) == "own"
    assert ran == ["a", "b", "a", "c", "c", "ping", "own"]


def test_a_method_that_counts_its_calls_on_its_object_is_not_run_again(again, ran):
    class Job:
        calls = 0

        @step
        def advance(self):
            self.calls += 1
            return ran.append(self.calls) or self.calls

    for _ in range(2):
        with again():
            job = Job()
            assert [job.advance(), job.advance()] == [1, 2]
    assert ran == [1, 2]


def test_the_only_recorded_object_does_not_answer_for_another(again, caplog):
    for text in ("apple", "banana"):
        with again():
            assert Doc(text, threading.Lock()).translate("French") == f"{text} in French"
    assert "recorded with another Doc.text, so this call is new" in caplog.text


def test_a_counter_that_steps_move_is_overlooked_but_text_that_they_rewrite_is_not(again, ran):
    stats = Slotted(0)

    @llm
    def ask(doc, stats):
        stats.text += 1
        doc.text = doc.text.upper()
        return ran.append(doc.text) or doc.text

    for texts in ("ab", "cba"):
        with again():
            assert [ask(Doc(text), stats) for text in texts] == list(texts.upper())
    assert ran == ["A", "B", "C"]


def test_an_object_that_all_elements_share_may_count_them(ran):
    store = MemoryStore()

    def work(pair):
        pair[1].text += 1
        return ran.append(pair[0]) or pair[0]

    for _ in range(2):
        stats = Slotted(0)
        assert papayya.map(work, [(text, stats) for text in "abc"], run_id="run", store=store) == list("abc")
    assert ran == list("abc")


def test_an_object_that_another_thread_is_changing_can_still_be_passed(again, ran):
    class Changing(dict):
        def items(self):
            raise RuntimeError("dictionary changed size during iteration")

    for _ in range(2):
        with again():
            step(lambda doc: ran.append(doc.text) or 1, label="read")(Doc("a", Changing(key=1)))
    assert ran == ["a"]


def test_rows_of_an_orm_count_by_their_keys_whether_or_not_they_are_loaded(again, ran):
    class Base(orm.DeclarativeBase):
        pass

    class Ticket(Base):
        __tablename__ = "tickets"
        text: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
    with orm.Session(engine) as session:
        session.add_all(tickets := [Ticket(text=text) for text in "abc"])
        session.commit()  # This expires their attributes, until each is read.
        for some in (tickets[:1], tickets[::-1]):
            with again() as item:
                ask = item.llm_step("ask", lambda ticket, style: ran.append(ticket.text) or ticket.text)
                assert [ask(ticket, "short") for ticket in some] == [ticket.text for ticket in some]
    assert ran == ["a", "c", "b"]


def test_an_iterator_is_not_read_ahead_of_its_element():
    groups = itertools.groupby("aabbb")
    assert papayya.map(lambda pair: len(list(pair[1])), groups, store=MemoryStore()) == [2, 3]


def test_a_buffer_that_a_generator_fills_again_counts_by_what_it_holds():
    store = MemoryStore()

    def batches(numbers):
        buffer = np.zeros(1)
        for number in numbers:
            buffer[0] = number
            yield {"batch": buffer}

    for numbers in ([1, 2, 3], [1, 3, 2]):
        assert (
            papayya.map(lambda row: row["batch"][0], batches(numbers), run_id="run", store=store) == numbers
        )


def test_an_object_that_is_held_twice_counts_by_its_content(again):
    docs = [Doc("a"), Doc("b")]

    def text_of(job):
        return job.current.text

    for order in (docs, docs[::-1]):
        jobs, item = [Job(docs, each) for each in order], again()
        assert [item.step(text_of)(job) for job in jobs] == [each.text for each in order]


class Job:
    def __init__(self, all, current):
        self.all, self.current = all, current

    def answer(self, prefix):
        return prefix + self.current


def test_the_object_of_a_method_in_a_partial_counts(again):
    for order in ("ab", "ba"):
        item = again()
        calls = [item.step("answer", functools.partial(Job([], each).answer, ">")) for each in order]
        assert [call() for call in calls] == [f">{each}" for each in order]


def test_a_record_from_before_such_calls_were_told_apart_is_still_found(again, monkeypatch, ran):
    def attempt():
        item, jobs = again(), [Job([], "a"), Job([], "b")]
        work = item.step("work", lambda job: ran.append(job) or job.current.current)
        answers = [item.step("answer", functools.partial(each.answer, ">"))() for each in jobs]
        return answers + [work(Job(jobs, each)) for each in jobs]

    with monkeypatch.context() as patch:
        patch.setitem(Arguments.__init__.__kwdefaults__, "is_coarse", True)
        first = attempt()

    assert attempt() == first == [">a", ">b", "a", "b"] and len(ran) == 2
