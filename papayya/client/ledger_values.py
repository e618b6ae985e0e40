"""The ledger's value types that the client's internal reads return.

The CLI and the dashboard import them from here, for annotations. They are plain data, and none of them can
reach the database.
"""

from papayya._ledger.reports.run_results import ResultFilter
from papayya._ledger.reports.summaries import RunSummary, Tally
from papayya._ledger.reports.triage import Cluster
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import PART_MARK, RunRow

__all__ = ["PART_MARK", "Approval", "Cluster", "ItemRow", "ResultFilter", "RunRow", "RunSummary", "Tally"]
