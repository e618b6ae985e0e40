"""The environment that has the other frameworks. They pin versions of their own, so they stay out of ours."""

import os
import subprocess

import pytest
from manual import ROOT

OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "PYTHONDONTWRITEBYTECODE": "",
}
"""Keeps the frameworks from uploading traces and fetching price lists."""


def start(project, *arguments, **env):
    """Run that environment's Python in the project's folder."""
    python = ROOT / os.environ.get("FRAMEWORKS_VENV", ".venv-frameworks") / "bin/python"
    if not python.exists():
        reason = "OTHER FRAMEWORKS ARE NOT BEING TESTED: run `make test`, which installs them"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [python, *arguments], cwd=project.folder, env=project.env(**OFFLINE, **env), **streams
    )
