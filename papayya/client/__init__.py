"""How programs start items and read them: the client, direct calls of agents, `map` and `iter`."""
