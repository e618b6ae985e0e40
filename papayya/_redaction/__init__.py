"""Decides what of a user's data may be shown outside the ledger, and removes the rest."""
