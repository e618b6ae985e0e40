"""What must hold of each of our parsers, whatever its input. `make fuzz` searches for counterexamples."""

import collections
import contextlib
import csv
import dataclasses
import datetime as dt
import decimal
import functools
import io
import json
import math
import re
import zipfile
from pathlib import Path

import billing_protocols
import openpyxl
import orders
from billing_provider import Say

from papayya._input_files import formats
from papayya._input_files.inputs import Inputs, columns_for
from papayya._input_files.source import ReadOptions
from papayya._ledger.backends import postgres_address
from papayya._serialization import digests, previews, values
from papayya.durable._capture.reply_body import ReplyBody
from papayya.durable.agent_spec import spec_of
from papayya.errors import InputError, SetupError
from papayya.models import prices
from papayya.models._protocols import chat, embeddings, gemini, messages, recognition, responses
from papayya.models._protocols.readings import Request
from papayya.workflows import signals
from papayya.workflows.data_converter import DATA_CONVERTER
from papayya.workflows.messages import Decision

# Tables.


def rows_of(name, data, agent):
    """A file's inputs, or `None` if it is refused as it should be."""
    Path(name).write_bytes(data)
    spec, options = spec_of(agent), ReadOptions()
    try:
        source = formats.open_source(Path(name), columns_for(spec, options), options)
        return [each.value for each in Inputs(source, spec, options)]
    except InputError:
        return None


def a_file_is_read_or_refused(name, data):
    for agent in (orders.typed, orders.loose):
        rows_of(name, data, agent)


def a_written_table_is_read_back(data):
    """Whatever text its cells have, a file from Python's own writer is refused or gives that text."""
    cells = data.decode(errors="ignore").replace("\0", "").split("|")
    rows = [
        {"id": str(n), "one": one, "two": two}
        for n, (one, two) in enumerate(zip(cells[::2], cells[1::2], strict=False))
    ]
    writer = csv.DictWriter(text := io.StringIO(), ["id", "one", "two"])
    writer.writeheader()
    writer.writerows(rows)
    assert rows_of("rows.csv", text.getvalue().encode(), orders.loose) in (None, rows)


@functools.cache
def workbook_parts():
    book = openpyxl.Workbook()
    book.active.append(["id", "customer_name", "total", "units", "day"])
    book.active.append(["007", "Zoë", 1234.5, "=1+1", dt.date(2026, 3, 4)])
    book.active.append([8, "Ann", 0.25, True, dt.datetime(2026, 3, 25, 12)])
    book.active.merge_cells("D3:D4")
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def a_sheet_is_read_or_refused(data):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name, part in (workbook_parts() | {SHEET: data}).items():
            archive.writestr(name, part)
    a_file_is_read_or_refused("rows.xlsx", saved.getvalue())


SHEET = "xl/worksheets/sheet1.xml"

# Providers' requests and replies.

PROTOCOLS = [chat, responses, messages, gemini, embeddings]
PATHS = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/models/m:generateContent",
    "/v1/embeddings",
]


def is_a_price(dollars):
    return dollars is None or (math.isfinite(dollars) and dollars >= 0)


def received(protocol, data, size):
    body = ReplyBody(protocol, Request(model="gpt-5.5", is_stream=True), is_ok=True, hides_usage=False)
    passed = b""
    for start in range(0, len(data), size):
        passed += body.feed(data[start : start + size])
        body.take_text()
    _, reply = body.finish()
    assert passed + body.take_rest() == data
    assert is_a_price(prices.cost_of(reply))
    return repr(reply)


def a_reply_is_passed_on_whole_and_read_alike_however_it_is_cut(data):
    for protocol in PROTOCOLS:
        assert received(protocol, data, 7) == received(protocol, data, 10**6)


def a_request_or_a_returned_value_is_always_read(data):
    with contextlib.suppress(json.JSONDecodeError, UnicodeError):
        body = json.loads(data)
        assert is_a_price(prices.cost_of(recognition.read_reply(body)))
        for path in PATHS if isinstance(body, dict) else ():
            if protocol := recognition.protocol_of(path, body):
                request = dataclasses.replace(protocol.read_request(path, body), size=len(data))
                assert is_a_price(prices.cost_ceiling(request)[0])


def provider_seeds():
    """A request, a reply and a stream of each protocol."""
    asked = {"model": "gpt-5.5", "max_tokens": 50, "n": 1, "stream_options": {"include_usage": True}}
    asked |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "input": "Hi"}
    asked |= {
        "contents": [{"parts": [{"text": "Hi"}]}],
        "tools": [{"type": "function"}],
        "max_output_tokens": 9,
    }
    usage = {"promptTokenCount": 3, "candidatesTokenCount": 2, "thoughtsTokenCount": 1, "totalTokenCount": 6}
    candidate = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    from_gemini = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini-2.5-flash"}
    documents, streams = [asked, from_gemini], [[from_gemini]]
    for path in PATHS[:3]:
        protocol, say = billing_protocols.BY_PATH[path], Say("Hi there", calls=[("look", {"at": 1})])
        documents.append(reply := protocol.respond(asked, say, "1", "default", 10, 0))
        streams.append([e for e in protocol.events(asked, reply) if e is not billing_protocols.FIRST_WORDS])
    lines = ([f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in each] for each in streams)
    return [json.dumps(each).encode() for each in documents], ["".join(each).encode() for each in lines]


# Signals, stored values and addresses.


def a_signal_becomes_a_decision_that_can_be_sent(data):
    converter = DATA_CONVERTER.payload_converter
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
        body = json.loads(data)
        for name in (*signals.ITEM_SIGNALS, str(body)):
            decision = signals.read_signal(name, [body], "id")
            assert converter.from_payload(converter.to_payload(decision), Decision) == decision


@dataclasses.dataclass(frozen=True)
class Point:
    x: object


MAKERS = {
    "tuple": lambda part: (part,),
    "set": lambda part: {part},
    "key": lambda part: {part: part},
    "deque": lambda part: collections.deque([part], 3),
    "counter": collections.Counter,
    "bytes": lambda part: part.encode(errors="surrogatepass"),
    "decimal": decimal.Decimal,
    "complex": complex,
    "datetime": dt.datetime.fromisoformat,
    "time": dt.time.fromisoformat,
    "span": dt.timedelta,
    "point": Point,
    "order": lambda part: orders.Order(id=part, customer_name=part, total=1),
}


def _built(fields):
    with contextlib.suppress(TypeError, ValueError, ArithmeticError, AttributeError, KeyError):
        [(name, part)] = fields.items()
        return MAKERS[name](part)
    return fields


def a_stored_value_is_loaded_as_it_was(data):
    """The input is JSON, in which an object such as `{"decimal": "1.5"}` stands for that value."""
    try:
        value = json.loads(data, object_hook=_built)
    except (ValueError, RecursionError):
        return
    with contextlib.suppress(values.EncodingError):
        loaded = values.loads(values.dumps(value).encode().decode())
        assert _written_out(loaded) == _written_out(value)
        assert digests.fingerprint(values.encode(loaded)) == digests.fingerprint(values.encode(value))
        json.dumps(previews.preview(values.encode(value), "output"), ensure_ascii=False).encode()


def _written_out(value):
    return re.sub(r", '[^']*'\)\)", "))", repr(value))  # A time zone's name is not kept.


def an_address_is_read_or_refused(data):
    with contextlib.suppress(SetupError):
        if postgres_address.is_postgres(text := data.decode(errors="surrogateescape")):
            postgres_address.parse(text)


def _lines(*documents):
    return [json.dumps(each).encode() for each in documents]


_DOCUMENTS, _STREAMS = provider_seeds()
_RULING = {"call_id": "a", "always": False, "message": "no", "arguments": {"n": 1}, "by": "Ann"}
_VALUES = [{name: "1"} for name in MAKERS] + [{"datetime": "2026-03-04T05:06:07+01:00"}, {"time": "05:06"}]
ALL = {
    "csv": (
        functools.partial(a_file_is_read_or_refused, "rows.csv"),
        [orders.CLEAN.encode(), orders.GERMAN.encode("utf-16"), orders.GERMAN.encode()],
    ),
    "written-csv": (a_written_table_is_read_back, [b'a,b|say "hi"|two\r\nlines| 1;2\t3']),
    "json": (functools.partial(a_file_is_read_or_refused, "rows.json"), _lines(orders.EXPECTED)),
    "jsonl": (
        functools.partial(a_file_is_read_or_refused, "rows.jsonl"),
        [b"\n".join(_lines(*orders.EXPECTED))],
    ),
    "workbook": (a_sheet_is_read_or_refused, [workbook_parts()[SHEET]]),
    "replies": (a_reply_is_passed_on_whole_and_read_alike_however_it_is_cut, _STREAMS + _DOCUMENTS),
    "requests": (a_request_or_a_returned_value_is_always_read, _DOCUMENTS),
    "signals": (
        a_signal_becomes_a_decision_that_can_be_sent,
        _lines(_RULING, {"name": "paid", "data": [1]}, {"budget_usd": 2, "reason": "more"}),
    ),
    "values": (a_stored_value_is_loaded_as_it_was, _lines({"all": _VALUES, "$": 1.5}, *_VALUES)),
    "addresses": (
        an_address_is_read_or_refused,
        [
            b"postgresql://a:b@h:1,[::1]/d?sslmode=require&options=-c%20a=b&connect_timeout=3",
            b"host=h port=1 password='a b' connection_limit=2",
        ],
    ),
}
