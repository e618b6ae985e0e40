"""One call of `Agent.run`: its input, its item, its session and its trace."""
