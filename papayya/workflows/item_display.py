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
        self._recent_steps: collections.deque[str] = collections.deque(maxlen=_STEPS_SHOWN)

    def add_step(self, request: StepRequest, result: StepResult) -> None:
        self._recent_steps.append(web_ui.step_line(request, result))

    def update(self, state: ItemState) -> None:
        """Update the details. Search attributes and the memo add to history, so they wait for a revision."""
        info = workflow.info()
        workflow.set_current_details(web_ui.details(state, self._agent, self._recent_steps, info.namespace))
        if self._shown_revision == state.snapshot.revision:
            return
        self._shown_revision = state.snapshot.revision
        current = info.typed_search_attributes
        changed = [pair for pair in web_ui.search_attributes(state) if current.get(pair.key) != pair.value]
        if changed:
            workflow.upsert_search_attributes([pair.key.value_set(pair.value) for pair in changed])
        if state.finished or state.snapshot.reason:
            workflow.upsert_memo(web_ui.memo(state))
        elif workflow.memo_value("Outcome", None) is not None:
            workflow.upsert_memo(dict.fromkeys(web_ui.memo(state)))  # The item is running again: clear it.
