"""Follows each tutorial as a reader would, and checks the output that its page shows.

Files are saved, `diff` blocks are applied and `console` blocks are run. `sh` blocks are the reader's set-up,
for which the tests have their own servers. In expected output, a line of `...` stands for any lines.
"""

import re
import runpy
import shlex
import shutil

import pytest
from manual import ROOT, blocks, read_blocks
from servers import until

ID = r"[0-9a-f]{8}-[0-9a-f]{4}(?:-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12})?|p[0-9a-f]{8}|\b\d+-[0-9a-f]{6}\b"
"""The id of an item or a run, whole or shortened; of a problem; or of the items that triage counted."""
VARIES = rf"{ID}|\d+\.\d+s\b|\d+(?:\.\d)? (?:s|min)\b|postgresql://\S+|(?:localhost|127\.0\.0\.1):\d+"


def pattern_for(shown):
    """A pattern for the output that the page shows, with a group for each part that varies between runs."""
    pattern = ""
    for line in shown.splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*?"
        elif line:
            fixed = re.split(VARIES, " ".join(line.split()))
            pattern += f"({VARIES})".join(map(re.escape, fixed)) + r"\n"
    return pattern


class Reader:
    def __init__(self, project):
        self.project = project
        self.actual = {}
        """What was really printed for each id on the page."""
        self.background = None

    def follow(self, page):
        for block in read_blocks(page):
            if block.language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M):
                    self.check(command, shown, self.run(command))
            elif block.language == "diff":
                old, new = ("\n".join(re.findall(rf"^\{mark}(.*)", block.text, re.M)) for mark in "-+")
                path = self.project.folder / block.file
                path.write_text(path.read_text().replace(old, new))
            elif block.language != "sh":
                (self.project.folder / block.file).write_text(block.text)

    def run(self, command):
        match shlex.split(re.sub(ID, lambda id: self.actual[id[0]], command)):
            case ["kill", "-9", "$!"]:
                self.background.crash()
                return ""
            case ["cp", source, "."]:
                shutil.copy(source.replace("/path/to/clone", str(ROOT)), self.project.folder)
                return ""
            case ["kill", "$!"]:
                self.background.stop()
                return ""
            case ["papayya", *arguments, "&"]:
                process = self.background = self.project.start("-m", "papayya", *arguments)
                until(lambda: "Ready" in process.output or process.poll() is not None, command)
                return "".join(re.split(r"(Ready.*\n)", process.output)[:2])  # Log lines may follow.
            case ["papayya", *arguments]:
                process = self.project.start("-m", "papayya", *arguments)
            case ["python", *arguments]:
                process = self.project.start(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
            case _:
                pytest.fail(f"This test cannot run {command!r}.")
        assert process.wait() in (0, 3), process.output  # 3 means that work is parked.
        return process.output

    def check(self, command, shown, output):
        lines = "".join(" ".join(line.split()) + "\n" for line in output.splitlines() if line.strip())
        found = re.fullmatch(pattern_for(shown), lines)
        assert found, f"$ {command}\n{output}\nThe page shows:\n{shown}"
        for on_page, printed in zip(re.findall(VARIES, shown), found.groups(), strict=True):
            if re.fullmatch(ID, on_page):
                assert self.actual.setdefault(on_page, printed) == printed, f"$ {command}\n{output}"


@pytest.fixture(scope="module")
def stand_in():
    """The settings for the offline model that the tutorials offer."""
    url = runpy.run_path(ROOT / "examples/stand_in.py")["start"]()
    return {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}


@pytest.mark.parametrize("name", ["batch-job", "agent-with-approval"])
def test_a_tutorial_on_one_machine(project, stand_in, name):
    project.settings.update(stand_in)
    Reader(project).follow(f"docs/tutorials/{name}.md")


def test_the_production_tutorial(make_project, temporal, postgres, stand_in):
    page = "docs/tutorials/production.md"
    project = make_project(temporal, postgres.new_database())
    project.settings.update(stand_in)
    exported = re.findall(r"^export (\w+)=", "".join(blocks(page, "sh")), re.M)
    assert exported and set(exported) <= project.settings.keys()
    Reader(project).follow(page)
