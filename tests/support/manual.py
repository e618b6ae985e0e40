"""Reads the code blocks of the manual's pages.

Run as a program, it runs each Python block of one page as a script of its own, in order.
"""

import builtins
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")),
]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None
    """The file that it belongs in. Its first line is `# NAME.py`, or the text above ends with "`NAME`:"."""


def read_blocks(page):
    found = re.findall(r"(?:`(\w+\.\w+)`:\n\n)?^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    return [
        Block(language, text, next(iter(re.findall(r"\A# (\w+\.py)\n", text)), name or None))
        for name, language, text in found
    ]


def blocks(page, language):
    return [block.text for block in read_blocks(page) if block.language == language]


def save_files(page, folder):
    """Save each block that names its file, as a reader would."""
    for block in read_blocks(page):
        if block.file and block.language in ("python", "csv"):
            (folder / block.file).write_text(block.text)


if __name__ == "__main__":
    builtins.input = lambda question: "y"
    sys.path.insert(0, str(Path.cwd()))
    for source in blocks(sys.argv[1], "python"):
        # A block gets an empty namespace, so it has only the names that it imports or defines.
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(source, sys.argv[1], "exec"), vars(script))
