"""Grades an agent on a dataset of cases."""

from papayya.evals.cases import Case, Dataset
from papayya.evals.metrics import DEFAULT_THRESHOLDS
from papayya.evals.report_store import ReportStore
from papayya.evals.reports import CaseReport, EvaluationResult, Report, Status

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
