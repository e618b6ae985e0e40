"""Telling an outage from a bad row."""

import dataclasses

import pytest

from papayya.durable._pacing.health import Finding, Health, Success, Trouble


class Endpoint:
    """Each event takes a second."""

    def __init__(self):
        self.health, self.now, self.troubles = Health(), 1000.0, {}

    def tick(self, seconds=1, successes=()):
        self.now += seconds
        self.health.advance(self.now, successes)

    def succeed(self, count=1, *, took=0.5, is_recovery=False):
        self.tick(successes=[Success(self.now + 1 - took, self.now + 1, is_recovery)] * count)

    def fail(self, *calls, **traits):
        for call in calls:
            self.tick()
            trouble = dataclasses.replace(self.troubles.get(call, Trouble(call=call)), **traits)
            self.troubles[call] = self.health.note_failure(trouble, "status 500")
        return self.finding(calls[-1])

    def finding(self, call):
        return self.health.finding(self.troubles[call])


@pytest.fixture
def endpoint():
    return Endpoint()


def test_two_calls_that_keep_failing_mean_an_outage_until_a_new_request_succeeds(endpoint):
    assert endpoint.fail("a", "b") is Finding.UNCLEAR
    assert endpoint.fail("a") is Finding.DOWN
    endpoint.succeed(took=60)
    assert endpoint.finding("b") is Finding.DOWN
    endpoint.succeed()
    assert endpoint.health.down_since is None


def test_one_call_is_enough_only_if_no_request_can_cause_its_error(endpoint):
    assert endpoint.fail("a", "a", "a") is Finding.UNCLEAR
    assert Endpoint().fail("a", "a", is_unavailable=True) is Finding.DOWN


@pytest.mark.parametrize("is_unavailable", [False, True])
def test_rows_whose_neighbours_succeed_are_to_blame_even_once_they_are_alone(endpoint, is_unavailable):
    for _ in range(2):
        endpoint.fail("a", "b", is_unavailable=is_unavailable)
        endpoint.succeed()
    assert endpoint.fail("a", "b", "a", "b") is Finding.OWN


def test_the_last_rows_of_a_run_are_judged_by_those_that_were_in_flight_beside_them(endpoint):
    endpoint.fail("a", "b")
    endpoint.succeed(8, took=30)
    assert endpoint.fail("a", "b") is Finding.OWN


def test_slow_requests_from_before_an_outage_do_not_hide_it(endpoint):
    for call in "abcdef":  # Each that succeeds makes room for a row that fails.
        endpoint.fail(call)
        endpoint.succeed(took=60)
    assert endpoint.fail("e", "f") is Finding.DOWN


def test_failures_that_others_recover_from_are_passing(endpoint):
    endpoint.fail("a")
    endpoint.succeed(is_recovery=True)
    assert endpoint.fail("a") is Finding.PASSING and endpoint.troubles["a"].vouches == 0


def test_one_success_in_mid_outage_does_not_put_the_blame_on_the_rows_that_waited(endpoint):
    endpoint.fail("a", "b", "a")
    endpoint.succeed()
    assert endpoint.fail("a", "b", "a", has_waited=True) is Finding.DOWN


def test_rows_that_failed_in_an_earlier_pass_are_no_evidence(endpoint):
    assert endpoint.fail("a", "b", "a", "b", failed_before=True) is Finding.OWN


def test_probes_go_one_at_a_time_ever_more_gently_and_are_given_up_in_the_end(endpoint):
    endpoint.fail("a", "b", "a")
    began, probes = endpoint.now, []
    while endpoint.health.down_since is not None:
        endpoint.tick()
        if endpoint.health.take_probe(patience=120):
            assert not endpoint.health.take_probe(patience=120)
            probes.append(endpoint.now - began)
            endpoint.fail("a", has_waited=True)
    assert probes[:5] == [1, 4, 10, 22, 38] and probes[-1] - probes[-2] == 16
    assert 120 < endpoint.health.given_up_at - began < 123


def test_an_outage_that_nobody_waits_for_is_forgotten(endpoint):
    endpoint.fail("a", "b", "a")
    endpoint.tick(600)
    assert endpoint.fail("c") is Finding.UNCLEAR
