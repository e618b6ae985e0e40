"""The names of papayya's search attributes. They are apart so that they can be imported without the SDK."""

NAMES = ("PapayyaRun", "PapayyaItemId", "PapayyaTenant", "PapayyaStatus", "PapayyaOutcome")
