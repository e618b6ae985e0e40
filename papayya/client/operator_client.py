"""The client as the command line uses it: the public resources, and internal ones beside them."""

import os
from pathlib import Path
from typing import Self

from papayya import _runtime
from papayya._input_files.inputs import Inputs
from papayya._ledger.rows import run_rows, source_rows
from papayya._serialization import digests
from papayya._settings import Settings
from papayya.client._queries import source_cells
from papayya.client._queries.displays import Displays
from papayya.client._queries.edit_check import EditCheck
from papayya.client._queries.id_lookup import IdLookup
from papayya.client.resources.items import Items
from papayya.client.resources.runs import Runs
from papayya.client.resources.triage import Triage
from papayya.errors import SetupError
from papayya.worker.connections import Connections


class OperatorClient:
    """Everything here blocks.

    It has no `schedules`, and is no subclass of `Papayya`, because both import Temporal's client. That
    import is slow, and a command that only reads the ledger does without it.
    """

    def __init__(self) -> None:
        self.settings = Settings.load()
        self._connections = connections = Connections.of(self.settings)
        self.items, self.runs, self.triage = Items(self.settings), Runs(self.settings), Triage(self.settings)
        self.ids, self.displays = IdLookup(connections), Displays(connections)
        self.ui_url = connections.ui_url

    @classmethod
    def existing(cls) -> Self:
        """Make a client for a command that only makes sense where something has been run."""
        if (client := cls()).is_unused:
            raise SetupError(
                f"Nothing has been run here: there is no {client.settings.home}. "
                "Change to the project's folder, or set PAPAYYA_HOME or PAPAYYA_DATABASE_URL."
            )
        return client

    @property
    def is_embedded(self) -> bool:
        return self._connections.embedded

    @property
    def is_unused(self) -> bool:
        """Whether all state would be in the home folder, and that folder has not been made yet."""
        has_database = _runtime.current().database_url or os.environ.get("PAPAYYA_DATABASE_URL")
        return self.is_embedded and not has_database and not self.settings.home.is_dir()

    def connect(self) -> None:
        """Open the ledger now. Also start the embedded server, so that its Web UI can be linked to."""
        self._connections.run(self._connections.ledger())
        if self.is_embedded:
            self._connections.run(self._connections.workflows())

    def is_edit_accepted(self, item: str, call_id: str | None) -> bool:
        """Wait for a tool's verdict on edited arguments, as `EditCheck.is_accepted` does."""
        return self._connections.run(EditCheck(self.settings).is_accepted(item, call_id))

    def record_source(self, run_id: str, file: Path, app: str | None, inputs: Inputs) -> None:
        """Remember the file, the rows and the APP of a submitted run, so that later commands can use them."""
        ledger = self._connections.run(self._connections.ledger())
        if self.displays.run(run_id).source is not None:  # An earlier command had the same idempotency key.
            return
        for page in source_cells.pages(
            (digests.id_for(run_id, n), n, row) for n, row in enumerate(inputs, 1)
        ):
            ledger.write(source_rows.save, run_id, page).result()
        fields = {"source": str(file.resolve()), "app": app, "rows_digest": inputs.digest}
        ledger.write(run_rows.update, run_id, **fields).result()
