"""The agent that `main.ts` drives. It needs an approval and then an event, and calls no model."""

import encryption  # noqa: F401  It calls papayya.configure.

import papayya


@papayya.step(needs_approval=True, repeatable=False)
def pay_back(order: int, dollars: float) -> float:
    return dollars


@papayya.agent
def refund(request: dict) -> dict:
    paid = pay_back(request["order"], request["dollars"])
    parcel = papayya.wait_for("returned")
    return {"customer": request["customer"], "refunded": paid, "condition": parcel["condition"]}
