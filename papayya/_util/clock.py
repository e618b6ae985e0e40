"""The one way that times are written."""

from datetime import UTC, datetime


def timestamp(seconds: float | None = None) -> str:
    """ISO-8601 UTC for these epoch seconds, or for now. The fixed width makes text order time order."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds")
