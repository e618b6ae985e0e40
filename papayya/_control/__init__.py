"""Starts and signals workflows, to bring them in line with the ledger."""
