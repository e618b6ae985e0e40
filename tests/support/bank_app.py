"""The app that the tests of `papayya chat` share. Its one tool needs an approval."""

APP = """
    @tool(needs_approval=True)
    def pay(amount: int):
        return did(f"paid {amount}")

    class Clerk(Agent):
        name = "clerk"

    class Bank(Agent):
        name, tools, subagents = "bank", [pay], [Clerk]

    bank = Bank()
"""
