"""Gives a call of `map` inside an item a key that is the same in every attempt, and in a replay."""

import functools
import itertools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from papayya._serialization import digests
from papayya._serialization.identities import Describer
from papayya.durable import active_context
from papayya.durable._records import entries
from papayya.durable._steps import step_runner
from papayya.durable._steps.step_call import RESERVED_PREFIX, Step
from papayya.durable._steps.waiter import Raised, Waiter
from papayya.durable.active_context import ItemHandle
from papayya.durable.agent_spec import AgentSpec

_END = f"{RESERVED_PREFIX}children"


async def identify_call(
    parent: ItemHandle, agent: AgentSpec, given: Iterable[Any], waiter: Waiter
) -> tuple[Iterable[Any], str, str]:
    """Record the call's first step. Returns its elements, its key, and the label for its last step.

    Concurrent calls may come in any order, so they are told apart by their first elements.
    """
    attempt, first = parent._attempt, []
    if attempt.in_branch(active_context.scope_in(attempt)):
        first = list(itertools.islice(rest := iter(given), 1))
        given = given if isinstance(given, Sequence) else itertools.chain(first, rest)

    def own_key(agent: str) -> str:
        call = active_context.scope_in(attempt).call
        assert call is not None
        return call.key

    traits = None if agent.is_declared else _traits_of(agent.fn)

    def identity(describer: Describer) -> list[str]:
        return [agent.name, digests.fingerprint(describer.describe([traits, first]))]

    describer = Describer()
    step = Step(
        label=entries.MAP,
        fn=own_key,
        key=identity(describer),
        coarse_key=identity(Describer(is_coarse=True)) if describer.has_told_repeats_apart else None,
        inline=True,
        internal=True,
        retries=0,
    )
    key, entry = await step_runner.execute_for_entry(parent, step, (agent.name,), {}, waiter)
    if isinstance(key, Raised):
        raise key.error
    assert entry is not None
    return given, key, _END + entry.label.rpartition(entries.MAP)[2]


def _traits_of(fn: Any) -> list[Any]:
    """What tells a plain function from others of its name: where it is, and what it has captured."""
    if isinstance(fn, functools.partial):
        return [fn.args, fn.keywords, _traits_of(fn.func)]
    if not hasattr(fn, "__qualname__"):  # An object that can be called.
        return [fn]
    found = [
        getattr(fn, name, None) for name in ("__qualname__", "__self__", "__defaults__", "__kwdefaults__")
    ]
    if fn.__name__ == "<lambda>":
        found.append(_code_of(fn.__code__))
    for cell in getattr(fn, "__closure__", None) or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return found


def _code_of(code: types.CodeType) -> list[Any]:
    constants = [_code_of(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, constants]
