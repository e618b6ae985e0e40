"""The cases that `Agent.evaluate` takes and the report that it returns. `papayya.evals` grades them."""
