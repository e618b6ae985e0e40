"""Runs of `map` that a test starts, and then watches."""

import contextlib

from servers import until

import papayya
from papayya._util.threads import in_thread


def start_map(fn, rows, id, **options):
    """Returns the future of the results. The run's id is also its agent's name, so no test shares a fence."""
    return in_thread(lambda: run_map(fn, rows, id, **options), name="map")


def run_map(fn, rows, id, **options):
    return papayya.map(
        fn, rows, **{"run_id": id, "agent": id, "concurrency": 5, "on_error": "continue", **options}
    )


def record_of(id):
    with contextlib.suppress(papayya.PapayyaAPIError):
        return papayya.Papayya().runs.get(id)
    return {}


def until_reason(id, words):
    """The run's record, once its reason has these words."""
    return until(
        lambda: words in ((run := record_of(id)).get("reason") or "") and run, f"the reason {words!r}"
    )


def texts(count):
    return [f"row {number}" for number in range(count)]


def replies(rows):
    return [f"Re: {row}" for row in rows]
