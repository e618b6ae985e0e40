"""The names that the docs' examples take for granted, and the running of a page's examples among them."""

import ast
import asyncio
import inspect
import re
import sys
from pathlib import Path

import openai

import papayya
from papayya import tracing

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


class Support(papayya.Agent):
    name, model = "support", "gpt-4o-mini"
    tools = [papayya.tool(lambda: "Done.", name_override="refund", needs_approval=True)]


def ask(text):
    messages = [{"role": "user", "content": str(text)}]
    return openai.OpenAI(max_retries=0).chat.completions.create(model="gpt-4o-mini", messages=messages)


def names():
    return {
        **{name: getattr(module, name) for module in (papayya, tracing) for name in module.__all__},
        "papayya": papayya,
        "re": re,
        "Support": Support,
        "agent": Support(),
        "message": "Hello",
        "ask": ask,
        "fetch": lambda month: ["a row"],
        "companies": [{"id": "acme"}, {"id": "bolt"}],
        "read_rows": lambda: [{"id": "T-1", "customer": "Acme Tools", "text": "Where is my invoice?"}],
        "input": lambda question: "y",
        "__name__": "__main__",
    }


if __name__ == "__main__":
    known = names()
    for block in blocks(sys.argv[1], "python"):
        if inspect.iscoroutine(
            rest := eval(compile(block, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), known)
        ):
            asyncio.run(rest)
