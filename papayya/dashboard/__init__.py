"""The dashboard: pages rendered on the server, from the ledger."""
