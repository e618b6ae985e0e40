"""Reads that combine the ledger with what Temporal knows."""
