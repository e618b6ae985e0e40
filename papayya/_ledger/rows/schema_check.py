"""Checks what a person sent against a JSON schema, in a process that lacks the user's own types."""

from typing import Any


def schema_problem(data: Any, schema: dict[str, Any]) -> str | None:
    """Return how the data breaks the schema, or `None` if it fits."""
    import jsonschema  # Slow to import, and few processes need it.
    import referencing

    # An empty registry keeps a server's schema from having a reference fetched.
    checker = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        problem = jsonschema.exceptions.best_match(checker.iter_errors(data))
    except Exception as error:  # The schema is someone else's, and may be anything.
        return f"the schema cannot check it ({str(error)[:200]})"
    if problem is None:
        return None
    where = ".".join(map(str, problem.absolute_path))
    return f"{where}{': ' if where else ''}{problem.message[:300]}"
