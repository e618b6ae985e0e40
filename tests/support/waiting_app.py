"""The app that the tests of waits share. Each effect starts with its item's tag."""

from servers import until

APP = '''
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Literal

import openai, pydantic

model = openai.OpenAI(max_retries=0)

class Payment(pydantic.BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def is_positive(cls, amount):
        assert amount > 0, "a payment is positive"
        return amount

@step
def note(tag, what): return did(f"{tag} {what}")

# Events

@agent
def collect(tag: str, count: int = 1, timeout: float | None = None, gated: bool = False):
    did(f"{tag} attempt")
    if gated:
        step(wait_for)(tag)
    got = []
    for _ in range(count):
        try:
            got.append(papayya.wait_for("go", timeout))
        except TimeoutError:
            got.append("timed out")
            timeout = None
    return got

@agent
def pay(tag: str, gated: bool = False):
    if gated:
        step(wait_for)(tag)
    payment = papayya.wait_for("paid", type=Payment)
    return [type(payment).__name__, payment.amount]

@step
def with_inner(tag):
    did(f"{tag} top")
    note(tag, "inner")
    return papayya.wait_for("go")

@agent
def in_step(tag: str): return with_inner(tag)

@agent
def unrepeatable(tag: str):
    def once():
        did(f"{tag} top")
        return papayya.wait_for("go")
    return step(once, repeatable=False)()

@agent
async def both(tag: str):
    return await asyncio.gather(papayya.wait_for.aio("a"), papayya.wait_for.aio("b"))

@agent
async def first_of(tag: str):
    tasks = [asyncio.create_task(papayya.wait_for.aio(name, question=f"{name}?")) for name in "ab"]
    [done], [other] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    other.cancel()
    return [done.result(), await papayya.wait_for.aio("last")]

@agent
async def asks_late(tag: str, how: str):
    reply = asyncio.create_task(papayya.wait_for.aio("go"))
    await (asyncio.sleep(1.5) if how == "timer" else asyncio.to_thread(time.sleep, 1.5))
    await asyncio.to_thread(note, tag, "asked")
    return await reply

@agent
def sizes(tag: str):
    size = papayya.wait_for("size", question=f"Which <b>size</b>, {tag}?", type=Literal["S", "M"])
    code = papayya.wait_for("code", question="Your code?")
    return [size, code, papayya.wait_for("n", None, int, question="How many?")]

@tool
def ask_user(question: str) -> str:
    """Ask the user something."""
    return papayya.wait_for("answer", question=question, type=str)

@tool(timeout=3)
async def nap(seconds: float) -> str:
    """Wait a while."""
    await papayya.sleep.aio(seconds)
    return "rested"

@tool(needs_approval=True)
def refund(order: int) -> str:
    """Pay an order back."""
    return did(f"refunded {order}")

@tool(needs_approval=True)
def refund_and_ask() -> str:
    """Pay everything back."""
    return papayya.wait_for("answer", question="Sure?")

@tool
def whose(ctx: papayya.RunContext[Payment]) -> str:
    """Say what was paid."""
    return f"{type(ctx.context).__name__} {ctx.context.amount}"

class Helper(Agent):
    name, model, tools, timeout = "helper", "gpt-6-luna", [ask_user, nap, refund, refund_and_ask, whose], 600

@agent
def through_run_sync(message: str): return Helper().run_sync(message).output

# Approvals of steps

@step(needs_approval=lambda amount: amount > 100)
def transfer(tag: str, amount: int, bank=model):
    assert bank is model
    return did(f"{tag} sent {amount!r}")

@agent
def banker(tag: str, amounts: list[int]):
    def send(amount):
        try:
            return transfer(tag, amount)
        except papayya.ApprovalRejected as rejection:
            return f"rejected: {rejection}"
    with ThreadPoolExecutor() as pool:
        return [each.result() for each in [pool.submit(copy_context().run, send, n) for n in amounts]]

@agent
def hasty(tag: str): return step(did, needs_approval=True, approval_timeout=1)(f"{tag} ran")

@agent
def drifting(tag: str):
    attempt = attempt_of(tag)
    step("keyed", key=1, needs_approval=True)(lambda attempt: did(f"{tag} keyed {attempt}"))(attempt)
    step("unkeyed", needs_approval=True)(lambda attempt: did(f"{tag} unkeyed {attempt}"))(attempt)

# Children

@llm
def ask(text):
    messages = [{"role": "user", "content": text}]
    return model.chat.completions.create(model="gpt-6-luna", messages=messages, max_completion_tokens=10_000)

class Spoilt(Exception):
    pass

def answer_to(text):
    if text.endswith("bad") and not os.path.exists(f"{text.split()[0]}.open"):
        ask(f"{text} first")
        raise Spoilt(text)
    if text.endswith("waits"):
        return papayya.wait_for("go")
    if text.endswith("risky"):
        return transfer(text, 500)
    return ask(text).choices[0].message.content

@agent
def child(text: str):
    did(f"{text.split()[0]} pid {os.getpid()}")
    return answer_to(text)

def fan_out(tag: str, words: list[str], here: bool = False, options: dict = {}):
    ask(f"{tag} before")
    texts = [f"{tag} {word}" for word in words]
    answers = papayya.map((lambda text: answer_to(text)) if here else child, texts, **options)
    ask(f"{tag} after")
    return [repr(each) if isinstance(each, Exception) else each for each in answers]

parent = agent("parent")(fan_out)

@agent
def nests(tag: str, depth: int = 0):
    return papayya.map(nest, [[tag, depth]])[0]

@agent
def nest(given):
    tag, depth = given
    return papayya.map(nest, [[tag, depth - 1]])[0] if depth > 1 else answer_to(tag)

# Bodies that do not simply repeat themselves

def attempt_of(tag):
    did(f"{tag} attempt")
    return open("effects.log").read().count(f"{tag} attempt")

@agent
def changes_elements(tag: str, shrinks: bool):
    attempt = attempt_of(tag)
    return papayya.map(child, [] if shrinks and attempt > 1 else [f"{tag} {attempt}"] * 3)

@agent
async def swaps(tag: str):
    is_first = attempt_of(tag) == 1

    async def later(seconds, fn):
        await asyncio.sleep(seconds)
        return await papayya.map.aio(fn, [10, 20])

    plus, times = later(0.3 * is_first, lambda n: n + 1), later(0.3 * (not is_first), lambda n: n * 100)
    return [await asyncio.gather(plus, times), await papayya.wait_for.aio("go")]

@agent
def slow_child(tag: str):
    return step(wait_for)(tag) or "a child's result"

@agent
async def gives_up(tag: str, on: str):
    first = papayya.map.aio(slow_child, [tag]) if on == "map" else papayya.wait_for.aio("go")
    try:
        got = await asyncio.wait_for(first, 1)
    except TimeoutError:
        got = "gave up"
    return [got, await papayya.wait_for.aio("go")]

@agent
def retries(tag: str):
    return step("fan", retries=1)(lambda: papayya.map(child, [f"{tag} bad"]))()

@agent(budget_usd=0.018)
def frugal(tag):
    step("fan")(lambda: papayya.map(child, [f"{tag} a", f"{tag} b", f"{tag} c"]))()
    papayya.wait_for("go")
    return papayya.map(child, [f"{tag} d", f"{tag} e", f"{tag} f"])

@agent
def calls_frugal(tag: str): return frugal(tag)

@agent
async def impatient(given):
    async with asyncio.timeout(3600):
        return await papayya.map.aio(impatient, [given - 1]) if given else "leaf"

@agent
def fails_once(tag: str):
    try:
        papayya.wait_for("never", 0)
    except TimeoutError:
        got = ["timed out", papayya.wait_for("go")]
    step("check", retries=0)(lambda: open(f"{tag}.open").name)()
    return [*got, papayya.wait_for("go")]

@agent
def uploads(tag: str):
    return step("upload", needs_approval=True)(lambda rows, name: list(rows))((n for n in range(3)), tag)

@agent
def streams(text: str): return streamed(text)

@llm
def streamed(text: str):
    messages = [{"role": "user", "content": text}]
    chunks = model.chat.completions.create(model="gpt-6-luna", messages=messages, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
'''


def effects_of(project, tag):
    return [each.removeprefix(f"{tag} ") for each in project.effects if each.startswith(f"{tag} ")]


def until_parked(project, id, reason):
    """The item's record, once it has no host and waits for this reason."""

    def parked():
        record = project.client.items.get(id)
        assert record["status"] not in ("completed", "failed"), record["traceback"] or record["output"]
        return reason in (record["reason"] or "") and ", on " not in record["reason"] and record

    return until(parked, f"item {id} to park on {reason!r}")
