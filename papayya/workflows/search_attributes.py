"""The names of papayya's search attributes. The embedded server's supervisor needs them without the SDK."""

NAMES = ("PapayyaRun", "PapayyaItemId", "PapayyaTenant", "PapayyaStatus", "PapayyaOutcome")
