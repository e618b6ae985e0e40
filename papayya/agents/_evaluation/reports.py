"""What an evaluation found."""

import collections
import enum
import statistics
from dataclasses import KW_ONLY, dataclass, field

from papayya._util.display_text import counted, printable
from papayya.agents._evaluation.cases import Case, key_of
from papayya.agents.run_result import Run


class Status(enum.StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    ERROR = "ERROR"
    """The grading broke, so nothing was measured."""
    SKIPPED = "SKIPPED"
    """There was no evidence to grade by."""


@dataclass
class EvaluationResult:
    """One metric's verdict on one case."""

    metric: str
    status: Status
    reason: str
    score: float | None = None

    @property
    def passed(self) -> bool:
        return self.status in (Status.PASS, Status.SKIPPED)


@dataclass
class CaseReport:
    index: int
    case: Case
    run: Run = field(repr=False)
    results: list[EvaluationResult]

    @property
    def id(self) -> str:
        return f"case_{self.index}"

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    @property
    def failure_reason(self) -> str | None:
        return next((f"{each.metric}: {each.reason}" for each in self.results if not each.passed), None)


@dataclass
class Report:
    """`print` it for a summary."""

    agent_name: str
    cases: list[CaseReport] = field(repr=False)
    baseline: dict[str, bool] | None = field(default=None, repr=False)
    """Whether each input passed in this agent's previous report."""
    _: KW_ONLY
    run_id: str | None = None
    """The run whose items the cases were."""
    cost_usd: float | None = None
    """The priced part of what the agent and the judge cost; `None` if all of it is unpriced."""
    created_at: str | None = None

    @property
    def passed(self) -> list[CaseReport]:
        return [case for case in self.cases if case.passed]

    @property
    def failed(self) -> list[CaseReport]:
        return [case for case in self.cases if not case.passed]

    failures = failed

    @property
    def regressions(self) -> list[CaseReport]:
        return [each for each in self.failed if (self.baseline or {}).get(key_of(each.case))]

    @property
    def pass_rate(self) -> float:
        return len(self.passed) / len(self.cases) if self.cases else 0.0

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric's scores."""
        return {name: statistics.fmean(scores) for name, scores in self._scores().items()}

    @property
    def score(self) -> float:
        return self.metrics.get("task_completion", self.pass_rate)

    def _scores(self) -> dict[str, list[float]]:
        scores = collections.defaultdict(list)
        for result in (result for case in self.cases for result in case.results):
            if result.score is not None:
                scores[result.metric].append(result.score)
        return scores

    def __str__(self) -> str:
        scores, regressed = self._scores(), {each.index for each in self.regressions}
        broken = collections.Counter(
            r.metric for case in self.cases for r in case.results if r.status == Status.ERROR
        )
        lines = [f"Evaluation of {self.agent_name}: {counted(len(self.cases), 'case')}"]
        for name in dict.fromkeys([*scores, *broken]):
            mean = f"{statistics.fmean(scores[name]):.0%}" if name in scores else "-"
            errors = f", {counted(broken[name], 'error')}" if broken[name] else ""
            lines.append(f"  {name:<19}{mean:>5}  ({counted(len(scores.get(name, ())), 'case')}{errors})")
        lines.append(f"{len(self.passed)} passed, {len(self.failed)} failed, {len(regressed)} regressed")
        for each in self.failed:
            mark = " (regressed)" if each.index in regressed else ""
            lines += [f"  {each.id}{mark}: {key_of(each.case):.80}", f"    {each.failure_reason:.500}"]
        return "\n".join(map(printable, lines))
