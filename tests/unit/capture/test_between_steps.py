"""A model request that is made between steps becomes a step, whatever client sends it."""

import asyncio
import contextlib
import contextvars
import gzip
import json
import threading

import httpx2
import openai
import pydantic
import pytest
from billing_provider import Refuse, Say
from model_clients import PROTOCOLS, WAYS, ask, ask_async, text_of, user
from provider import HANG, Events, chat, chunk, error
from servers import free_port, until

import papayya
from papayya.durable import DurableRunConfig, FileStore, Item


class Crash(BaseException):
    """Leaves an item as a killed process would: neither completed nor failed."""


@pytest.fixture
def store(tmp_path):
    return FileStore(tmp_path)


@pytest.fixture
def item(store):
    return lambda **options: Item(DurableRunConfig("job", "id", store=store, **options))


@pytest.fixture
def steps(store):
    return lambda: store.load("id").tasks


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("papayya.durable._steps.retry_policy.random.uniform", lambda *_: 0)


@pytest.mark.parametrize(("protocol", "way"), WAYS)
def test_it_is_priced_and_served_again_after_a_crash(billing, item, steps, protocol, way):
    billing.brain = lambda turn: f"Answer {len(billing.answered)} to {turn.prompt}"
    with contextlib.suppress(Crash), item():
        first = [ask(prompt, protocol, way) for prompt in "aab"]
        raise Crash
    with item():
        again = [ask(prompt, protocol, way) for prompt in "aabc"]

    assert first == again[:3] == ["Answer 0 to a", "Answer 1 to a", "Answer 2 to b"]
    assert [(s.label, s.kind, s.outcome_status) for s in steps()] == [
        (label, "llm", "ok") for label in ("llm", "llm#2", "llm#3", "llm#4")
    ]
    assert [step.cost_usd for step in steps()] == pytest.approx(billing.charges)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("way", ["sync", "stream"])
@pytest.mark.parametrize("say", [Say("Half", stop="length"), Say("No.", stop="refusal"), Say("")])
def test_a_bad_reply_is_degraded_and_paid_for(billing, item, steps, protocol, way, say):
    billing.brain = lambda turn: say
    with item():
        ask("Hi", protocol, way)

    [step] = steps()
    expected = {"length": "llm_stop_reason:", "refusal": "refusal", "stop": "llm_empty_content"}[say.stop]
    assert step.outcome_reason.startswith(expected) and step.cost_usd == pytest.approx(billing.bill)


def test_nothing_is_captured_outside_an_item_or_when_it_is_turned_off(billing, item, steps, monkeypatch):
    with item() as handle:
        monkeypatch.setenv("PAPAYYA_CAPTURE", "0")
        ask(way="stream")
        assert handle.completed_tasks == []
    monkeypatch.delenv("PAPAYYA_CAPTURE")
    ask(way="stream")

    assert steps() == [] and not any("stream_options" in turn.body for turn in billing.answered)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/v1/chat/completions", None),
        ("POST", "/channels/1/messages", {"content": "Hi"}),
        ("POST", "/v1/threads/1/messages", {"role": "user", "content": "Hi"}),
        ("POST", "/v1/messages/count_tokens", {"model": "m", "messages": []}),
        ("POST", "/surveys/1/responses", {"input": "Good"}),
        ("POST", "/tasks/completions", {"task": 1}),
        ("POST", "/functions/f/invoke", {"messages": []}),
    ],
)
def test_other_requests_get_the_transports_own_response(item, steps, method, path, body):
    response = httpx2.Response(503)
    with item(), httpx2.Client(transport=httpx2.MockTransport(lambda request: response)) as client:
        assert client.request(method, f"http://shop.test{path}", json=body) is response
    assert steps() == []


def test_a_transport_that_has_a_client_of_its_own_is_counted_once(billing, item, steps):
    def forward(request):
        return httpx2.post(f"{billing.url}/v1/chat/completions", content=request.content)

    http = httpx2.Client(transport=httpx2.MockTransport(forward))
    with item():
        reply = openai.OpenAI(http_client=http).chat.completions.with_raw_response.create(
            model="gpt-5.5", messages=user("Hi")
        )

    assert text_of(reply.parse()) == "Hello." and reply.elapsed.total_seconds() > 0
    assert [step.cost_usd for step in steps()] == pytest.approx(billing.charges)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b'{"model": "gpt-5.5", "messages": []}', b"<html>Welcome</html>"),
        (b'{"model": "gpt-5.5", "messages": []}', b""),
        (b'{"model": "gpt-5.5", "messages": []}', b'{"choices": 7, "usage": [], "$": 1}'),
        (b'{"model": [], "messages": [7, {"content": [null]}], "n": "x"}', b"[1, 2]"),
        (b'{"model": "gpt-5.5", "messages": [], "stream": true}', b"data: {oops\n\ndata: 7\n\ndata: tail"),
        (b"\x1f\x8b not JSON", b"\xff\x00\xfe binary, and long enough to be passed on in pieces"),
    ],
)
def test_what_cannot_be_read_passes_unchanged_and_is_unpriced(item, steps, sent, answer):
    received = []

    def respond(request):
        received.append(request.content)
        return httpx2.Response(200, headers={"x-request-id": "7"}, content=iter([answer[:3], answer[3:]]))

    def post():
        with httpx2.Client(transport=httpx2.MockTransport(respond)) as client:
            return client.post("http://gateway.test/v1/chat/completions", content=sent)

    with contextlib.suppress(Crash), item():
        response = post()
        assert (response.content, response.headers["x-request-id"]) == (answer, "7")
        raise Crash
    with item():
        again = post()

    assert again.content == answer or again.json() == json.loads(answer)
    assert received == [sent] or json.loads(received[0])["stream_options"]
    assert [(step.cost_usd, step.cost_priced) for step in steps()] == [(None, False)]


def test_a_compressed_reply_is_read(model, item, steps):
    model.script = [(200, gzip.compress(json.dumps(chat()).encode()), {"Content-Encoding": "gzip"})]
    with item():
        assert ask() == "Hello."
    assert steps()[0].cost_usd == pytest.approx(0.00021)


def test_a_caller_that_asks_a_stream_for_its_usage_gets_it(billing, item):
    with item():
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = openai.OpenAI().chat.completions.create(model="gpt-5.5", messages=user("Hi"), **options)
    assert last.usage.completion_tokens == 100


def test_a_server_that_refuses_to_report_usage_is_sent_the_callers_own_request(model, item, steps):
    events = Events([chunk(content="Hi"), chunk("stop"), "[DONE]"])
    model.respond = lambda body: error(400, "Extra inputs") if "stream_options" in body else events
    with item():
        assert [ask(prompt, way="stream", extra_query={"v": "1"}) for prompt in "ab"] == ["Hi", "Hi"]

    assert len(model.requests) == 3 and [step.cost_priced for step in steps()] == [False, False]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("way", ["sync", "async stream"])
def test_papayya_retries_and_the_sdk_does_not_multiply_that(billing, item, steps, protocol, way):
    billing.brain = lambda turn: (
        Refuse(503, "Down.") if turn.prompt == "down" or len(billing.received) < 3 else "Up."
    )
    with item():
        assert ask("flaky", protocol, way) == "Up."
        with pytest.raises(Exception, match=r"Down\.") as raised:
            ask("down", protocol, way)

    assert (raised.value.status_code, len(billing.received)) == (503, 3 + 5)
    assert [(step.outcome_status, step.retry_count) for step in steps()] == [("ok", 2), ("failed", 4)]


def test_a_connection_that_fails_is_one_failed_step_and_free(billing, item, steps, monkeypatch, no_backoff):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}/v1")
    with item(), pytest.raises(openai.APIConnectionError):
        ask()

    assert [(step.outcome_status, step.retry_count, step.cost_priced) for step in steps()] == [
        ("failed", 4, True)
    ]


def test_a_fallback_in_the_callers_code_is_ok_and_takes_the_same_path_after_a_crash(billing, item, store):
    def body():
        try:
            return ask("Hi")
        except openai.NotFoundError as refusal:
            return f"{refusal.code}: {ask('Hi', 'messages')}"

    billing.brain = lambda turn: (
        Refuse(404, "Gone.", "model_not_found") if turn.protocol == "chat" else "Hello."
    )
    with contextlib.suppress(Crash), item():
        first = body()
        raise Crash
    billing.brain = lambda turn: "Asked again."
    with item():
        assert body() == first == "model_not_found: Hello."

    assert (len(billing.received), store.load("id").worst_outcome_status) == (2, "ok")


def test_an_answer_to_another_question_makes_nothing_good(billing, item, store):
    billing.brain = lambda turn: Say("Half", stop="length") if len(billing.received) == 1 else "Whole."
    with item():
        ask("One"), ask("Two"), ask("One")

    assert store.load("id").worst_outcome_status == "degraded"


class Total(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("bad", [Say('{"to', stop="length"), Refuse(400)])
def test_what_made_the_item_fail_is_asked_again_when_it_is_run_again(billing, item, bad):
    def body():
        ask("First")
        return openai.OpenAI().chat.completions.parse(
            model="gpt-5.5", messages=user("Sum"), response_format=Total
        )

    billing.brain = lambda turn: bad if len(billing.received) == 2 else '{"total": 3}'
    with pytest.raises(openai.OpenAIError), item():
        body()
    with item():
        assert body().choices[0].message.parsed == Total(total=3)

    assert [turn.prompt for turn in billing.received] == ["First", "Sum", "Sum"]


@pytest.mark.parametrize(("protocol", "way"), WAYS)
def test_a_pause_gets_through_the_sdk_undisguised_and_unretried(billing, item, protocol, way):
    billing.brain = lambda turn: Say("")
    with pytest.raises(papayya.WorkloadPaused, match="1 consecutive degraded"), item(pause_after_degraded=1):
        ask("One", protocol, way)
        with pytest.raises(papayya.WorkloadPaused) as raised:
            ask("Two", protocol, way)
        raise RuntimeError("A library's own exception") from raised.value

    assert len(billing.received) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_spending_limit_pauses_for_credit(billing, item, steps, protocol):
    billing.brain = lambda turn: Refuse(400, "You have reached your specified API usage limits.")
    with pytest.raises(papayya.CreditExhausted), item():
        ask("Hi", protocol)

    assert (len(billing.received), steps()) == (1, [])


def test_the_key_is_not_stored_with_an_error_that_quotes_it(billing, item, tmp_path):
    billing.brain = lambda turn: Refuse(401, f"Incorrect key: {turn.headers['authorization'][7:]}")
    with item(), pytest.raises(openai.AuthenticationError, match="only-in-code"):
        openai.OpenAI(api_key="a-key-only-in-code").responses.create(model="gpt-5.5", input="Hi")

    assert "only-in-code" not in (tmp_path / "id.json").read_text()


def test_a_stream_arrives_as_it_is_sent_and_its_end_only_once_it_is_committed(billing, item, steps):
    gate = threading.Event()
    billing.brain = lambda turn: Say("One two", gate=gate)
    with item():
        stream = openai.OpenAI().chat.completions.create(model="gpt-5.5", messages=user("Hi"), stream=True)
        assert text_of(next(stream)) == "One " and steps() == []
        gate.set()
        next(piece for piece in stream if piece.choices[0].finish_reason)
        assert steps()[0].cost_usd == pytest.approx(billing.bill)


def test_a_stream_that_is_never_read_does_not_keep_the_item_open(billing, item, steps):
    with item():
        stream = openai.OpenAI().responses.create(model="gpt-5.5", input="Hi", stream=True)

    assert steps()[0].cost_usd == pytest.approx(billing.bill) and "".join(map(text_of, stream)) == "Hello."


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_is_closed_early_is_dropped_and_served_as_far_as_it_went(
    billing, item, steps, is_async
):
    options = {"model": "gpt-5.5", "messages": user("Hi"), "stream": True}

    async def read_async():
        async with await openai.AsyncOpenAI().chat.completions.create(**options) as stream:
            return text_of(await anext(stream))

    def read():
        if is_async:
            return asyncio.run(read_async())
        with openai.OpenAI().chat.completions.create(**options) as stream:
            return text_of(next(stream))

    billing.brain = lambda turn: Say("One two", gate=threading.Event())
    with contextlib.suppress(Crash), item():
        assert read() == "One "
        until(lambda: billing.abandoned and steps(), "the connection to close")
        raise Crash
    with item():
        assert read() == "One "

    assert [(s.outcome_status, s.cost_usd, s.cost_priced) for s in steps()] == [("ok", None, False)]
    assert len(billing.received) == 1


def test_a_stream_that_was_interrupted_is_asked_again_and_its_cost_stays_uncertain(billing, item, steps):
    async def interrupted():
        with contextlib.suppress(Crash):
            async with item():
                task = asyncio.create_task(ask_async(stream=True))
                await asyncio.to_thread(until, lambda: billing.answered, "the request")
                task.cancel()
                await asyncio.wait([task])
                raise Crash

    billing.brain = lambda turn: Say("One two", gate=None if billing.answered else threading.Event())
    asyncio.run(interrupted())
    with item():
        assert ask(way="async stream") == "One two"

    assert [(step.cost_usd, step.cost_priced) for step in steps()] == [
        (pytest.approx(billing.charges[1]), False)
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stream_that_breaks_raises_and_is_not_sent_again_behind_its_reader(billing, item, steps, protocol):
    billing.brain = lambda turn: Say("One two", breaks=True)
    with item(), pytest.raises(Exception, match=r"(?i)connection"):
        ask("Hi", protocol, "stream")

    assert [(step.outcome_status, step.cost_priced) for step in steps()] == [("failed", False)]
    assert len(billing.received) == 1


def test_a_stream_that_just_stops_is_degraded(model, item, steps):
    model.script = [Events([chunk(content="One")])]
    with item():
        assert ask(way="stream") == "One"
    assert steps()[0].outcome_reason == "llm_stop_reason:stream_cut_off"


def test_embeddings_are_a_step_too(model, item, steps):
    with item():
        openai.OpenAI().embeddings.create(model="text-embedding-3-small", input=["a", "b"])
    assert [(s.label, s.outcome_status, s.cost_usd) for s in steps()] == [
        ("embeddings", "ok", pytest.approx(4e-6))
    ]


def test_a_stream_that_broke_is_served_with_its_text_and_its_error(billing, item):
    def read():
        pieces = []
        with contextlib.suppress(openai.APIError):
            for piece in openai.OpenAI().chat.completions.create(
                model="gpt-5.5", messages=user("Hi"), stream=True
            ):
                pieces.append(text_of(piece))
            pieces.append("no error")
        return papayya.step("keep")(list)(pieces)

    billing.brain = lambda turn: Say("One two", breaks=True)
    with contextlib.suppress(Crash), item():
        assert read() == ["One "]
        raise Crash
    with item():
        assert read() == ["One "] and len(billing.received) == 1


def test_a_stream_that_is_interrupted_before_its_first_event_is_no_reply(model, item, steps):
    async def interrupted():
        with contextlib.suppress(Crash):
            async with item(), openai.AsyncOpenAI() as client:
                stream = await client.chat.completions.create(model="m", messages=user("Hi"), stream=True)
                async with stream:
                    raise Crash

    model.script = [Events([b": still thinking\n\n", HANG]), chat()]
    asyncio.run(interrupted())
    with item():
        assert ask(way="stream", model="m") == "Hello."


def test_closing_the_client_of_an_unfinished_stream_is_no_failure(billing, item, steps):
    billing.brain = lambda turn: Say("One two", gate=threading.Event())
    with item():
        try:
            raise KeyError
        except KeyError:
            options = {"model": "gpt-5.5", "messages": user("Hi"), "stream": True}
            with openai.OpenAI() as client, client.chat.completions.create(**options) as stream:
                next(stream)
        until(steps, "the step to end")

    assert [(step.outcome_status, step.cost_priced) for step in steps()] == [("ok", False)]


def test_a_stream_on_a_loop_that_has_stopped_does_not_keep_the_item_open(billing, item, store):
    async def begin():
        return await openai.AsyncOpenAI().responses.create(model="gpt-5.5", input="Hi", stream=True)

    billing.brain = lambda turn: Say("One two", gate=threading.Event())
    with asyncio.Runner() as runner:
        with item():
            stream = runner.run(begin(), context=contextvars.copy_context())
        loaded = store.load("id")
        runner.run(stream.close())

    assert (loaded.status, [entry.cost_priced for entry in loaded.started]) == ("completed", [False])


def test_a_timeout_is_retried_only_as_often_as_the_callers_client_says(model, item, store):
    model.script = [HANG, HANG, HANG, chat()]
    with item():
        with pytest.raises(openai.APITimeoutError):
            ask(timeout=0.2)
        until(lambda: len(model.requests) == 3, "the requests to be read")
        assert ask(model="another") == "Hello."

    assert (len(model.requests), store.load("id").worst_outcome_status) == (4, "ok")


@pytest.mark.parametrize("option", ["extra_query", "extra_headers"])
def test_requests_that_a_gateway_routes_apart_have_records_of_their_own(billing, item, option):
    def routed(name):
        return ask(**{option: {"x-provider": name}}, user="same")

    billing.brain = lambda turn: f"Answer {len(billing.answered)}"
    with contextlib.suppress(Crash), item():
        first = {name: routed(name) for name in "ab"}
        raise Crash
    with item():
        assert {name: routed(name) for name in "ba"} == first


def test_a_key_that_is_no_valid_header_is_not_stored_with_that_error(billing, item, tmp_path):
    with item(), pytest.raises(httpx2.LocalProtocolError):
        httpx2.post(f"{billing.url}/v1/chat/completions", json={}, headers={"api-key": "read-from-a-file\n"})
    assert "read-from-a-file" not in (tmp_path / "id.json").read_text()


def test_several_event_loops_can_share_one_async_client(billing, store):
    def ask_from(runner, name):
        with Item(DurableRunConfig("job", name, store=store)):
            request = client.responses.create(model="gpt-5.5", input=name)
            return runner.run(request, context=contextvars.copy_context())

    client = openai.AsyncOpenAI()
    with asyncio.Runner() as first, asyncio.Runner() as second:
        said = [ask_from(runner, str(number)) for number, runner in enumerate([first, second] * 6)]
        first.run(client.close())

    assert len(said) == len(billing.received) == 12


def test_an_error_in_the_client_itself_is_not_retried(item):
    def broken(request):
        sent.append(request)
        raise RuntimeError("Event loop is closed")

    sent, client = [], httpx2.Client(transport=httpx2.MockTransport(broken))
    with item(), pytest.raises(RuntimeError, match="loop is closed"):
        client.post("http://model.test/v1/chat/completions", json={"model": "m", "messages": user("Hi")})

    assert len(sent) == 1


def test_a_librarys_own_retries_do_not_trip_the_streak_before_its_fallback(billing, item, store, no_backoff):
    billing.brain = lambda turn: Refuse(500) if turn.model == "gpt-5.5" else "Hello."
    with item():
        for _ in range(4):
            with pytest.raises(openai.InternalServerError):
                ask(model="gpt-5.5")
        assert ask(model="gpt-5.4-mini") == "Hello."

    assert store.load("id").worst_outcome_status == "ok"


@pytest.mark.parametrize(("reply", "searches"), [(Say(calls=[("search", {})]), 4), ("Hi", 3)])
def test_empty_results_of_a_models_tools_make_no_streak(billing, item, steps, reply, searches):
    billing.brain = lambda turn: reply
    with contextlib.suppress(papayya.WorkloadPaused), item():
        ask()
        for number in range(4):
            papayya.step("search")(lambda number: [])(number)

    assert [step.outcome_status for step in steps()] == ["ok", *["degraded"] * searches]
