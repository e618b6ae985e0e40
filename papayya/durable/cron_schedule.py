"""Checks a cron expression, and translates it for Temporal.

Temporal's calendars go wrong where the clocks change. They fire twice in an hour that repeats, and not at all
in one that is skipped. East of Greenwich they misplace the times in and before a repeated hour, and a change
at midnight can make them mistake the weekday. So such a date is taken out of the expression, and its times
are listed instead.
"""

import zoneinfo
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import TYPE_CHECKING

from papayya.durable.clock_changes import HOUR, ClockChange, clock_changes, every_moment, one_moment

if TYPE_CHECKING:
    from cronsim import CronSim

YEARS_PLANNED = 10

_TEMPORAL_YEARS = range(2000, 2101)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Timetable:
    """When Temporal should fire."""

    timezone: str
    expressions: list[str]
    """Cron expressions in that time zone. A sixth field gives the years."""
    moments: list[datetime] = field(default_factory=list)
    """Single times near changes of the clocks, which the expressions leave out."""


@dataclass(frozen=True)
class Cron:
    """A cron expression in a time zone. Raises `ValueError` if either is invalid."""

    expression: str
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        import cronsim

        fields = self._fields
        try:
            if len(fields) != 5 or any(mark in fields[2] + fields[4] for mark in "L#"):
                raise cronsim.CronSimError("it needs five fields, without L or #")
            cronsim.CronSim(" ".join(fields), datetime.now())
        except cronsim.CronSimError as error:
            raise ValueError(
                f"{self.expression!r} is not a cron expression ({error}). "
                'Give the minute, hour, day, month and weekday, as in "30 6 * * MON".'
            ) from None
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
            if self.timezone != "UTC":
                raise ValueError(
                    f'There is no time zone {self.timezone!r}. Use a name like "Europe/Paris".'
                ) from None

    @property
    def _fields(self) -> list[str]:
        text = str(self.expression).strip()
        return _ALIASES.get(text, text).upper().split()

    @property
    def _parsed(self) -> "CronSim":
        import cronsim

        return cronsim.CronSim(" ".join(self._fields), datetime.now())

    @property
    def values(self) -> list[set[int]]:
        """The minutes, hours, days, months and weekdays that the expression names. Sunday is 0."""
        cron = self._parsed
        return [cron.minutes, cron.hours, cron.days, cron.months, _weekdays(cron)]

    def for_temporal(self, first_year: int) -> Timetable:
        """What makes Temporal fire when cron would, allowing for `YEARS_PLANNED` years of clock changes.

        An expression that matches every hour follows the clocks. Any other fires once for each of its times.
        """
        cron, years = self._parsed, range(first_year, first_year + YEARS_PLANNED)
        changes = [] if self.timezone == "UTC" else clock_changes(self.timezone, years)
        is_constant = self.values[1:] == Cron("* * * * *").values[1:]
        if is_constant and changes and all(change.keeps_minutes for change in changes):
            return Timetable("UTC", self._except_on(cron, []))
        hours = [hour for change in changes if _is_affected(cron, change) for hour in change.hours]
        dates = sorted({hour.date() for hour in hours})
        timetable = Timetable(self.timezone, self._except_on(cron, dates))
        for day in filter(lambda day: _fires_on(cron, day), dates):
            near = [hour for hour in hours if hour.date() == day and hour.hour in cron.hours]
            if others := cron.hours - {hour.hour for hour in near}:
                only_then = f"{day.day} {day.month} * {day.year}"
                timetable.expressions.append(f"{self._fields[0]} {_listed(others)} {only_then}")
            times = [hour.replace(minute=minute) for hour in near for minute in cron.minutes]
            timetable.moments.extend(sorted({each for time in times for each in self._moments(cron, time)}))
        return timetable

    def _moments(self, cron: "CronSim", local: datetime) -> set[datetime]:
        return every_moment(local, self.timezone) if _is_hourly(cron) else {one_moment(local, self.timezone)}

    def _except_on(self, cron: "CronSim", dates: list[date]) -> list[str]:
        """Expressions for every date but these.

        Temporal's own exclusions cannot do this, as they would also exclude the single times. Given both a
        day and a weekday, cron fires on either, but Temporal only when both match.
        """
        minute, hour, day, month, weekday = self._fields
        if not dates:
            pairs = [(day, weekday)] if cron.day_and else [(day, "*"), ("*", weekday)]
            return [f"{minute} {hour} {one} {month} {other}" for one, other in pairs]
        whole_month, years = set(range(1, 32)), {each.year for each in dates}
        periods = [(whole_month, cron.months, set(_TEMPORAL_YEARS) - years)]
        for year in sorted(years):
            months = {each.month for each in dates if each.year == year}
            periods.append((whole_month, cron.months - months, {year}))
            for number in sorted(months & cron.months):
                left_out = {each.day for each in dates if (each.year, each.month) == (year, number)}
                periods.append((whole_month - left_out, {number}, {year}))
        rules = [(cron.days, weekday)] if cron.day_and else [(cron.days, "*"), (whole_month, weekday)]
        return [
            f"{minute} {hour} {_listed(days & allowed)} {_listed(months)} {weekdays} {_listed(years)}"
            for days, months, years in periods
            for allowed, weekdays in rules
            if months and days & allowed
        ]


def _is_hourly(cron: "CronSim") -> bool:
    return len(cron.hours) == 24


def _is_affected(cron: "CronSim", change: ClockChange) -> bool:
    """Whether Temporal could get this expression wrong around this change."""
    skips_midnight = change.before < change.after and change.before.hour == 0
    if skips_midnight and cron.parts[-1] != "*":
        return True
    if _is_hourly(cron) and change.after - change.before == HOUR and change.before.minute == 0:
        return False
    return any(hour.hour in cron.hours and _fires_on(cron, hour.date()) for hour in change.hours)


def _weekdays(cron: "CronSim") -> set[int]:
    return {number % 7 for number in range(8) if number in cron.weekdays}


def _fires_on(cron: "CronSim", day: date) -> bool:
    matches = (day.day in cron.days, day.isoweekday() % 7 in _weekdays(cron))
    return day.month in cron.months and (all(matches) if cron.day_and else any(matches))


def _listed(numbers: Iterable[int]) -> str:
    """Numbers as a cron field, such as `1-7,9`."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][-1] == number - 1:
            ranges[-1][1:] = [number]
        else:
            ranges.append([number])
    return ",".join("-".join(map(str, ends)) for ends in ranges)
