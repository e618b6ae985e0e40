"""Predicates that end a run, and the record of what they said."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from papayya._util.introspection import name_of, signature_of
from papayya.errors import UserError


class Phase(enum.StrEnum):
    """Where a guardrail runs."""

    INPUT = "input"
    OUTPUT = "output"
    TOOL_INPUT = "tool_input"
    TOOL_OUTPUT = "tool_output"

    @property
    def on_tool(self) -> bool:
        return self in (Phase.TOOL_INPUT, Phase.TOOL_OUTPUT)

    @property
    def on_output(self) -> bool:
        return self in (Phase.OUTPUT, Phase.TOOL_OUTPUT)

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"{self.value.replace('_', ' ').capitalize()} guardrail"


@dataclass(frozen=True)
class BoundGuardrail:
    """A guardrail for one side of an agent or a tool."""

    predicate: Callable[[Any], Any] | None
    """`None` in the record of a guardrail that the code no longer has."""
    phase: Phase
    name: str

    def get_name(self) -> str:
        return self.name


class Guardrail:
    """Listed as it is, it guards both sides. `.input` and `.output` pick one."""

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
        self.output = self.o = BoundGuardrail(func, Phase.OUTPUT, name)


def guardrail(func: Callable[[Any], Any]) -> Guardrail:
    """Make a guardrail of a sync or async `(value) -> bool`. True trips it, which ends the run."""
    return Guardrail(func)


Guardrails = dict[Phase, list[BoundGuardrail]]


def bind(entries: object, owner: str, *, on_tool: bool) -> Guardrails:
    """Sort a `guardrails` list by phase."""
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
    output_info: str | None
    """The predicate's docstring."""
    tripped: bool


@dataclass(frozen=True)
class GuardrailResult:
    guardrail: BoundGuardrail
    output: GuardrailVerdict
    tripped: bool
    phase: Phase


@dataclass
class GuardrailResults:
    """Every guardrail that ran, by phase."""

    _by_phase: dict[Phase, list[GuardrailResult]] = field(default_factory=dict)

    def record(self, result: GuardrailResult) -> None:
        self._by_phase.setdefault(result.phase, []).append(result)

    def __getitem__(self, phase: Phase) -> list[GuardrailResult]:
        return self._by_phase.get(Phase(phase), [])

    def __iter__(self) -> Iterator[Phase]:
        return iter(self._by_phase)

    def snapshot(self) -> "GuardrailResults":
        return GuardrailResults({phase: list(results) for phase, results in self._by_phase.items()})


class GuardrailAudit:
    guardrail_results: GuardrailResults

    @property
    def input_guardrail_results(self) -> list[GuardrailResult]:
        return self.guardrail_results[Phase.INPUT]

    @property
    def output_guardrail_results(self) -> list[GuardrailResult]:
        return self.guardrail_results[Phase.OUTPUT]

    @property
    def tool_input_guardrail_results(self) -> list[GuardrailResult]:
        return self.guardrail_results[Phase.TOOL_INPUT]

    @property
    def tool_output_guardrail_results(self) -> list[GuardrailResult]:
        return self.guardrail_results[Phase.TOOL_OUTPUT]


def results_from(records: Iterable[dict[str, Any]], known: Iterable[BoundGuardrail]) -> GuardrailResults:
    """Each record has a `name`, a `phase`, the `info` and whether it `tripped`."""
    by_name = {(each.name, each.phase): each for each in known}
    results = GuardrailResults()
    for record in records:
        name, phase, tripped = record["name"], Phase(record["phase"]), record["tripped"]
        bound = by_name.get((name, phase)) or BoundGuardrail(None, phase, name)
        results.record(GuardrailResult(bound, GuardrailVerdict(record["info"], tripped), tripped, phase))
    return results


def records_of(results: GuardrailResults) -> list[dict[str, Any]]:
    return [
        {"name": r.guardrail.name, "phase": phase.value, "info": r.output.output_info, "tripped": r.tripped}
        for phase in Phase
        for r in results[phase]
    ]
