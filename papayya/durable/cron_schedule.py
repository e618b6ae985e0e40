"""Checks a cron expression, and translates it for Temporal."""

import zoneinfo
from dataclasses import dataclass
from datetime import datetime

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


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
    def for_temporal(self) -> list[str]:
        """The expressions that make Temporal fire when cron would.

        Given both a day and a weekday, cron fires on either, but Temporal only when both match.
        """
        minute, hour, day, month, weekday = self._fields
        either = not day.startswith("*") and not weekday.startswith("*")
        days = [(day, "*"), ("*", weekday)] if either else [(day, weekday)]
        return [f"{minute} {hour} {one} {month} {other}" for one, other in days]
