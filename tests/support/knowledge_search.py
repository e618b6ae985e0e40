"""Searches knowledge, and gives the text of the best match in each file, by the file's name."""

import asyncio
from pathlib import Path


def found(knowledge, query="anything", k=1000):
    return {Path(match.source).name: match.text for match in asyncio.run(knowledge.search(query, k=k))[::-1]}
