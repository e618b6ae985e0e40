"""A support agent with two tools, a guardrail, and refunds that a person must approve.

    python examples/refunds.py         # one refund, approved by a Temporal signal
    papayya chat examples/refunds.py   # try: Order 1042 arrived broken, please refund it.

It calls OpenAI, or any server like it, when OPENAI_API_KEY or OPENAI_BASE_URL is set, and Anthropic
when ANTHROPIC_API_KEY is. With none of them it calls an offline stand-in. MODEL picks the model.
"""

import asyncio
import os
import re
import sys

import openai
import stand_in

import papayya
from papayya import Agent, approval, guardrail, tool

ORDERS = {1042: {"item": "espresso machine", "paid": 240}, 1043: {"item": "paper filters", "paid": 6}}


def pick_model():
    """Use the provider whose key is set, or else the offline stand-in."""
    if os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"):
        return f"openai:{os.environ.get('MODEL', 'gpt-6-luna')}"
    if os.environ.get("ANTHROPIC_API_KEY"):
        return f"anthropic:{os.environ.get('MODEL', 'claude-haiku-5-5')}"
    print("No API key is set, so an offline stand-in plays the model, at a made-up price.", file=sys.stderr)
    papayya.set_price(stand_in.MODEL, input=0.15, output=0.60)
    client = openai.AsyncOpenAI(base_url=stand_in.start(), api_key="none")
    return papayya.OpenAICompatibleModel(stand_in.MODEL, client)


@tool
def find_order(order: int) -> dict:
    """Look up what an order was for, and what was paid."""
    if order not in ORDERS:
        raise LookupError(f"there is no order {order}")
    return ORDERS[order]


@approval
def is_large(dollars: float) -> bool:
    return dollars > 50


# A refund must not be paid twice, so papayya will not repeat a call that a crash interrupts.
@tool(needs_approval=is_large, repeatable=False)
def refund(order: int, dollars: float) -> str:
    """Pay money back for an order."""
    return f"Refunded ${dollars:.2f} for order {order}."


@guardrail
def has_card_number(text: str) -> bool:
    """A card number must never reach the model."""
    return re.search(r"(\d[ -]?){13,}", text) is not None


class Support(Agent):
    name = "support"
    instructions = "You handle refunds. Look the order up, refund what was paid, and confirm in one sentence."
    model = pick_model()
    tools = [find_order, refund]
    guardrails = [has_card_number.input]
    budget_usd = 0.05


async def main() -> None:
    for message in ("Refund my card 4111 1111 1111 1111.", "Order 1042 arrived broken, please refund it."):
        print(f"\n> {message}")
        run = await Support().run(message)
        print(
            f"{run.status}: {run.error or run.output or 'it waits for a person, and would outlive a restart'}"
        )

    # The second run is paused. Approve its refund as any Temporal client could, and then continue it.
    # `run.run_id` is the item's id, which is also its workflow's id.
    temporal = await papayya.Papayya().temporal()
    while run.status == "paused":
        for call in run.interruptions:
            print(f"\nApproving {call.name} {call.arguments}, as this command would:")
            print(f"  temporal workflow signal --workflow-id {run.run_id} --name approve")
            await temporal.get_workflow_handle(run.run_id).signal("approve", {"call_id": call.call_id})
        run = await Support().run(run.to_state())
        print(f"{run.status}: {run.error or run.output}")
    print(f"\n{run.trace}\n\nItem: {run.run_id}")


if __name__ == "__main__":
    asyncio.run(main())
