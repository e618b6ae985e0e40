"""Formats the times that papayya stores and shows."""

from datetime import UTC, datetime


def timestamp(seconds: float | None = None) -> str:
    """The time in ISO 8601 and UTC, now by default. Its width is fixed, so timestamps sort as text."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="microseconds")
