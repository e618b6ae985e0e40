"""The limits that span items: a run's budget, concurrency, and the rate fence."""
