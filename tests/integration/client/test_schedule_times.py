"""When schedules fire around changes of the clocks, as Temporal's server works it out."""

import asyncio
import dataclasses
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from schedule_times import by_the_manual, days_that_clocks_change, on_the_server
from servers import until
from temporalio.client import Client, ScheduleSpec, ScheduleUpdate

import papayya

NEW_YORK, PARIS = "America/New_York", "Europe/Paris"
NEXT_YEAR = datetime.now(UTC).year + 1
DAY = timedelta(days=1)


@pytest.fixture
def schedules(here):
    with papayya.Papayya() as client:
        made = []

        def create(cron, timezone):
            made.append(client.schedules.create("job", cron, timezone=timezone)["id"])
            return made[-1]

        yield create
        for id in made:
            client.schedules.delete(id)


def fires(temporal, id, *periods):
    async def ask():
        client = await Client.connect(temporal.address)
        return [await on_the_server(client, id, *period) for period in periods]

    return asyncio.run(ask())


def on_the_days_of_change(temporal, id, timezone):
    """The local times at which it fires in the night that the clocks go forward, and that they go back."""
    zone = ZoneInfo(timezone)
    days = [day.replace(tzinfo=zone) for day in days_that_clocks_change(timezone, NEXT_YEAR)]
    found = fires(temporal, id, *((day, day + timedelta(hours=4)) for day in days))
    return [" ".join(f"{time.astimezone(zone):%H:%M%Z}" for time in times) for times in found]


@pytest.mark.parametrize(
    ("cron", "timezone", "forward", "back"),
    [
        ("30 1 * * *", NEW_YORK, "01:30EST", "01:30EDT"),
        ("30 2 * * *", PARIS, "03:30CEST", "02:30CEST"),
        ("30 1 * * SUN", PARIS, "01:30CET", "01:30CEST"),
        (
            "30 * * * *",
            NEW_YORK,
            "00:30EST 01:30EST 03:30EDT",
            "00:30EDT 01:30EDT 01:30EST 02:30EST 03:30EST",
        ),
    ],
)
def test_a_time_of_day_fires_once_and_an_hourly_schedule_every_hour(
    temporal, schedules, cron, timezone, forward, back
):
    assert on_the_days_of_change(temporal, schedules(cron, timezone), timezone) == [forward, back]


ZONES = [
    *(NEW_YORK, PARIS, "Europe/London", "Europe/Dublin", "Australia/Sydney", "Africa/Casablanca"),
    *("America/Santiago", "America/Havana", "Atlantic/Azores", "Africa/Cairo", "Asia/Beirut", "America/Nuuk"),
    *("Australia/Lord_Howe", "Pacific/Chatham", "Antarctica/Troll", "America/St_Johns"),
]
CRONS = [
    *(f"30 {hour} * * *" for hour in (0, 1, 2, 3, 23)),
    *("@daily", "@weekly", "@hourly", "*/20 * * * *", "50 0-23 * * SUN", "0 */2 * * *", "*/15 0-3,9 * * *"),
    *("* 0-5 * * *", "5 * * * 0-6", "0 9 * * SAT", "0 9 * * 7", "0 0-2 1-10 * FRI", "0 0-2 */2 3,10,11 SUN"),
]
QUICK = [("0 0-2 1-10 * FRI", NEW_YORK), ("0 9 * * 7", "America/Santiago"), ("@hourly", PARIS)]


@pytest.mark.parametrize(
    ("cron", "timezone"),
    [
        pytest.param(cron, zone, marks=[] if (cron, zone) in QUICK else [pytest.mark.soak_only])
        for zone in ZONES
        for cron in CRONS
    ],
)
def test_temporal_fires_when_the_manual_says(temporal, schedules, cron, timezone):
    days = [day for year in (NEXT_YEAR, NEXT_YEAR + 8) for day in days_that_clocks_change(timezone, year)]
    summer = datetime(NEXT_YEAR + 20, 7, 1, tzinfo=UTC)
    periods = [(day - 3 * DAY, day + 6 * DAY) for day in (*days, summer)]
    spelled_out = {"@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@hourly": "0 * * * *"}.get(cron, cron)

    found = fires(temporal, schedules(cron, timezone), *periods)

    assert found == [by_the_manual(spelled_out, timezone, *period) for period in periods]


def test_a_workers_start_corrects_stored_schedules_and_keeps_the_rest_of_them(temporal, project):
    def store(id, cron):
        """Write the times as 0.1.0 did, or as a person does with Temporal's own tools."""

        def update(input):
            spec = ScheduleSpec(cron_expressions=[cron], time_zone_name=NEW_YORK)
            return ScheduleUpdate(dataclasses.replace(input.description.schedule, spec=spec))

        async def send():
            await (await Client.connect(temporal.address)).get_schedule_handle(id).update(update)

        asyncio.run(send())

    project.write("@agent\ndef job(text: str): return did(text)")
    schedules = project.client.schedules
    old, edited = (schedules.create("job", "30 1 * * *", timezone=NEW_YORK, input="kept")["id"] for _ in "12")
    before = schedules.disable(old)
    store(old, "30 1 * * *")
    store(edited, "45 3 * * *")
    assert on_the_days_of_change(temporal, old, NEW_YORK) == ["01:30EST", "01:30EDT 01:30EST"]
    until(lambda: len(schedules.list()) == 2)

    project.worker()

    until(lambda: on_the_days_of_change(temporal, old, NEW_YORK) == ["01:30EST", "01:30EDT"])
    assert schedules.get(old) == before
    temporal.cli("schedule", "trigger", "--schedule-id", old)
    project.wait_for("kept")
    assert on_the_days_of_change(temporal, edited, NEW_YORK) == ["03:45EDT", "03:45EST"]
    schedules.delete(edited)
