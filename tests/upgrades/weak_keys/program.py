"""Calls whose keys 0.1.0 made from only part of their arguments. That version wrote `checkpoints` with it."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import papayya
from papayya.durable import FileStore

FRAME = pd.DataFrame({"text": ["a", "b"]})


class Service:
    def __init__(self, ran):
        self.ran = ran

    @papayya.step
    def poll(self, job):
        self.ran.append(job)
        return len(self.ran)


def pages(item, ran, *numbers):
    load = item.llm_step("load", lambda page: ran.append(page) or page)
    return [load(f"doc7:page:{number}") for number in numbers]


def charges(item, ran):
    charge = item.step("charge", lambda key: ran.append(key) or key)
    return [charge(item.idempotency_key("charge")) for _ in range(2)]


def polls(ran):
    service = Service(ran)
    return [service.poll("job"), service.poll("job")]


def total(item, ran):
    def add_up(numbers):
        return item.step("inner", lambda: ran.append("inner") or int(numbers.sum()))()

    return item.step(add_up)(np.arange(4))


def sizes(item, ran, *lengths):
    size = item.llm_step("size", lambda array: ran.append(len(array)) or len(array))
    return [size(np.zeros(length)) for length in lengths]


def rows(store, ran, frame):
    def shout(row):
        return ran.append(row["text"]) or row["text"].upper()

    return papayya.map(shout, [row for _, row in frame.iterrows()], run_id="rows", store=store)


if __name__ == "__main__":
    store = FileStore(Path(sys.argv[1]))
    with papayya.Papayya(store=store).item("job", run_id="doc7") as item:
        print(pages(item, [], 1, 2), charges(item, []), polls([]), total(item, []), sizes(item, [], 1, 2))
    print(rows(store, [], FRAME))
