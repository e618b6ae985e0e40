"""A host's background jobs, and the checks that it makes when it starts."""
