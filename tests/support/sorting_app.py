"""The app for the tests of samples, reuse and comparisons. Its model sorts texts by their length."""

import re

from billing_provider import Say

APP = """
    from model_clients import ask

    PROMPT = "Sort:"

    @llm
    def classify(text):
        return ask(f"{'Look twice:' if text in HARD else PROMPT} {text}", max_completion_tokens=200)

    HARD = ()

    @step
    def notify(text):
        did(text)
        return True

    @agent(ID)
    def sort(text: str):
        size = classify(text)
        notify(text)
        return {"size": size, "letters": len(text)}
"""
RUN = ("run", "app.py", "--file", "rows.csv", "--out", "out.jsonl")


def brain(turn):
    """It is wrong about a text with `odd` in it, unless it is told to look twice."""
    instruction, _, text = turn.prompt.partition(": ")
    is_long = len(text) > 5 and ("odd" not in text or instruction == "Look twice")
    return Say("long" if is_long else "short", stop="length" if "cut" in text else "stop", tokens=len(text))


def write_rows(project, *texts):
    lines = (f"r{n},{text},{'long' if len(text) > 5 else 'short'}\n" for n, text in enumerate(texts, 1))
    (project.folder / "rows.csv").write_text("id,text,Gold Size\n" + "".join(lines))


def run_id(shown):
    return re.search(r"^Run (\S+) .*of ", shown.stdout, re.M)[1]
