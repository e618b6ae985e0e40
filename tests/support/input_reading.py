"""A fixture that reads a file of inputs as the commands do."""

from pathlib import Path

import pytest
from orders import typed

from papayya._input_files.source import ReadOptions
from papayya.cli.input_checks import read_file
from papayya.durable.agent_spec import spec_of
from papayya.errors import InputError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the file's inputs, or the message of its refusal. Without content, the file is already there."""
    monkeypatch.chdir(tmp_path)

    def run(content, file="rows.csv", agent=typed, **options):
        if content is not None:
            Path(file).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            inputs = list(read_file(Path(file), agent and spec_of(agent), ReadOptions(**options)))
        except InputError as error:
            return str(error)
        run.keys = [each.key for each in inputs]
        return [each.value for each in inputs]

    return run
