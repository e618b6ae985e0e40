"""Finds Temporal's CLI, which contains the dev server, and downloads it once if it is missing."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from papayya.errors import SetupError

_REMEDY = "Install Temporal's CLI and put it on PATH or in PAPAYYA_TEMPORAL_BIN, or set TEMPORAL_ADDRESS."
_CONDA_PACKAGE = "temporalio-cli>=1.7"


def temporal_binary() -> str:
    """The path of `temporal`. Blocks while fetching."""
    if chosen := os.environ.get("PAPAYYA_TEMPORAL_BIN"):
        if found := shutil.which(Path(chosen).expanduser()):
            return str(Path(found).absolute())
        raise SetupError(
            f"PAPAYYA_TEMPORAL_BIN is {chosen!r}, which is not a program. Correct it or unset it."
        )
    if found := shutil.which("temporal"):
        return str(Path(found).absolute())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "papayya"
    cached = cache / ("temporal.exe" if sys.platform == "win32" else "temporal")
    if not cached.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "fetch.lock"):
            if not cached.exists():
                _fetch(cached)
    return str(cached)


def _fetch(target: Path) -> None:
    print(f"Fetching Temporal's CLI, once, into {target.parent} ...", file=sys.stderr, flush=True)
    scratch = target.parent / "fetching"
    problems = []
    for source in (_from_conda, _from_sdk):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            if fetched := source(scratch):
                # The CLI is one self-contained file. Renaming the copy makes it appear whole or not at all.
                Path(shutil.copy(fetched, target.with_suffix(".part"))).replace(target)
                return
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            problems.append(str(error).strip().partition("\n")[0][:200])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    raise SetupError(f"Could not fetch Temporal's CLI ({'; '.join(problems)}). {_REMEDY}")


def _from_conda(prefix: Path) -> Path | None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        return None
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = [tool, "create", "--yes", "--quiet", "--prefix", str(prefix), *channel, _CONDA_PACKAGE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise RuntimeError(f"{Path(tool).name}: {result.stderr}")
    return next((path for path in prefix.glob("**/bin/temporal*") if path.stem == "temporal"), None)


def _from_sdk(folder: Path) -> Path | None:
    from temporalio.testing import WorkflowEnvironment

    async def download() -> None:  # The SDK downloads only on the way to starting a server.
        await (await WorkflowEnvironment.start_local(download_dest_dir=str(folder))).shutdown()

    folder.mkdir()
    asyncio.run(download())
    return next(folder.glob("temporal*"), None)
