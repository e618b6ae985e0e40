"""Guardrails, which are predicates that end a run, and the results that they leave on it."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic
from typing_extensions import TypedDict

from papayya._util.introspection import name_of, signature_of
from papayya.errors import UserError


class Phase(enum.StrEnum):
    """Where a guardrail runs, which decides the value that it is given."""

    INPUT = "input"
    """Before the first model call, on the text of the user's message."""
    OUTPUT = "output"
    """On the text of the final answer, before it is parsed into `output_type`."""
    TOOL_INPUT = "tool_input"
    """Before a tool runs, on a dict of its arguments."""
    TOOL_OUTPUT = "tool_output"
    """After a tool has run, on its result."""

    @property
    def on_tool(self) -> bool:
        """Whether the phase belongs to a tool rather than to an agent."""
        return self in (Phase.TOOL_INPUT, Phase.TOOL_OUTPUT)

    @property
    def on_output(self) -> bool:
        """Whether the phase checks an answer or a result rather than an input."""
        return self in (Phase.OUTPUT, Phase.TOOL_OUTPUT)

    @property
    def title(self) -> str:  # type: ignore[override]
        """How messages name a guardrail of this phase, such as `"Tool input guardrail"`."""
        return f"{self.value.replace('_', ' ').capitalize()} guardrail"


@dataclass(frozen=True)
class BoundGuardrail:
    """A guardrail for one phase, as `check.input` or `check.output` gives it."""

    predicate: Callable[[Any], Any] | None
    """The function. It is `None` in a recorded result whose guardrail the code no longer has."""
    phase: Phase
    """Where it runs. In a tool's `guardrails`, `INPUT` and `OUTPUT` become the tool's phases."""
    name: str
    """The function's name, which labels its steps and spans."""

    def get_name(self) -> str:
        """Return `name`."""
        return self.name


class Guardrail:
    """A predicate, as `@guardrail` returns it. Listed without `.input` or `.output`, it checks both sides."""

    def __init__(self, func: Callable[[Any], Any]) -> None:
        if not callable(func) or isinstance(func, type):
            raise UserError(f"@guardrail goes above a function of one value, not {func!r}.")
        name = name_of(func) or "guardrail"
        try:
            signature_of(func).bind(None)
        except TypeError:
            raise UserError(f"Guardrail {name} must take one argument, the value to check.") from None
        except ValueError:  # A built-in need not have a signature.
            pass
        self.input = self.i = BoundGuardrail(func, Phase.INPUT, name)
        """Checks only the user's message, or a tool's arguments. `i` is short for `input`."""
        self.output = self.o = BoundGuardrail(func, Phase.OUTPUT, name)
        """Checks only the final answer, or a tool's result. `o` is short for `output`."""


def guardrail(func: Callable[[Any], Any]) -> Guardrail:
    """Make a predicate a guardrail, to list in the `guardrails` of an agent, a tool or an MCP server.

    Args:
        func: A sync or async function of one value. A true result trips the guardrail, and the run ends
            with the status `"error"`. `Phase` says which value it is given.

    Raises:
        UserError: `func` is not a function of one value.

    Example:
        @guardrail
        def too_long(text: str) -> bool:
            return len(text) > 2000

        Support(guardrails=[too_long.input]).run_sync(message)
    """
    return Guardrail(func)


Guardrails = dict[Phase, list[BoundGuardrail]]


def bind(entries: object, owner: str, *, on_tool: bool) -> Guardrails:
    """Check a `guardrails` list, and group its entries by the phase that they run in."""
    if entries is not None and not isinstance(entries, list | tuple):
        raise UserError(f"{owner}: guardrails takes a list, as in guardrails=[check.input].")
    phases = (Phase.TOOL_INPUT, Phase.TOOL_OUTPUT) if on_tool else (Phase.INPUT, Phase.OUTPUT)
    bound: Guardrails = {}
    for entry in entries or ():
        if not isinstance(entry, Guardrail | BoundGuardrail):
            shown = name_of(entry) if callable(entry) else repr(entry)
            raise UserError(
                f"{owner}: {shown} in guardrails is no guardrail. Put @guardrail above a function."
            )
        for side in [entry.input, entry.output] if isinstance(entry, Guardrail) else [entry]:
            phase = phases[side.phase.on_output]
            rebound = side if side.phase == phase else BoundGuardrail(side.predicate, phase, side.name)
            bound.setdefault(phase, []).append(rebound)
    return bound


@dataclass(frozen=True)
class GuardrailVerdict:
    """What a guardrail said of one value."""

    output_info: str | None
    """The predicate's docstring, which says what it checks for."""
    tripped: bool
    """Whether the predicate returned a true value."""


@dataclass(frozen=True)
class GuardrailResult:
    """One check by one guardrail during a run."""

    guardrail: BoundGuardrail
    """The guardrail that ran."""
    output: GuardrailVerdict
    """Its verdict."""
    tripped: bool
    """Whether it tripped, as in `output.tripped`."""
    phase: Phase
    """Where it ran."""


@dataclass
class GuardrailResults:
    """The results of a run's guardrails. Index it by `Phase`, or iterate it for the phases that have any."""

    _by_phase: dict[Phase, list[GuardrailResult]] = field(default_factory=dict)

    def record(self, result: GuardrailResult) -> None:
        """Add a result to those of its phase."""
        self._by_phase.setdefault(result.phase, []).append(result)

    def __getitem__(self, phase: Phase) -> list[GuardrailResult]:
        return self._by_phase.get(Phase(phase), [])

    def __iter__(self) -> Iterator[Phase]:
        return iter(self._by_phase)

    def snapshot(self) -> "GuardrailResults":
        """Return a copy that later calls of `record` do not change."""
        return GuardrailResults({phase: list(results) for phase, results in self._by_phase.items()})


class GuardrailAudit:
    """Gives `Run` and `RunState` a property for the guardrail results of each phase."""

    guardrail_results: GuardrailResults
    """The result of every guardrail that ran, whether or not it tripped."""

    @property
    def input_guardrail_results(self) -> list[GuardrailResult]:
        """The results of the guardrails on the user's message."""
        return self.guardrail_results[Phase.INPUT]

    @property
    def output_guardrail_results(self) -> list[GuardrailResult]:
        """The results of the guardrails on the final answer."""
        return self.guardrail_results[Phase.OUTPUT]

    @property
    def tool_input_guardrail_results(self) -> list[GuardrailResult]:
        """The results of the guardrails on tools' arguments."""
        return self.guardrail_results[Phase.TOOL_INPUT]

    @property
    def tool_output_guardrail_results(self) -> list[GuardrailResult]:
        """The results of the guardrails on tools' results."""
        return self.guardrail_results[Phase.TOOL_OUTPUT]


class GuardrailRecord(TypedDict):
    """A `GuardrailResult` as the JSON data that steps, states and reports store."""

    name: str
    phase: Annotated[str, pydantic.AfterValidator(lambda text: Phase(text))]
    info: str | None
    tripped: bool


def results_from(records: Iterable[GuardrailRecord], known: Iterable[BoundGuardrail]) -> GuardrailResults:
    """Turn records into results. Each gets the `known` guardrail with its name and phase, if there is one."""
    by_name = {(each.name, each.phase): each for each in known}
    results = GuardrailResults()
    for record in records:
        name, phase, tripped = record["name"], Phase(record["phase"]), record["tripped"]
        bound = by_name.get((name, phase)) or BoundGuardrail(None, phase, name)
        results.record(GuardrailResult(bound, GuardrailVerdict(record["info"], tripped), tripped, phase))
    return results


def records_of(results: GuardrailResults) -> list[GuardrailRecord]:
    return [
        {"name": r.guardrail.name, "phase": phase.value, "info": r.output.output_info, "tripped": r.tripped}
        for phase in Phase
        for r in results[phase]
    ]
