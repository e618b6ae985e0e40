"""The servers, the workers, the provider and the operator of a chaos run, and the record they keep."""

import collections
import contextlib
import dataclasses
import json
import random
import threading
import time
import uuid
from pathlib import Path

from billing_provider import BillingProvider
from limits import SilentLimits, TooSoon
from provider import Provider, calls, chat, error, results
from servers import until

import papayya

API_KEY = "an-api-key-that-must-not-leak"
WORKERS = 3
PRICE = {"prompt_tokens": 0.15e-6, "completion_tokens": 0.60e-6}
CAP_USD_A_ROW = 0.00002
"""About a third of what a row of the large run costs."""
CAP_USD_AN_ITEM = 0.00008
"""About half of what an item of the capped run costs."""


@dataclasses.dataclass
class Cap:
    """Of one run, as the provider and the operator know it."""

    usd: float
    billed_usd: float = 0.0
    run: str | None = None
    is_over: bool = False
    next_look: float = 0


class Record(list):
    """Events in the order they came, each with its time, which helps to explain a failure."""

    def append(self, event):
        super().append({**event, "time": time.time()})


class World:
    def __init__(self, project, postgres, seed, rows):
        self.project, self.postgres, self.seed, self.rows = project, postgres, seed, rows
        self.large_run, self.rows_answered = None, 0
        self.client, self.version = project.client, -1
        self._recorder, self._model = Provider(), Provider()
        self.record = self._recorder.requests = Record()
        """papayya has no part in keeping it."""
        self._model.requests = collections.deque(maxlen=1)
        self._recorder.respond, self._model.respond = self._hear, self._answer
        self._asked, self._money = collections.Counter(), threading.Lock()
        self.runs, self.caps, self._cap_of = {}, [], {}
        self.errors_to_come = 0
        self.spells_to_come, self._spell, self._spell_ends = [], None, 0
        """Each is a kind of trouble and its seconds. It begins with the next request."""
        self._limits = None
        self.batches = BillingProvider()
        self.batches.brain = lambda turn: f"Re: {turn.prompt}"
        self._traps, self.charging = [], None
        """The pid of the worker whose charge is being held, for as long as this stays set."""
        project.settings.update(
            RECORD_URL=self._recorder.url,
            OPENAI_BASE_URL=self._model.url,
            OPENAI_API_KEY=API_KEY,
            BATCHES_URL=f"{self.batches.url}/v1",
            PAPAYYA_BATCH_POLL_SECONDS="5",
            PAPAYYA_WORKLOAD_PAUSE_WINDOW="0",
        )
        self.edit_code()
        self.workers = [self.new_worker() for _ in range(WORKERS)]
        self.veteran = self.workers[-1] if rows else None
        """In a large run, one worker is never killed or replaced, so that a leak of memory would show."""

    def note(self, event, **fields):
        self.record.append({"event": event, **fields})

    @property
    def has_spell(self):
        return time.monotonic() < self._spell_ends or (self.spells_to_come and self.rows_answered < self.rows)

    def chance(self, *about):
        """The same for a seed, whatever order things happen in."""
        return random.Random(repr((self.seed, *about))).random()

    def edit_code(self):
        self.version += 1
        source = Path(__file__).with_name("chaos_app.py").read_text()
        (self.project.folder / "app.py").write_text(
            source.replace("VERSION = 0", f"VERSION = {self.version}")
        )

    def new_worker(self):
        return self.project.worker("--concurrency", "20" if self.rows else "3")

    def submit_large_run(self):
        cap = Cap(self.rows * CAP_USD_A_ROW)
        self._cap_of.update((f"row-{n}", cap) for n in range(self.rows))
        rows = ({"input": f"row-{n}", "item_id": f"row-{n}"} for n in range(self.rows))
        self.large_run = cap.run = self.client.runs.create("row", rows, budget_cents_cap=100 * cap.usd)["id"]
        self.caps.append(cap)

    def submit(self, numbers):
        """A wave of items, as a run of each agent. Those of `support` and `batched` have caps."""
        shares = {"pipeline": (0, 1, 4, 5), "fanout": (2,), "batched": (6,), "support": (3, 7)}
        for agent, remainders in shares.items():
            if names := [f"{agent}-{n}" for n in numbers if n % 8 in remainders]:
                self.runs[self._submitted(agent, names)] = None

    def _submitted(self, agent, names):
        rows = [{"input": name, "item_id": name, "partition_key": name[-1]} for name in names]
        options, cap = {"idempotency_key": names[0], "concurrency_cap": 6}, Cap(len(names) * CAP_USD_AN_ITEM)
        if agent == "support":
            options["budget_cents_cap"] = 100 * cap.usd
            self._cap_of.update(dict.fromkeys(names, cap))
        if agent == "batched":
            options |= {"batch": True, "budget_cents_cap": 10_000}

        def create():
            with contextlib.suppress(papayya.PapayyaError):
                return self.client.runs.create(agent, rows, **options)["id"]

        cap.run = until(create)
        self.caps += [cap] * (agent == "support")
        return cap.run

    def hold_the_next_charge(self):
        self._traps.append(True)

    def approves(self, item):
        return self.chance("approve", item) < 0.7

    def operate(self, spared):
        """One round of what a person would do. It may well meet an outage."""
        with contextlib.suppress(papayya.PapayyaError):
            waiting = [*self.client.items.list(status="paused"), *self.client.items.list(status="quarantine")]
            for item in waiting:
                self.note("waited", item=item["item_id"], reason=item["reason"])
                if item["status"] == "quarantine":
                    self.note("released", item=item["item_id"])
                    self.client.items.release(item["id"])
                elif item["interruptions"] and item["item_id"] != spared:
                    self.note("decided", item=item["item_id"])
                    action = "approve" if self.approves(item["item_id"]) else "reject"
                    getattr(self.client.items, action)(item["id"])
            held = {item["group_id"] for item in waiting if item["pause_reason"] == "budget"}
            for cap in self.caps:
                if cap.is_over or time.monotonic() < cap.next_look:
                    continue
                cap.next_look = time.monotonic() + 10 * (cap.run == self.large_run)  # It is slow to read.
                cap.is_over = (run := self.client.runs.get(cap.run))["status"] == "completed"
                if run["status"] == "budget_exceeded":
                    cap.usd = run["budget_usd"] * 1.5
                    self.note("raised")
                    self.client.runs.resume(cap.run, budget_usd=cap.usd)
                elif cap.run in held:  # An outage cut a resume short.
                    self.client.runs.resume(cap.run)

    def close(self):
        for server in (self._recorder, self._model, self.batches):
            server.shutdown()
            server.server_close()

    def _hear(self, event):
        with contextlib.suppress(IndexError):
            is_spared = self.veteran and self.veteran.pid == event["pid"]
            if (event["event"], event["step"]) == ("began", "charge") and not is_spared and self._traps.pop():
                self.charging = event["pid"]
                until(lambda: not self.charging, seconds=900)
        return {}

    def _answer(self, request):
        system, user, *_ = (each["content"] for each in request["messages"])
        name = "ask" if "tools" not in request else "answer" if results(request) else "plan"
        about = {"item": user, "step": name, "pid": int(system.split()[0])}
        if refusal := self._refusal_in_spell(about):
            return refusal
        self._asked[user, name] += 1
        is_row = user.startswith("row-")
        is_unlucky = self.errors_to_come > 0 or self.chance("error", user, name) < (0.005 if is_row else 0.05)
        if is_unlucky and self._asked[user, name] <= 2:
            self.errors_to_come -= 1
            self.note("errored", **about)
            status = (429, 500, 503)[int(3 * self.chance("status", user))]
            return error(status, f"Not now, {API_KEY}.", {"Retry-After": "0.2"})
        if name != "ask":
            self.note("began", **about, key=None)
        self.note("worked", **about)
        reply = (
            calls(("refund", {"item": user}))
            if name == "plan"
            else chat(" ".join([user, *results(request), uuid.uuid4().hex]))
        )
        reply["usage"] = {
            "prompt_tokens": len(json.dumps(request["messages"])) // 4,
            "completion_tokens": 100,
        }
        dollars = sum(PRICE[kind] * tokens for kind, tokens in reply["usage"].items())
        self.note("charged", item=user, pid=about["pid"], dollars=dollars)
        if user in self._cap_of:
            with self._money:
                self.rows_answered += is_row
                cap = self._cap_of[user]
                cap.billed_usd += dollars
                self.note("billed", total=cap.billed_usd, cap=cap.usd)
        return reply

    def _refusal_in_spell(self, about):
        with self._money:
            if time.monotonic() > self._spell_ends and self.spells_to_come:
                self._spell, seconds = self.spells_to_come.pop(0)
                self._spell_ends, self._limits = (
                    time.monotonic() + seconds,
                    SilentLimits(window=0.5, requests=120),
                )
                self._limits.arrive(0, 0)
        if time.monotonic() > self._spell_ends:
            return None
        if self._spell == "down":
            self.note("errored", **about, spell="down")
            return error(503, f"Not now, {API_KEY}.")
        try:
            self._limits.arrive(0, 0)
        except TooSoon as refusal:
            self.note("errored", **about, spell="limited")
            return 429, refusal.body, {}
        return None
