"""An authentication hook that believes a header, and an agent that its people use."""

import papayya
from papayya.serve import Person

ROLES = {"uma": "user", "ulf": "user", "vic": "viewer", "ann": "approver", "oli": "operator", "ned": []}


def authenticate(request):
    name = request.headers.get("x-name")
    return Person(name, ROLES[name]) if name in ROLES else None


def as_(name, **headers):
    return {"X-Name": name, **headers}


def shop(paid, **settings):
    """An agent class that asks before it refunds. `paid` gets the user of each refund."""

    @papayya.tool(needs_approval=True)
    def refund(ctx: papayya.RunContext, order: int) -> str:
        paid.append(ctx.user_id)
        return f"refunded {order}"

    @papayya.tool
    def ask(question: str) -> str:
        return papayya.wait_for("answer", question=question, type=str)

    declared = {"name": "shop", "model": "gpt-4o-mini", "tools": [refund, ask], **settings}
    return type("Shop", (papayya.Agent,), declared)


def decided(id, *fields):
    """The action and the person of each of an item's decisions, and any other fields."""
    return [
        tuple(each[name] for name in ("action", "by", *fields))
        for each in papayya.Papayya().items.decisions(id)
    ]
