"""The code that Temporal replays: deterministic, without I/O, and the same for every agent.

Start with `item_workflow`. Open workflows outlive releases, so any change to the commands that a
workflow issues goes behind `workflow.patched`, and every new field of a message has a default.
"""
