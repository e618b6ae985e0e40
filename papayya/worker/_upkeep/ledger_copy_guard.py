"""Keeps two copies of one SQLite ledger from using the same task queue at once.

A copied file has the same ledger id as its original, so each would be given the other's workflows. papayya
cannot give the copy a new id, because a file that was moved or restored looks exactly like a copy, and that
file needs its old id to continue its workflows.

Each process leaves a link to its ledger in a temporary folder, and checks the others' links. That covers
only this machine, which is enough for SQLite.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil
from filelock import FileLock

from papayya._serialization import digests
from papayya._util.processes import is_running, machine, process_mark
from papayya.errors import SetupError


def refuse_a_second_copy(ledger_id: str, path: Path, address: str, namespace: str, task_queue: str) -> None:
    """Record this process's ledger. Raises `SetupError` if a live process uses a copy. Blocks."""
    owner = digests.digest([machine(), psutil.Process().username()])[:12]
    use = digests.digest([ledger_id, address, namespace, task_queue])[:16]
    with contextlib.suppress(OSError):  # A process with no temporary folder to write to must still run.
        folder = Path(tempfile.gettempdir()) / f"papayya-ledgers-{owner}"
        folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(folder / "lock"):
            for link in folder.glob("*_*"):
                process, _, other_use = link.name.partition("_")
                if not is_running(process):
                    link.unlink()
                elif other_use == use and _is_another_file(other := link.readlink(), path):
                    raise SetupError(
                        f"The ledgers {path} and {other} are copies of each other, and process "
                        f"{process.partition('-')[0]} is using the second on the same Temporal, so each "
                        "would take the other's work. Stop that process, or give the copy a Temporal of its "
                        "own: unset TEMPORAL_ADDRESS, or set another TEMPORAL_NAMESPACE."
                    )
            (folder / f"{process_mark(os.getpid())}_{use}").symlink_to(path)


def _is_another_file(other: Path, path: Path) -> bool:
    """A ledger that has been moved is no longer at its old path."""
    return other.exists() and not other.samefile(path)
