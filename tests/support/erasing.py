"""What the tests of erasure share: people whose text is easy to find, and ways to look for it."""

import re
import subprocess
import uuid

from provider import calls, echo, play

import papayya
from papayya import Agent, tool


class Person:
    """Ids and a secret that no other test has."""

    def __init__(self):
        self.id, self.tenant, self.key, self.session, self.secret = (
            f"{name}{uuid.uuid4().hex[:10]}" for name in ("user", "tenant", "key", "chat", "secret")
        )

    @property
    def ids(self):
        return {"user_id": self.id, "partition_key": self.tenant, "item_id": self.key}

    @property
    def row(self):
        return {"user_id": self.id, "text": self.secret}


@tool
def find_order(note: str) -> str:
    raise LookupError(f"no order for {note}")


@tool(needs_approval=True)
def refund(note: str) -> str:
    return f"refunded {note}"


class Support(Agent):
    name, model, instructions, tools, memory = "support", "gpt-4o-mini", "Help.", [find_order, refund], "auto"


class Chat(Agent):
    name, model, instructions = "chat", "gpt-4o-mini", "Chat."


def respond(request):
    """Repeats the user's secret: to each of `Support`'s tools, in its answer, and as a fact to remember."""
    said = [each["content"] for each in request["messages"] if each["role"] == "user"][-1]
    secret = re.search(r"secret\w+", said)[0]
    note, prompt = {"note": secret}, request["messages"][0]["content"]
    if prompt == Support.instructions:
        return play(calls(("find_order", note)), calls(("refund", note)), echo)(request)
    return play(f"You said {secret}." if prompt == Chat.instructions else f'["{secret}"]')(request)


def ask_for_refund(person):
    """A turn that uses tools and memory, and whose call is edited and approved. Returns its item's id."""
    options = {"session": person.session, **person.ids}
    id = Support().run_sync(f"I am {person.secret}", **options).run_id
    papayya.Papayya().items.approve(id, arguments={"note": f"edited {person.secret}"}, by="olga")
    run = Support().run_sync(f"I am {person.secret}", run_id=id, **options)
    assert f"refunded edited {person.secret}" in run.output
    return id


def ledger_of(project, request):
    """Everything that a copy of the project's database would give away."""
    if url := project.settings.get("PAPAYYA_DATABASE_URL"):
        return request.getfixturevalue("postgres").dump(url).encode()
    return contents(project.folder.glob(".papayya/papayya.db*"))


def contents(files):
    """Another process reads them, because closing a file here would drop this process's SQLite locks."""
    return subprocess.run(["cat", *files], input=b"", capture_output=True).stdout


def found_in(stored, *texts):
    return [text for text in texts if text.encode() in stored]


def counts(report):
    """The parts of an erasure's report that are not empty, apart from those that depend on timing."""
    return {name: count for name, count in report.items() if count and name != "workflows_pending"}
