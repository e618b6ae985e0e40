"""Another name for the compaction in `papayya.context`."""

from papayya.context import DEFAULT_COMPACTION_TOKENS, Compactor, default_compactor

__all__ = ["DEFAULT_COMPACTION_TOKENS", "Compactor", "default_compactor"]
