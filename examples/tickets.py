"""Sorts support tickets and drafts a reply to each.

    papayya run examples/tickets.py --file examples/tickets.csv --out replies.jsonl

It calls OpenAI, or any server like it, when OPENAI_API_KEY or OPENAI_BASE_URL is set, and Anthropic
when ANTHROPIC_API_KEY is. With none of them it calls an offline stand-in. MODEL picks the model, and
REPLY_TOKENS limits the length of a reply.
"""

import os
import sys

import stand_in
from pydantic import BaseModel

import papayya

TOPICS = ("billing", "bug", "account", "shipping", "question")
REPLY_TOKENS = int(os.environ.get("REPLY_TOKENS", "300"))
PLANS = {"Acme Tools": "enterprise", "Birch Bakery": "starter", "Cobalt Labs": "team", "Dune Cycles": "team"}

USE_OPENAI = bool(os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"))
USE_ANTHROPIC = bool(os.environ.get("ANTHROPIC_API_KEY")) and not USE_OPENAI

if USE_ANTHROPIC:
    import anthropic

    MODEL = os.environ.get("MODEL", "claude-haiku-5-5")
    create = anthropic.Anthropic().messages.create
else:
    import openai

    MODEL = os.environ.get("MODEL", "gpt-6-luna") if USE_OPENAI else stand_in.MODEL
    if not USE_OPENAI:
        print(
            "No API key is set, so an offline stand-in plays the model, at a made-up price.", file=sys.stderr
        )
        papayya.set_price(MODEL, input=0.15, output=0.60)
    create = openai.OpenAI(
        base_url=None if USE_OPENAI else stand_in.start(),
        api_key=os.environ.get("OPENAI_API_KEY") or "none",
    ).chat.completions.create


class Ticket(BaseModel):
    id: str
    customer: str
    text: str


class Handled(BaseModel):
    topic: str
    plan: str | None
    reply: str


def ask(prompt: str, limit: int):
    length = {"max_tokens" if USE_ANTHROPIC else "max_completion_tokens": limit}
    return create(model=MODEL, messages=[{"role": "user", "content": prompt}], **length)


def text_of(response) -> str:
    if USE_ANTHROPIC:
        return "".join(block.text for block in response.content if block.type == "text")
    return response.choices[0].message.content or ""


@papayya.step
def find_account(customer: str) -> dict[str, str]:
    """Look a customer up. An unknown one gives an empty dict, which papayya reports as degraded."""
    return {"plan": PLANS[customer]} if customer in PLANS else {}


@papayya.llm
def classify(text: str):
    return ask(f"Answer with one word, out of {', '.join(TOPICS)}. The topic of this ticket:\n{text}", 200)


@papayya.llm
def draft_reply(text: str, topic: str):
    return ask(f"Write a two-sentence reply to this {topic} ticket:\n{text}", REPLY_TOKENS)


@papayya.agent(model=MODEL)
def handle_ticket(ticket: Ticket) -> Handled:
    account = find_account(ticket.customer)
    answer = text_of(classify(ticket.text)).lower()
    topic = next((topic for topic in TOPICS if topic in answer), None)
    if topic is None:
        papayya.mark_degraded("no_topic")
    reply = text_of(draft_reply(ticket.text, topic or "support"))
    return Handled(topic=topic or "unknown", plan=account.get("plan"), reply=reply)
