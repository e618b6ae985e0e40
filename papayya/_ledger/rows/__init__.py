"""Reads and writes the rows of the ledger, with one module for each kind."""
