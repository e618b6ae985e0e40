"""Finds the item that ran a row in one of its file's latest samples."""

import json
from datetime import datetime

from sqlalchemy import Connection

from papayya._input_files.inputs import Inputs
from papayya._ledger.commands import caller_runs, replays
from papayya._ledger.rows import item_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._statuses import PARKED, RAN_TO_END
from papayya.client._local_runs.code_digest import has_edited_settings
from papayya.client._local_runs.element_ids import id_of_element
from papayya.durable.agent_spec import AgentSpec
from papayya.worker.connections import Connections


class SampledRows:
    """The rows that `--sample` or `--limit` has run since the last run over the whole file."""

    def __init__(self, agent: AgentSpec, inputs: Inputs, run: RunRow) -> None:
        read = Connections.current().read
        trials = [] if run.trial else read(caller_runs.trials_before, run)
        self._items = {each.id: read(_stopped_items, each.id) for each in trials}
        # A row's label identifies it if that is its key, or if the file has not changed.
        self._by_label = {
            each.id: dict(self._items[each.id].values())
            for each in trials
            if inputs.id_column is not None or each.rows_digest == inputs.digest
        }

        def has_same_code(trial: RunRow) -> bool:
            began = datetime.fromisoformat(trial.created_at).timestamp()
            is_same = run.code_digest is not None and trial.code_digest == run.code_digest
            return is_same and not has_edited_settings(agent, began, run.source_path)

        self.stored = json.dumps({each.id: has_same_code(each) for each in trials}) if trials else None
        """The value for `RunRow.samples`."""

    def __bool__(self) -> bool:
        return any(self._items.values())

    def find(self, label: str, key: str | None, fingerprint: str, repeat: int) -> str | None:
        """The id of the latest item that ran the row, or of the replay that stands in for that item."""
        for trial, items in self._items.items():
            if same := items.get(id_of_element(trial, key, fingerprint, repeat)):
                return same[1]
            if alike := self._by_label.get(trial, {}).get(label):
                return alike
        return None


def _stopped_items(db: Connection, run_id: str) -> dict[str, tuple[str | None, str]]:
    """For each item, its label and the id of the item that has its result."""
    rows = item_rows.search(db, run_id=run_id, statuses=(*RAN_TO_END, *PARKED), superseded=False)
    return {row.id: (row.item_id, replays.current_version(db, row).id) for row in rows}
