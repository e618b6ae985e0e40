"""papayya's own counters. They are served with the metrics of Temporal's runtime."""

from temporalio.common import MetricMeter

from papayya._ledger.rows.item_rows import ItemRow
from papayya._redaction.credentials import shorten
from papayya.durable._records.entries import nanos_of
from papayya.durable.types import TaskEntry


class Metrics:
    def __init__(self, meter: MetricMeter) -> None:
        self._attempts = meter.create_counter("papayya_items", "Times that an item ended or parked")
        self._steps = meter.create_counter("papayya_steps", "Steps recorded")
        self._tokens = meter.create_counter("papayya_tokens", "Tokens of model calls")
        self._cost = meter.create_counter("papayya_cost_nanodollars", "The priced cost of model calls")

    def count_step(self, agent: str, entry: TaskEntry) -> None:
        labels = {"agent": shorten(agent)}
        self._steps.add(1, {**labels, "kind": shorten(entry.kind or "step"), "outcome": entry.outcome_status})
        if entry.llm_total_tokens or entry.cost_usd:
            labels["model"] = shorten(entry.llm_model or "")
            self._tokens.add(entry.llm_total_tokens or 0, labels)
            self._cost.add(nanos_of(entry), labels)

    def count_item(self, row: ItemRow) -> None:
        self._attempts.add(1, {"agent": shorten(row.agent), "status": row.status, "outcome": row.outcome})
