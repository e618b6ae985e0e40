"""An evaluation's pages never show a full score beside a failed case."""

import pytest

from papayya import Case, CaseReport, Report, Run, Trace
from papayya.dashboard.eval_scores import metric_counts, overall_score
from papayya.dashboard.renderer import templates
from papayya.evals import EvaluationResult, Status
from papayya.models.interface import Usage

FINISHED = EvaluationResult("run_completed", Status.PASS, "it completed", 1.0)
DONE = EvaluationResult("task_completion", Status.PASS, "Fine.", 1.0)
SKIPPED = EvaluationResult("faithfulness", Status.SKIPPED, "the case has no context")
FAILURES = {
    "It did not finish. The agent failed with KeyError: 1.": [
        EvaluationResult("run_completed", Status.FAIL, "KeyError: 1", 0.0)
    ],
    "It could not be graded on task completion. The judge failed: 500.": [
        FINISHED,
        EvaluationResult("task_completion", Status.ERROR, "the judge failed: 500"),
    ],
    "It failed on tool correctness. The tool refund was not called.": [
        FINISHED,
        DONE,
        EvaluationResult("tool_correctness", Status.FAIL, "refund was not called", 0.0),
    ],
}


def report_of(*cases):
    run = Run("Hi", Trace("t", "job", 1.0), Usage(), "completed", run_id="i")
    reports = [CaseReport(n, Case(f"case {n}"), run, results) for n, results in enumerate(cases)]
    return Report("job", reports, run_id="r", created_at="2026-01-01T00:00:00+00:00")


@pytest.mark.parametrize(("reason", "results"), FAILURES.items())
def test_a_failed_case_lowers_the_score_on_both_pages(reason, results):
    report, common = report_of([FINISHED, DONE, SKIPPED], results), {"notice": "", "tone": "", "waiting": 0}
    listed = templates.get_template("evals.html").render(common, reports=[report])
    page = templates.get_template("eval.html").render(
        common, report=report, regressed=set(), cases=report.cases, following=None
    )

    assert (report.score, overall_score(report)) == (1, 0.5)
    assert ">50%" in listed and ">100%" not in listed
    tiles = page.partition('class="tiles"')[2].partition("<h2>")[0]
    assert "100%" not in tiles.replace('"100%"', "").replace('"100.0%"', "")
    assert reason in page


def test_a_case_without_a_score_is_counted_unless_the_metric_does_not_apply():
    counts = metric_counts(report_of([FINISHED, DONE, SKIPPED], *FAILURES.values()))
    assert [(each.name, each.passed, each.failed, each.ungraded) for each in counts] == [
        ("run_completed", 3, 1, 0),
        ("task_completion", 2, 0, 2),
        ("tool_correctness", 0, 1, 1),
    ]


def test_the_score_is_the_reports_own_if_every_case_passed():
    report = report_of(
        [FINISHED, DONE], [FINISHED, EvaluationResult("task_completion", Status.PASS, "", 0.8)]
    )
    assert overall_score(report) == report.score == 0.9
