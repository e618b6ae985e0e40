"""The context object that the user's code shares during an agent's run."""
