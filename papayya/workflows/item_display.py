"""Keeps what Temporal's Web UI shows of an item's workflow up to date."""

import collections

from temporalio import workflow

from papayya.workflows import web_ui
from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import StepRequest, StepResult

_STEPS_SHOWN = 20


class ItemDisplay:
    def __init__(self, agent: str) -> None:
        self._agent, self._shown_revision = agent, 0
        self._new_steps = collections.deque[tuple[StepRequest, StepResult]](maxlen=_STEPS_SHOWN)
        self._step_lines = collections.deque[str](maxlen=_STEPS_SHOWN)

    def add_step(self, request: StepRequest, result: StepResult) -> None:
        self._new_steps.append((request, result))

    def update_details(self, state: ItemState) -> None:
        self._step_lines.extend(web_ui.step_line(*step) for step in self._new_steps)
        self._new_steps.clear()
        namespace = workflow.info().namespace
        workflow.set_current_details(web_ui.details(state, self._agent, self._step_lines, namespace))

    def update_history(self, state: ItemState) -> None:
        """Update the search attributes and the memo. Each change is an event, so they wait for a revision."""
        if self._shown_revision == state.snapshot.revision:
            return
        self._shown_revision = state.snapshot.revision
        current = workflow.info().typed_search_attributes
        changed = [pair for pair in web_ui.search_attributes(state) if current.get(pair.key) != pair.value]
        if changed:
            workflow.upsert_search_attributes([pair.key.value_set(pair.value) for pair in changed])
        if state.finished or state.snapshot.reason:
            workflow.upsert_memo(web_ui.memo(state))
        elif workflow.memo_value("Outcome", None) is not None:
            workflow.upsert_memo(dict.fromkeys(web_ui.memo(state)))  # The item is running again: clear it.
