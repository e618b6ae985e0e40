"""`client.erase`: finds what the ledger and Temporal hold about a person or a tenant, and deletes it."""
