"""One check for each guarantee, of what the outside record shows against what papayya says."""

import asyncio
import collections
import itertools
import mmap

import pytest
from world import API_KEY


class Evidence:
    def __init__(self, world):
        self.world = world
        self.items = {item["item_id"]: item for item in world.client.items.list()}
        self.events = world.record[:]
        self.steps, self._by_kind = collections.defaultdict(list), collections.defaultdict(list)
        for at, event in enumerate(self.events):
            event["at"] = at
            self._by_kind[event["event"]].append(event)
            if "step" in event:
                self.steps[event["item"], event["step"]].append(event)
        self.histories = asyncio.run(self._histories())

    async def _histories(self):
        temporal, found = await self.world.client.temporal(), {}
        for name, item in self.items.items():
            if item["agent"] == "row" and not name.endswith("00"):
                continue  # One in a hundred will do, since Temporal's whole file is searched for secrets.
            history = await temporal.get_workflow_handle(item["id"]).fetch_history()
            found[name] = b"".join(event.SerializeToString() for event in history.events)
        return found

    def of(self, kind, events=None, **equal):
        return [
            e
            for e in (self._by_kind[kind] if events is None else events)
            if e["event"] == kind and e.items() >= equal.items()
        ]

    def repeats(self):
        """Pairs of attempts at one step, where the first did not end in a provider's error."""
        for events in self.steps.values():
            for first, second in itertools.pairwise(self.of("began", events)):
                between = [e for e in events if first["at"] < e["at"] < second["at"]]
                # A worker that is stopping gives up a step that still waits for its turn at the provider.
                was_waiting = first["step"] == "ask" and not self.of("worked", between)
                was_given_up = was_waiting and self.of("stopped", pid=first["pid"])
                # So does an item whose request the cap refuses.
                raises = (each["at"] for each in self.of("raised"))
                is_own = not self.of("worked", between, pid=first["pid"]) and first["item"].startswith("row-")
                was_given_up = was_given_up or (
                    is_own and any(first["at"] < at < second["at"] for at in raises)
                )
                if not ((first["key"] and self.of("errored", between)) or was_given_up):
                    yield first, second

    def was_cut_off(self, pid, start, end):
        """A lease can still be taken for a moment after its host is back, until it has been renewed."""
        spells = zip(self.of("lost", pid=pid), self.of("back", pid=pid), strict=True)
        moment = _MOMENT * (10 if self.world.rows else 1)
        return any(lost["at"] < end and back["at"] > start - moment for lost, back in spells)


_MOMENT = 30
"""In events. A large run has ten times as many in a second."""


def a_recorded_step_never_runs_again(evidence):
    assert evidence.of("released"), "no item was quarantined"
    for step, events in evidence.steps.items():
        attempts, sightings = evidence.of("began", events), evidence.of("saw", events)
        assert len({each["key"] for each in attempts}) == 1, events
        # A frozen worker's word of an attempt can come late.
        late = [each for each in attempts if sightings and each["at"] > sightings[0]["at"]]
        assert all(evidence.was_cut_off(each["pid"], each["at"], each["at"]) for each in late), events
        if step[1] == "charge":
            releases = evidence.of("released", item=step[0])
            for number, attempt in enumerate(attempts):
                assert number <= sum(each["at"] < attempt["at"] for each in releases), events


def changed_code_strands_nothing(evidence):
    assert evidence.world.version > 0
    assert {item["status"] for item in evidence.items.values()} == {"completed"}
    for name, item in evidence.items.items():
        if item["agent"] == "support":
            refunds = evidence.of("worked", evidence.steps.get((name, "refund"), []))
            assert bool(refunds) == (f"refunded {name}" in item["output"]) == evidence.world.approves(name)
            assert not refunds or evidence.of("decided", item=name)[0]["at"] < refunds[0]["at"]


def no_result_goes_to_another_call(evidence):
    for name, item in evidence.items.items():
        if item["agent"] == "support":
            assert item["output"].startswith(f"{name} ")
            continue
        if item["agent"] == "batched":
            assert item["output"] == f"Re: Re: {name}"
            continue
        for step, result in item["output"].items():
            assert evidence.of("worked", evidence.steps[name, step])
            assert not isinstance(result, tuple) or result[:2] == (name, step)
        assert item["agent"] == "fanout" or item["output"]["ask"].startswith(f"{name} ")


def every_drive_sees_the_same(evidence):
    sightings = {step: evidence.of("saw", events) for step, events in evidence.steps.items()}
    assert any(len(each) > 1 for each in sightings.values()), "no item was driven twice"
    for (name, step), seen in sightings.items():
        if seen:
            [value] = {each["value"] for each in seen}
            assert step == "refuse" or value == repr(evidence.items[name]["output"][step])[:300]


def attempts_repeat_only_after_a_lost_lease(evidence):
    for first, second in evidence.repeats():
        pids = first["pid"], second["pid"]  # A frozen worker's may be heard of second.
        assert any(evidence.was_cut_off(pid, first["at"], second["at"]) for pid in pids), (first, second)


def the_cap_holds_and_can_be_raised(evidence):
    assert evidence.of("raised")
    assert all(each["total"] <= each["cap"] + 1e-12 for each in evidence.of("billed"))
    for cap in evidence.world.caps:
        run = evidence.world.client.runs.get(cap.run)
        assert run["reserved_calls"] == 0
        assert run["cost_usd"] - 1e-9 <= cap.billed_usd <= run["cost_usd"] + run["uncertain_usd"] + 1e-9


def every_wait_has_a_reason(evidence):
    assert evidence.of("waited") and all(each["reason"] for each in evidence.of("waited"))


def values_stay_out_of_history(evidence):
    assert len(evidence.items["pipeline-1"]["output"]["enlarge"]) == 3_200_000
    assert max(map(len, evidence.histories.values())) < 200_000


def credentials_are_nowhere(evidence):
    world = evidence.world
    assert evidence.of("errored")
    kept = [path.read_bytes() for path in world.project.folder.rglob("*") if path.is_file()]
    if world.postgres:
        kept.append(world.postgres.dump(world.project.settings["PAPAYYA_DATABASE_URL"]).encode())
    for path in world.project.temporal.folder.glob("temporal.db*"):
        with path.open("rb") as file:
            kept += [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)] if path.stat().st_size else []
    for secret in (API_KEY, "not-for-printing"):
        assert not any(each.find(secret.encode()) >= 0 for each in [*kept, *evidence.histories.values()])


def the_cost_shown_is_the_cost_billed(evidence):
    """A reply that reached a worker only as it was cut off is covered by the check of the cap."""
    world, checked = evidence.world, 0
    charges = collections.defaultdict(list)
    for charge in evidence.of("charged"):
        charges[charge["item"]].append(charge)
    for name, item in evidence.items.items():
        billed = sum(each["dollars"] for each in charges[name])
        if item["agent"] != "batched":
            assert item["cost_usd"] <= billed + 1e-9, name
            if len(charges[name]) == {"row": 1, "pipeline": 1, "fanout": 0, "support": 2}[item["agent"]]:
                assert item["cost_usd"] == pytest.approx(billed), name
                checked += 1
    assert checked > 0.7 * len(evidence.items)

    in_batches = [item for item in evidence.items.values() if item["agent"] == "batched"]
    asked = collections.Counter(turn.prompt for turn in world.batches.received if turn.in_batch)
    assert len(world.batches.received) == len(asked) == asked.total() == 2 * len(in_batches) > 0
    assert sum(item["cost_usd"] for item in in_batches) == pytest.approx(world.batches.bill)
    assert world.batches.batches.leftovers == []


def limits_and_outages_fail_no_row(evidence):
    assert evidence.of("errored", spell="limited") and evidence.of("errored", spell="down")
    for item in evidence.items.values():
        steps = evidence.world.client.items.steps(item["id"]) if item["outcome"] != "ok" else ()
        assert not any(step["kind"] == "llm" and step["error"] for step in steps), item["item_id"]
    assert not any("outage" in e["reason"] for e in evidence.of("waited"))


ALL = [
    a_recorded_step_never_runs_again,
    changed_code_strands_nothing,
    no_result_goes_to_another_call,
    every_drive_sees_the_same,
    attempts_repeat_only_after_a_lost_lease,
    the_cap_holds_and_can_be_raised,
    every_wait_has_a_reason,
    values_stay_out_of_history,
    credentials_are_nowhere,
    the_cost_shown_is_the_cost_billed,
    limits_and_outages_fail_no_row,
]
