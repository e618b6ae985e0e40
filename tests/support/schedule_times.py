"""When Temporal would fire a schedule, and when it should."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest


async def on_the_server(temporal, id, start, end):
    request = ListScheduleMatchingTimesRequest(namespace=temporal.namespace, schedule_id=id)
    request.start_time.FromDatetime(start)
    request.end_time.FromDatetime(end)
    found = await temporal.workflow_service.list_schedule_matching_times(request)
    times = [time.ToDatetime(UTC) for time in found.start_time]
    is_cut = len(times) == 1000  # The server lists no more at once.
    return times + (await on_the_server(temporal, id, times[-1], end) if is_cut else [])


def by_the_manual(cron, timezone, start, end):
    """Works through every local time that the expression names, with no knowledge of when clocks change."""
    zone, day, found = ZoneInfo(timezone), timedelta(days=1), set()
    times = CronSim(cron, start.replace(tzinfo=None) - day)
    for local in times:
        if local > end.replace(tzinfo=None) + day:
            break
        moments = [local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)]
        if len(times.hours) < 24:
            found.add(moments[0])
        else:
            found.update(each for each in moments if each.astimezone(zone).replace(tzinfo=None) == local)
    return sorted(each for each in found if start < each <= end)


def days_that_clocks_change(timezone, year):
    zone, day = ZoneInfo(timezone), timedelta(days=1)
    days = (datetime(year, 1, 1, tzinfo=UTC) + n * day for n in range(365))
    return [
        each
        for each in days
        if each.astimezone(zone).utcoffset() != (each + day).astimezone(zone).utcoffset()
    ]
