"""Values and exceptions come back equal in another process, whatever their type or size."""

import pytest
from databases import on_one_database

TYPES = """
    import collections, dataclasses, datetime as dt, decimal, enum, pathlib, typing, uuid, zoneinfo
    import pydantic

    class Colour(enum.Enum):
        RED = (255, 0)

    class Level(enum.IntEnum):
        HIGH = 3

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int
        tags: frozenset = frozenset("ab")

    @dataclasses.dataclass
    class Derived:
        text: str
        def __post_init__(self): self.size, self.me = len(self.text), self

    class Pair(typing.NamedTuple):
        left: int
        right: typing.Any

    T = typing.TypeVar("T")

    class Box(pydantic.BaseModel, typing.Generic[T]):
        content: T

    class Order(pydantic.BaseModel, extra="allow"):
        total: typing.Annotated[int, pydantic.AfterValidator(lambda n: n + 1)] = pydantic.Field(alias="Total")
        anything: typing.Any = None
        _seen: int = 0

    order = Order(Total=1, anything=(Point(1), {1}), surprise=b"x")
    order._seen = 5
    VALUES = [
        None, True, 0, -1.5, 10**5000, float("inf"), 1j, "",
        "nul \\0 lone \\ud800 split \\ud83d\\ude00 \\uffff0041 é😀",
        b"\\0\\xff", bytearray(b"a"), (1, (2,)), {1, 2}, frozenset({(1, 2)}), [[], {}],
        {1: "a", (1, 2): "b", None: "c", Point(1): "d", "\\udfff": 1}, {"$": "tuple", "v": [1]},
        dt.datetime(2026, 1, 2, 3, 4, 5, 6), dt.datetime(2026, 1, 2, tzinfo=dt.UTC),
        dt.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")), dt.date(2026, 1, 2), dt.time(3, 4),
        dt.timedelta(days=-1, microseconds=1), decimal.Decimal("1.10"), uuid.UUID(int=7), pathlib.Path("a/b"),
        Colour.RED, Level.HIGH, Point(1), Pair(1, (2,)), order, Box[Point](content=Point(2)),
        collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1]),
        pydantic.AnyUrl("https://example.com/a"), collections.deque([1], 2), Derived("abc"),
    ]
    if "sdks" in sys.argv:
        import anthropic, openai
        from provider import chat, message
        VALUES.append(openai.types.chat.ChatCompletion.model_validate(chat(novel_field=1)))
        VALUES.append(anthropic.types.Message.model_validate(message()))
    store = papayya.durable.FileStore("checkpoints") if "file" in sys.argv else None

    with papayya.Papayya().item("job", run_id=ID, store=store) as item:
        for n, value in enumerate(VALUES):
            result = item.step(f"value {n}", lambda: did(n) is None or value)()
            assert result == value and type(result) is type(value), n
            assert getattr(result, "size", None) == getattr(value, "size", None), n
            unordered = isinstance(value, int | set | frozenset) or "Point" in repr(value)
            assert unordered or repr(result) == repr(value), n
    print(len(VALUES))
"""


@on_one_database("postgres")
def test_every_type_comes_back_equal_after_a_restart(each_project):
    each_project.write(TYPES)
    count = int(each_project.python())

    assert int(each_project.python()) == count == len(each_project.effects)
    assert len(each_project.client.items.steps(each_project.id)) == count


@pytest.mark.parametrize("cold", [False, True], ids=["with the SDKs' replies", "in a new interpreter"])
def test_every_type_comes_back_equal_from_a_file_store(project, cold):
    project.cold = cold
    project.write(TYPES)
    command = ("app.py", "file") if cold else ("app.py", "file", "sdks")

    assert int(project.python(*command)) == int(project.python(*command)) == len(project.effects)


def test_exceptions_come_back_as_they_were_after_a_restart(project):
    project.write("""
        import json, pydantic

        class Declined(Exception):
            def __init__(self, card, *, code):
                super().__init__(f"card {card} declined")
                self.code = code

        def group(): raise ExceptionGroup("two", [KeyError("a"), Declined(1, code=2)])
        def declined(): raise Declined("\\0\\ud800", code=(4, 2))

        class Age(pydantic.BaseModel):
            years: int = pydantic.Field(gt=0)

        failing = [
            declined, group, lambda: open("missing"), lambda: json.loads("{"), lambda: Age(years=-1),
            lambda: b"\\xff".decode(), lambda: {}["key"],
        ]
        with papayya.Papayya().item("job", run_id=ID) as item:
            for n, fn in enumerate(failing):
                try:
                    item.step(f"failing {n}", lambda: did(n) is None or fn(), retries=0)()
                except Exception as e:
                    names = ("code", "errno", "filename", "pos", "exceptions")
                    print(ascii([type(e), str(e), [getattr(e, name, None) for name in names]]))
    """)

    project.settings["PAPAYYA_PAUSE_AFTER_DEGRADED"] = "0"  # Its steps fail one after another.
    assert project.python() == project.python()
    assert len(project.effects) == 7


def test_a_recorded_class_may_be_renamed_changed_or_not_yet_imported(project):
    project.cold = True
    body = """
        @step
        def lazy():
            from elsewhere import Reply
            return Reply(did("lazy"))

        with papayya.Papayya().item("job", run_id=ID):
            print(renamed(), grown(), lazy().text)
    """
    project.write("import dataclasses\n@dataclasses.dataclass\nclass Reply:\n    text: str", "elsewhere.py")
    project.write(
        """
        from pydantic import BaseModel
        class Old(BaseModel): name: str
        class Grown(BaseModel): name: str; dropped: int = 1
        renamed = step(lambda: Old(name=did("old")), label="renamed")
        grown = step(lambda: Grown(name=did("grown")), label="grown")
    """
        + body
    )
    project.python()
    project.write(
        """
        from pydantic import BaseModel
        class New(BaseModel): name: str
        class Grown(BaseModel): name: str; added: int = 2
        @step
        def renamed() -> New: ...
        grown = step(lambda: None, label="grown")
    """
        + body
    )

    assert project.python() == "name='old' name='grown' added=2 lazy\n"
    assert project.effects == ["old", "grown", "lazy"]


@on_one_database("postgres")
def test_five_megabytes_in_every_place(each_project):
    project, items, large = each_project, each_project.client.items, "é" + "x" * 5_000_000
    project.write("""
        @step
        def grow(text): return text + "!"

        @step(retries=1)
        def refuse(text): raise RuntimeError(text)

        @agent
        def echo(text: str): return grow(text) + "?"

        @agent
        def broken(text: str): refuse(text)
    """)
    project.worker()
    good, bad = (items.create(agent, large)["run_id"] for agent in ("echo", "broken"))

    record = items.wait(good)
    assert (record["input"], record["output"], items.steps(good)[0]["result"]) == (
        large,
        large + "!?",
        large + "!",
    )
    assert (items.wait(bad)["error"], items.steps(bad)[0]["error"]) == (f"RuntimeError: {large}", large)
    assert project.handle(good, lambda handle: handle.result())["papayya_item"] == good
    for id in (good, bad):
        described = project.handle(id, lambda handle: handle.describe())
        assert described.raw_description.workflow_execution_info.history_size_bytes < 30_000
