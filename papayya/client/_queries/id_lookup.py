"""Works out what an id that a person typed stands for. It may be whole, a prefix, or their own `item_id`."""

from papayya._ledger.rows import item_rows, run_rows
from papayya.errors import BadArgument, NotFound
from papayya.tracing import trace_store
from papayya.tracing.spans import Trace
from papayya.worker.connections import Connections


class IdLookup:
    def __init__(self, connections: Connections) -> None:
        self._read = connections.read

    def identify(self, given: str) -> tuple[bool, str]:
        """Return whether the id is a run's, and the whole id. One that matches nothing is left as it is."""
        if self._read(run_rows.get, given):
            return True, given
        if row := self._read(item_rows.find, given):
            return False, row.id
        matches = [(True, id) for id in self._read(run_rows.ids_starting, given, 3)]
        matches += [(False, id) for id in self._read(item_rows.ids_starting, given, 3)]
        if len(matches) > 1 or not given:
            some = ", ".join(id for _, id in matches[:3])
            raise BadArgument(f"Several ids start with {given!r}, such as {some}. Give more of it.")
        return matches[0] if matches else (False, given)

    def run(self, given: str) -> str:
        """Return a run's whole id. An item that was created directly counts as a run of one."""
        matches = [given] if self._read(run_rows.get, given) else self._read(run_rows.ids_starting, given, 2)
        is_run, id = (True, matches[0]) if len(matches) == 1 and given else self.identify(given)
        row = None if is_run else self._read(item_rows.get, id)
        if not is_run and (row is None or row.run_id != id):
            hint = f"It is an item of run {row.run_id}." if row else "`papayya runs list` shows them."
            raise NotFound(f"There is no run {given!r}. {hint}")
        return id

    def item(self, given: str, run_id: str | None = None) -> str:
        """Return an item's whole id. The run that `papayya run` makes for one input stands for its item.

        With `run_id`, a key such as a row's id is looked for only in that run.
        """
        if run_id and (row := self._read(item_rows.find, given, run_id)):
            return row.id
        if run_id and self._read(item_rows.find, given):
            raise NotFound(f"Run {run_id!r} has no item {given!r}.")
        is_run, id = self.identify(given)
        if not is_run:
            return id
        run, members = self._read(run_rows.get, id), self._read(item_rows.of_run, id, 0, 2)
        if run and run.planned == len(members) == 1:
            return members[0][1]
        raise BadArgument(f"{id!r} is a run, not an item. See its items: papayya items list --run {id}")

    def traces(self, given: str) -> list[Trace]:
        """Return the trace that the id stands for, or else all the traces of the item that it stands for."""
        if len(found := self._read(trace_store.with_id_prefix, given, 2)) > 1:
            raise BadArgument(f"Several traces' ids start with {given!r}. Give more of it.")
        if found := found or self._read(trace_store.of_item, self.identify(given)[1]):
            return found
        raise NotFound(f"There is no trace {given!r}. `papayya traces list` shows them.")
