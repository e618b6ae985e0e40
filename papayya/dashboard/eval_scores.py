"""The scores on an evaluation's pages.

`Report.score` and `Report.metrics` are means over the cases that have a score. A case that did not finish, or
whose judge failed, has none, and `Report.score` looks at one metric only. So both can be 100% in a report
with failed cases. The figures here count every case.
"""

import statistics
from dataclasses import dataclass

from papayya.evals import CaseReport, Report, Status


@dataclass(frozen=True, kw_only=True)
class MetricCounts:
    """How the cases did on one metric. Those that it does not apply to are left out."""

    name: str
    passed: int
    failed: int
    ungraded: int
    """The cases that did not finish, or whose judge failed."""
    mean: float | None
    """The mean score of the cases that were graded."""

    @property
    def size(self) -> int:
        return self.passed + self.failed + self.ungraded


def overall_score(report: Report) -> float:
    """The mean of the cases' scores, from 0 to 1. It is below 1 if any case failed."""
    return statistics.fmean(map(_score_of, report.cases)) if report.cases else 0.0


def metric_counts(report: Report) -> list[MetricCounts]:
    """The counts of each metric that applies to some case."""
    results = [result for case in report.cases for result in case.results]
    by_case = [{result.metric: result.status for result in case.results} for case in report.cases]
    unfinished = [each for each in by_case if each.get("run_completed") == Status.FAIL]
    counts, means = [], report.metrics
    for name in dict.fromkeys(result.metric for result in results if result.status != Status.SKIPPED):
        statuses = [each.get(name) for each in by_case]
        passed, failed = statuses.count(Status.PASS), statuses.count(Status.FAIL)
        ungraded = statuses.count(Status.ERROR) + sum(name not in each for each in unfinished)
        counts.append(
            MetricCounts(name=name, passed=passed, failed=failed, ungraded=ungraded, mean=means.get(name))
        )
    return counts


def _score_of(case: CaseReport) -> float:
    """The case's score for task completion or, if it failed, the lowest score that it failed with."""
    if not case.passed:
        return min(result.score or 0.0 for result in case.results if not result.passed)
    scores = {result.metric: result.score for result in case.results if result.score is not None}
    return scores.get("task_completion", 1.0)
