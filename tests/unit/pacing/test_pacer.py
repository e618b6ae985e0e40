"""Fleets of pacers against providers' limits, in simulated time."""

import asyncio
import json
import math
import random

import pytest
from limits import AnthropicLimits, OpenAILimits, SilentLimits, TooSoon
from virtual_time import simulate

from papayya.durable._pacing.allowance import Allowance
from papayya.durable._pacing.pacer import Pacer, Permit
from papayya.durable._pacing.shared_state import SharedState
from papayya.models._limits.limit_headers import Quota, read_limits
from papayya.models._limits.throttling import Throttling, read_throttling
from papayya.models._protocols.readings import Reply, Request


def now():
    return asyncio.get_running_loop().time()


class Ledger:
    """One row, which by default takes 10 ms to change."""

    def __init__(self):
        self.stored, self.writes, self.commit_seconds = "{}", 0, 0.005

    async def write_with_retry(self, operation, id, apply):
        await asyncio.sleep(0.005)
        state, result = apply(json.loads(self.stored), 1e9 + now())
        self.stored, self.writes = json.dumps(state), self.writes + 1
        await asyncio.sleep(self.commit_seconds)
        return result


class Fleet:
    def __init__(self, limits, processes=3, latency=(0.5, 2), own=None, refusing=0):
        self.limits, self.ledger, self.chance = limits, Ledger(), random.Random(1)
        self.latency, self.own, self.refusing = latency, own or {}, refusing
        loop = asyncio.get_running_loop()
        self.pacers = [Pacer(SharedState(Allowance, "", self.ledger, loop), loop) for _ in range(processes)]

    async def call(self, pacer, *, is_direct=False):
        tokens_in, tokens_out = self.chance.randint(100, 900), self.chance.randint(50, 350)
        request, refusals = Request(size=3 * tokens_in, reply_limit=400), 0
        while True:
            changed = asyncio.Event()
            demand = pacer.estimator.estimate(request, counts_reply_limit=True)
            permit = Permit(demand=demand, own_limits=self.own, is_direct=is_direct, on_change=changed.set)
            pacer.ask(permit, is_repeat=refusals > 0)
            while not permit.is_granted:
                await changed.wait()
                changed.clear()
            await asyncio.sleep(self.chance.uniform(0.005, 0.05))
            try:
                if self.chance.random() < self.refusing:
                    raise TooSoon({}, {})
                headers = self.limits.arrive(tokens_in, 400)
            except TooSoon as refusal:
                said = read_throttling(refusal.headers, json.dumps(refusal.body))
                pacer.note_answer(permit, read_limits(refusal.headers), said)
                await asyncio.sleep(0 if said.seconds else min(2**refusals, 30))
                refusals += 1
                continue
            await asyncio.sleep(self.chance.uniform(*self.latency))
            pacer.note_answer(permit, read_limits(headers | self.limits.leave(tokens_out)), None)
            usage = Reply(prompt_tokens=tokens_in, completion_tokens=tokens_out, total_tokens=0)
            return pacer.estimator.learn(request, usage)

    def start(self, concurrency=50):
        async def work(pacer):
            while True:
                await self.call(pacer)

        self.tasks = [asyncio.create_task(work(each)) for each in self.pacers for _ in range(concurrency)]
        return self

    def used(self, name, start, end):
        bucket = self.limits.buckets[name]
        return bucket.used_between(start, end) / (bucket.per_minute * (end - start) / 60)


class Summing(OpenAILimits):
    combine = staticmethod(sum)


class Mute(SilentLimits):
    says_when = False


class ByTheClock(SilentLimits):
    """It counts each minute of the clock, and asks to wait for the next."""

    def arrive(self, tokens_in, limit):
        if self.buckets["requests"].used_between(now() // 60 * 60, math.inf) >= 15:
            self.refused.append(now())
            raise self.refusal("requests", 1, 60 - now() % 60)
        self.accepted.append(now())
        self.buckets["requests"].take(1)
        return {}


CASES = {
    "openai": (OpenAILimits, "tokens", {"requests": 5000, "tokens": 200_000}),
    "openai, low tier": (OpenAILimits, "tokens", {"requests": 500, "tokens": 30_000}),
    "openai, requests": (OpenAILimits, "requests", {"requests": 500, "tokens": 10**7}),
    "openai, each second": (OpenAILimits, "tokens", {"requests": 5000, "tokens": 300_000, "window": 1}),
    "openai, summed": (Summing, "tokens", {"requests": 5000, "tokens": 300_000}),
    "anthropic, output": (AnthropicLimits, "output", {"requests": 4000, "input": 10**6, "output": 80_000}),
    "anthropic, input": (AnthropicLimits, "input", {"requests": 4000, "input": 200_000, "output": 400_000}),
    "anthropic, low tier": (AnthropicLimits, "output", {"requests": 500, "input": 100_000, "output": 30_000}),
    "anthropic, each second": (AnthropicLimits, "requests", {"requests": 600, "output": 10**6, "window": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fleet_uses_a_stated_limit_with_few_refusals_even_when_it_halves(case):
    kind, name, options = CASES[case]

    async def scenario():
        fleet = Fleet(limits := kind(now, **options)).start()
        await asyncio.sleep(125)
        before = min(fleet.used(name, 0, 125), fleet.used(name, 65, 125)), limits.refused_share(5)
        limits.set(**{name: options[name] // 2})
        await asyncio.sleep(125)
        return before, (fleet.used(name, 130, 250), limits.refused_share(130))

    for used, refused in simulate(scenario()):
        assert used >= 0.9 and refused < 0.02


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.soak_only) for n in range(1, 10))])
def test_a_limit_that_is_enforced_each_second_is_still_used_in_the_minute_after_it_halves(seed):
    async def scenario():
        fleet = Fleet(limits := OpenAILimits(now, requests=5000, tokens=240_000, window=1))
        fleet.chance.seed(seed)
        fleet.start()
        await asyncio.sleep(65)
        limits.set(tokens=120_000)
        await asyncio.sleep(65)
        return fleet.used("tokens", 70, 130), limits.refused_share(70)

    used, refused = simulate(scenario())
    assert used >= 0.9 and refused < 0.02


@pytest.mark.parametrize("kind", [SilentLimits, Mute])
@pytest.mark.parametrize(
    ("per_minute", "window"),
    [(60, None), *(pytest.param(600, window, marks=pytest.mark.soak_only) for window in (None, 1))],
)
def test_with_no_headers_the_rate_follows_the_refusals_down_and_up(kind, per_minute, window):
    async def scenario():
        fleet = Fleet(limits := kind(now, window, requests=per_minute)).start()
        await asyncio.sleep(200)
        settled = fleet.used("requests", 20, 200), limits.refused_share(20)
        limits.set(requests=2 * per_minute)
        await asyncio.sleep(300)
        return *settled, fleet.used("requests", 380, 500)

    used, refused, later = simulate(scenario())
    assert used >= 0.8 and refused < 0.1 and later >= 0.8


def test_random_refusals_do_not_slow_a_run_to_a_crawl():
    async def scenario(refusing):
        fleet = Fleet(SilentLimits(now, requests=10**6), refusing=refusing).start(5)
        await asyncio.sleep(300)
        return len(fleet.limits.accepted)

    assert simulate(scenario(0.05)) > 0.8 * simulate(scenario(0))


@pytest.mark.parametrize("kind", [Mute, pytest.param(OpenAILimits, marks=pytest.mark.soak_only)])
@pytest.mark.parametrize(("spell", "seconds"), [("refuses half", 20), ("refuses all", 120), ("is slow", 300)])
def test_a_run_regains_its_speed_after_a_spell_of_refusals(kind, spell, seconds):
    async def scenario():
        fleet = Fleet(limits := kind(now, requests=5000), refusing=0.04).start(3)
        await asyncio.sleep(30)
        fleet.refusing = {"refuses half": 0.5, "refuses all": 1}.get(spell, 0.04)
        fleet.limits = Mute(now, 1, requests=60) if spell == "is slow" else limits
        await asyncio.sleep(seconds)
        fleet.limits, fleet.refusing = limits, 0.04
        await asyncio.sleep(120 if seconds < 300 else 240)
        return fleet.used("requests", now() - 30, now()) / fleet.used("requests", 0, 30)

    assert simulate(scenario()) > 0.8


def test_no_minute_goes_unused_when_a_provider_counts_by_the_clock():
    async def scenario():
        fleet = Fleet(limits := ByTheClock(now, requests=15)).start(20)
        await asyncio.sleep(600)
        return fleet.used("requests", 60, 240), fleet.used("requests", 240, 600), limits.refused_share(240)

    early, late, refused = simulate(scenario())
    assert early >= 0.9 and late >= 0.9 and refused < 0.1


@pytest.mark.parametrize("asker", [0, 1], ids=["the same process", "another process"])
def test_a_slow_ledger_does_not_shorten_the_wait_that_the_provider_asked_for(asker):
    async def granted(pacer):
        changed = asyncio.Event()
        permit = Permit(demand={Quota.REQUESTS: 1}, own_limits={}, is_direct=False, on_change=changed.set)
        pacer.ask(permit)
        while not permit.is_granted:
            await changed.wait()
            changed.clear()
        return permit

    async def scenario():
        fleet = Fleet(None, processes=2)
        fleet.ledger.commit_seconds = 1  # The process then believes that the ledger's clock is behind.
        permit = await granted(fleet.pacers[0])
        fleet.ledger.commit_seconds, refused_at = 0.005, now()
        fleet.pacers[0].note_answer(permit, {}, Throttling(seconds=3))
        await asyncio.sleep(0.1)
        await granted(fleet.pacers[asker])
        return now() - refused_at

    assert 3 <= simulate(scenario()) < 3.1


def test_a_limit_that_the_program_sets_holds_in_every_minute_across_processes():
    async def scenario():
        fleet = Fleet(SilentLimits(now, requests=10**6), own={Quota.OWN_REQUESTS: 600}).start()
        await asyncio.sleep(150)
        return [fleet.limits.buckets["requests"].used_between(start, start + 60) for start in range(90)]

    counts = simulate(scenario())
    assert min(counts) >= 570 and max(counts) <= 600


@pytest.mark.parametrize("own", [None, {Quota.OWN_TOKENS: 20_000}])
def test_a_direct_call_does_not_wait_behind_a_backlog(own):
    async def scenario():
        fleet, waits = Fleet(OpenAILimits(now, tokens=30_000), 10, (0, 0), own).start(), []
        for _ in range(10):
            await asyncio.sleep(20)
            began = now()
            await fleet.call(fleet.pacers[0], is_direct=True)
            waits.append(now() - began)
        return waits

    assert max(simulate(scenario())) < 1


def test_what_fits_the_limit_is_not_spread_over_the_minute():
    async def scenario():
        fleet = Fleet(OpenAILimits(now, tokens=30_000), latency=(0.1, 0.1))
        for _ in range(40):
            await fleet.call(fleet.pacers[0])
        return now()

    assert simulate(scenario()) < 40 * 0.2


def test_the_ledger_is_not_written_for_each_request():
    async def scenario():
        fleet = Fleet(OpenAILimits(now, requests=6000, tokens=10**9), latency=(0.1, 0.3)).start()
        await asyncio.sleep(30)
        return fleet.ledger.writes / len(fleet.limits.accepted)

    assert simulate(scenario()) < 0.15


def test_another_program_on_the_same_key_is_left_its_share():
    async def scenario():
        fleet = Fleet(limits := OpenAILimits(now, tokens=200_000)).start()
        for _ in range(1200):
            await asyncio.sleep(0.1)
            limits.buckets["tokens"].take(200_000 / 600 / 2)
        return fleet.used("tokens", 10, 120), limits.refused_share(10)

    used, refused = simulate(scenario())
    assert used >= 0.9 and refused < 0.02


def test_requests_go_on_after_a_ledger_error_that_is_not_retried(caplog):
    async def run():
        async def fail(*arguments):
            raise ValueError("the row is damaged")

        fleet = Fleet(OpenAILimits(now, requests=500, tokens=30_000), processes=1)
        fleet.ledger.write_with_retry = fail
        await asyncio.wait_for(asyncio.gather(*(fleet.call(fleet.pacers[0]) for _ in range(20))), 600)

    simulate(run())
    assert caplog.text.count("the row is damaged") == 1
