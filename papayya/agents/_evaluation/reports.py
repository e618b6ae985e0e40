"""The report of an evaluation, and the results in it."""

import collections
import enum
import statistics
from dataclasses import KW_ONLY, dataclass, field

from papayya._util.display_text import counted, printable
from papayya.agents._evaluation.cases import Case, key_of
from papayya.agents.run_result import Run


class Status(enum.StrEnum):
    """How one case did on one metric."""

    PASS = "PASS"
    """The score reached the metric's threshold."""
    FAIL = "FAIL"
    """The score is below the metric's threshold."""
    ERROR = "ERROR"
    """The judge failed, so there is no score. The case does not pass."""
    SKIPPED = "SKIPPED"
    """The metric does not apply, as when the case has no `expected` answer. The case can still pass."""


@dataclass
class EvaluationResult:
    """One metric's verdict on one case."""

    metric: str
    """The metric's name, such as `task_completion`."""
    status: Status
    """Whether the metric passed, failed, was skipped or could not be graded."""
    reason: str
    """Why, in the words of the judge or of papayya."""
    score: float | None = None
    """From 0 to 1, or `None` if the status is `SKIPPED` or `ERROR`."""

    @property
    def passed(self) -> bool:
        """Whether the status is `PASS` or `SKIPPED`."""
        return self.status in (Status.PASS, Status.SKIPPED)


@dataclass
class CaseReport:
    """How the agent did on one case."""

    index: int
    """The case's position in the dataset, from 0."""
    case: Case
    """The case that was run."""
    run: Run = field(repr=False)
    """The agent's run on the case."""
    results: list[EvaluationResult]
    """Each metric's result. A run that did not complete has only `run_completed`."""

    @property
    def id(self) -> str:
        """A name such as `case_0`. It is also the `item_id` of the case's item."""
        return f"case_{self.index}"

    @property
    def passed(self) -> bool:
        """Whether every metric passed or was skipped."""
        return all(result.passed for result in self.results)

    @property
    def failure_reason(self) -> str | None:
        """The name and reason of the first metric that did not pass, or `None` if the case passed."""
        return next((f"{each.metric}: {each.reason}" for each in self.results if not each.passed), None)


@dataclass
class Report:
    """The result of `Agent.evaluate`. Print it for a summary.

    Example:
        ```python
        report = await Support().evaluate(Dataset.from_jsonl("cases.jsonl"))
        print(report)
        assert not report.regressions
        ```
    """

    agent_name: str
    """The name of the agent that was evaluated."""
    cases: list[CaseReport] = field(repr=False)
    """Each case's results, in the dataset's order."""
    baseline: dict[str, bool] | None = field(default=None, repr=False)
    """Whether each input passed in this agent's previous report, or `None` if this is its first."""
    _: KW_ONLY
    run_id: str | None = None
    """The id of the run that has an item for each case. `db.evals().get` finds the report by it."""
    cost_usd: float | None = None
    """What the priced calls of the agent and the judge cost, in dollars, or `None` if none had a price."""
    created_at: str | None = None
    """When the evaluation finished, in ISO 8601 format and UTC."""

    @property
    def passed(self) -> list[CaseReport]:
        """The cases that passed."""
        return [case for case in self.cases if case.passed]

    @property
    def failed(self) -> list[CaseReport]:
        """The cases that did not pass. `failures` is another name for this."""
        return [case for case in self.cases if not case.passed]

    failures = failed

    @property
    def regressions(self) -> list[CaseReport]:
        """The failed cases whose input passed in the agent's previous report."""
        return [each for each in self.failed if (self.baseline or {}).get(key_of(each.case))]

    @property
    def pass_rate(self) -> float:
        """The share of the cases that passed, from 0 to 1. It is 0 if there are no cases."""
        return len(self.passed) / len(self.cases) if self.cases else 0.0

    @property
    def metrics(self) -> dict[str, float]:
        """The mean score of each metric, by name, over the cases that have a score for it."""
        return {name: statistics.fmean(scores) for name, scores in self._scores().items()}

    @property
    def score(self) -> float:
        """The mean score of `task_completion` or, if no case has one, the pass rate."""
        return self.metrics.get("task_completion", self.pass_rate)

    def _scores(self) -> dict[str, list[float]]:
        scores = collections.defaultdict(list)
        for result in (result for case in self.cases for result in case.results):
            if result.score is not None:
                scores[result.metric].append(result.score)
        return scores

    def __str__(self) -> str:
        scores, regressed = self._scores(), {each.index for each in self.regressions}
        results = (result for case in self.cases for result in case.results)
        broken = collections.Counter(result.metric for result in results if result.status == Status.ERROR)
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
