"""Grades an agent on a dataset of cases. Start an evaluation with `Agent.evaluate` or `papayya eval`."""

from papayya.agents._evaluation.cases import Case, Dataset
from papayya.agents._evaluation.reports import CaseReport, EvaluationResult, Report, Status
from papayya.evals.metrics import DEFAULT_THRESHOLDS
from papayya.evals.report_store import ReportStore

__all__ = [
    "DEFAULT_THRESHOLDS",
    "Case",
    "CaseReport",
    "Dataset",
    "EvaluationResult",
    "Report",
    "ReportStore",
    "Status",
]
