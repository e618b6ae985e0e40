"""Finds a rate that a provider accepts, from refusals that its headers do not explain.

Time is cut into periods. After a period with many refusals, the rate falls to what was accepted in it.
After a period with none it rises, at first slowly and then faster.

The provider may only have been overloaded for a while. So from time to time there is a trial, in which the
rate doubles until requests are refused, but never past a stated limit. Trials get rarer for as long as they
find the same limit.
"""

from dataclasses import dataclass

_MIN_REFUSALS = 3
_HIGH_SHARE = 0.2
_RANDOM_SHARE = 0.08
"""Some providers refuse a few requests at any rate. Below this share, the rate falls only a little."""
_PERIOD_SECONDS, _PERIOD_REQUESTS = 2, 10
_FASTEST_RISE, _RISE_PAST_STATED = 0.1, 0.01
_IDLE_SECONDS = 60
_NEAR_STATED, _STEADY_PERIODS = 0.93, 30
"""A rate that is this near a stated limit is probably right, so it rises only after this many periods."""
_MIN_TRIAL_GAP_SECONDS, _MAX_TRIAL_GAP_SECONDS = 20, 180
_KEPT_SECONDS = 600
"""How long a rate is kept after the last refusal."""


@dataclass
class Adaptation:
    """Rates are per minute, in the unit of the requests' weights. A stated limit is the rate 1."""

    since: float = 0
    sent: int = 0
    refused: int = 0
    sent_weight: float = 0
    refused_weight: float = 0

    accepted_rate: float | None = None
    """The rate that the provider was last seen to accept while it refused more."""
    refused_share: float = 0
    """A running average over the latest periods."""
    clean_periods: int = 0
    refused_at: float = 0
    cut_at: float = 0

    is_in_trial: bool = False
    tried_from: float = 0
    """The rate at which the latest trial began."""
    trial_gap: float = 0
    """The seconds from one trial to the next."""
    trial_at: float = 0
    """When the next trial is due."""

    def count(self, sent: list[float], refused: list[float], now: float) -> None:
        if not self.refused and (not self.sent or now - self.since > _IDLE_SECONDS):
            self._begin_period(now)
        self.sent, self.sent_weight = self.sent + len(sent), self.sent_weight + sum(sent)
        self.refused, self.refused_weight = self.refused + len(refused), self.refused_weight + sum(refused)
        self.refused_at = now if refused else self.refused_at

    def next_rate(self, rate: float | None, now: float, *, has_limits: bool) -> float | None:
        """The rate to keep to from now on, or `None` for no limit."""
        if now - self.refused_at > _KEPT_SECONDS:
            self.accepted_rate, self.refused, self.is_in_trial, self.trial_gap = None, 0, False, 0
            return None
        if rate is not None and self.is_in_trial:
            return self._continue_trial(rate, now, has_limits=has_limits)
        if rate is not None and (not has_limits or 2 * rate <= 1):
            self._schedule_trial_of_a_new_limit(rate, now)
            if now >= self.trial_at:
                return self._begin_trial(rate, now)
        seconds, before = now - self.since, rate or 0
        if has_limits and self.accepted_rate:  # More than the limit is accepted only in a burst.
            self.accepted_rate = min(self.accepted_rate, max(before, 1))
        if rate is None and has_limits and self.refused >= _MIN_REFUSALS:
            # The limit is probably enforced in short windows, so it is enough to space the requests evenly.
            rate, self.accepted_rate, self.cut_at = 1.0, 1.0, now
        elif seconds >= 1 and self.refused >= max(_MIN_REFUSALS, _HIGH_SHARE * self.sent):
            rate, self.cut_at = self._after_many_refusals(rate, seconds / 60), now
        elif rate is not None and seconds >= 1 and self.sent >= 2 and self._is_far_below_accepted(rate):
            rate = min(2 * rate, self.accepted_rate or 2 * rate)
        elif rate is not None and seconds >= _PERIOD_SECONDS and self.sent >= _PERIOD_REQUESTS:
            rate = self._after_few_refusals(rate, seconds / 60)
        elif rate is not None or seconds < _IDLE_SECONDS:
            return rate
        if self.refused:
            self.clean_periods = -_STEADY_PERIODS if has_limits and (rate or 0) >= _NEAR_STATED else 0
        if rate is not None and has_limits and rate >= 1:
            rate = self._at_or_past_stated(before, rate)
        self._begin_period(now)
        return rate

    def rate_after_a_pause(self, rate: float, now: float) -> float:
        """The rate to go on with once the provider has asked for a pause. A trial in progress has failed.

        A provider that counts by the minute accepts any rate until the minute's limit is used up. So the
        rates that passed in the trial prove nothing.
        """
        return self._end_trial(self.tried_from, now) if self.is_in_trial else rate

    def forget_refusals(self, now: float) -> None:
        """A stated limit has changed, which explains the refusals of the requests that were sent so far."""
        self.cut_at = now
        self._begin_period(now)

    def _at_or_past_stated(self, before: float, rate: float) -> float:
        """A rate stops at the stated limit. Later it creeps past, in case the estimates are too high."""
        if before >= 1:
            return min(rate, before * (1 + _RISE_PAST_STATED))
        self.clean_periods = -_STEADY_PERIODS
        return 1.0

    def _schedule_trial_of_a_new_limit(self, rate: float, now: float) -> None:
        """A limit is new if it is the first, or if the rate has halved since the last trial."""
        if not self.trial_gap or rate < self.tried_from / 2:
            self.tried_from, self.trial_gap = rate, _MIN_TRIAL_GAP_SECONDS
            self.trial_at = now + self.trial_gap

    def _begin_trial(self, rate: float, now: float) -> float:
        self.is_in_trial, self.tried_from, self.cut_at = True, rate, now
        self._begin_period(now)
        return 2 * rate

    def _continue_trial(self, rate: float, now: float, *, has_limits: bool) -> float:
        seconds = now - self.since
        if self.refused >= max(2, _HIGH_SHARE * self.sent):
            # Go back two doublings. The last one may have passed only because the provider allows bursts.
            return self._end_trial(max(rate / 4, self.tried_from), now)
        needed = 6 if self.refused else 3 if seconds < 5 else 1  # One refusal may be chance.
        if seconds < 1 or self.sent < needed:
            return rate
        if has_limits and rate >= 1:
            return self._end_trial(1.0, now)
        rate = max(rate, min(2 * rate, 4 * self.sent_weight * 60 / seconds))
        self._begin_period(now)
        return min(rate, 1.0) if has_limits else rate

    def _end_trial(self, rate: float, now: float) -> float:
        """The next trial is later than this one was, unless this one gained much or nothing gets through."""
        refuses_all = self.refused and self.tried_from < 1.5 * self._slowest_rate()
        if rate >= 4 * self.tried_from:
            self.trial_gap = _MIN_TRIAL_GAP_SECONDS
        elif not refuses_all:
            self.trial_gap = min(3 * self.trial_gap, _MAX_TRIAL_GAP_SECONDS)
        self.is_in_trial, self.trial_at, self.cut_at = False, now + self.trial_gap, now
        self.accepted_rate, self.clean_periods = rate, 0
        self._begin_period(now)
        return rate

    def _is_far_below_accepted(self, rate: float) -> bool:
        return not self.refused and (self.accepted_rate is None or rate < 0.8 * self.accepted_rate)

    def _after_many_refusals(self, rate: float | None, minutes: float) -> float:
        accepted = max(self.sent_weight - self.refused_weight, 0) / minutes
        if self.sent - self.refused >= _MIN_REFUSALS:
            self.accepted_rate = accepted
        before = rate or max(self.sent_weight, self.refused_weight) / minutes
        return max(min(accepted, 0.95 * before), before / 4, self._slowest_rate())

    def _slowest_rate(self) -> float:
        """The rate of four requests a minute, each as heavy as the average one that was refused."""
        return 4 * self.refused_weight / self.refused

    def _after_few_refusals(self, rate: float, minutes: float) -> float:
        self.refused_share += 0.2 * (self.refused / self.sent - self.refused_share)
        if self.refused:
            if self.refused_share > _RANDOM_SHARE:
                self.accepted_rate = (self.sent_weight - self.refused_weight) / minutes
            return min(rate, max(0.96 * rate, 0.9 * (self.accepted_rate or 0)))
        if self.sent_weight / minutes < 0.8 * rate:  # The rate was not what held the requests back.
            return rate
        self.clean_periods += 1
        self.accepted_rate = max(0.95 * rate, self.accepted_rate or 0)
        return rate * (1 + min(0.002 * 2.0 ** min(self.clean_periods, 10), _FASTEST_RISE))

    def _begin_period(self, now: float) -> None:
        self.since, self.sent, self.refused, self.sent_weight, self.refused_weight = now, 0, 0, 0, 0
