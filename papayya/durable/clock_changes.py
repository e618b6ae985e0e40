"""Finds when a time zone's clocks change, and the moments that a local time near a change stands for."""

import bisect
import functools
import itertools
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

HOUR = timedelta(hours=1)
_DAY_SECONDS = 24 * 60 * 60


@dataclass(frozen=True)
class ClockChange:
    """The clocks jump from `before` to `after`, which are local times without a zone."""

    before: datetime
    after: datetime
    offset: timedelta
    """The difference from UTC before the change."""

    @property
    def keeps_minutes(self) -> bool:
        """Whether the zone's minutes are those of UTC, both before and after."""
        return not self.offset % HOUR and not (self.after - self.before) % HOUR

    @property
    def hours(self) -> list[datetime]:
        """The start of each local hour that the change skips or repeats any of, and of the hour before."""
        start, end = sorted((self.before, self.after))
        first = start.replace(minute=0) - HOUR
        return list(itertools.takewhile(end.__gt__, (first + n * HOUR for n in itertools.count())))


@functools.lru_cache(maxsize=64)
def clock_changes(timezone: str, years: range) -> list[ClockChange]:
    """The zone's changes in these years, in order."""
    zone = ZoneInfo(timezone)

    def offset(second: int) -> timedelta:
        return datetime.fromtimestamp(second, zone).utcoffset() or timedelta()

    def change_within(day: int) -> ClockChange:
        old, seconds = offset(day), range(day, day + _DAY_SECONDS)
        second = day + bisect.bisect_left(seconds, True, key=lambda each: offset(each) != old)
        moment = datetime.fromtimestamp(second, UTC).replace(tzinfo=None)
        return ClockChange(moment + old, moment + offset(second), old)

    start, end = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (years.start, years.stop))
    days = range(start, end, _DAY_SECONDS)
    return [change_within(day) for day in days if offset(day) != offset(day + _DAY_SECONDS)]


def one_moment(local: datetime, timezone: str) -> datetime:
    """The first time that the clocks show `local`. If they skip it, when they would have shown it."""
    return local.replace(tzinfo=ZoneInfo(timezone)).astimezone(UTC)


def every_moment(local: datetime, timezone: str) -> set[datetime]:
    """Each time that the clocks show `local`. There are two if they repeat it, and none if they skip it."""
    zone = ZoneInfo(timezone)
    candidates = {local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)}
    return {moment for moment in candidates if moment.astimezone(zone).replace(tzinfo=None) == local}
