"""The ids that the workflows pass to `workflow.patched`.

A host tells the others which of these it knows. A patch is used only once every host that runs workflows
knows it, so workers can be upgraded one at a time.
"""

SETTLE_OLD_REPORTS = "settle-old-reports"

PATCHES = frozenset({SETTLE_OLD_REPORTS})
