"""The reads behind the client and the commands. Some add what Temporal knows to what the ledger has."""
