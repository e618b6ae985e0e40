"""papayya beside its peers. They take turns, each in a fresh process on a fresh server.

The peers are installed in environments of their own, in `build/`. Exits 1 if a required ratio is missed.
"""

import argparse
import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from papayya.worker._dev_server.binary import temporal_binary
from papayya.worker._dev_server.supervisor import TUNING, TUNING_ENV

ROOT = Path(__file__).absolute().parent.parent
CONTENDERS = ROOT / "benchmarks" / "contenders"
sys.path.insert(0, str(ROOT / "tests" / "support"))
from servers import Distance, Postgres, free_port, postgres_programs, until  # noqa: E402

PEERS = {
    "pydantic-ai": ["pydantic-ai-slim[temporal,openai,dbos]"],
    "openai-agents": ["temporalio-openai-agents", "openai==3.29.0"],  # Its first call fails on 3.76.
    "curator": ["bespokelabs-curator==0.1.31"],
}


def python_of(peer: str | None) -> str:
    if peer is None:
        return sys.executable
    if not (ready := (folder := ROOT / "build" / peer) / "ready").exists():
        venv.create(folder, clear=True)
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", folder / "bin" / "python"]
        subprocess.run([*pip, "install", *PEERS[peer]], check=True)
        ready.touch()
    return str(folder / "bin" / "python")


@contextlib.contextmanager
def running(command: list, **options) -> Iterator[None]:
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def temporal(kind: str, folder: str) -> Iterator[str]:
    """The dev server on a file, `stock` or `tuned` as the embedded one is."""
    address = f"127.0.0.1:{(port := free_port())}"
    command = [temporal_binary(), "server", "start-dev", "--headless", "--ip", "127.0.0.1", f"--port={port}"]
    command += [f"--db-filename={folder}/temporal.db", *(TUNING if kind == "tuned" else ())]
    with running(command, env={**os.environ, **(TUNING_ENV if kind == "tuned" else {})}):
        probe = [temporal_binary(), "workflow", "count", "--address", address]
        until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        yield address


@contextlib.contextmanager
def far_postgres() -> Iterator[str]:
    """The address of a new database, with 10 ms added to each round trip."""
    postgres = Postgres(postgres_programs())
    try:
        distance = Distance(postgres.port, 0.010)
        yield postgres.new_database().replace(f":{postgres.port}/", f":{distance.port}/")
    finally:
        postgres.remove()


@contextlib.contextmanager
def arena(server: str | None, *, far_ledger: bool = False) -> Iterator[dict]:
    """Start a model and any other servers. Yields the `cwd` and `env` for a process that uses them."""
    with contextlib.ExitStack() as stack:
        folder, port = (
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
            free_port(),
        )
        stack.enter_context(running([sys.executable, CONTENDERS / "model.py", str(port)]))
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TEMPORAL_", "PAPAYYA_"))
        }
        env |= {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{port}",
            "OPENAI_API_KEY": "none",
            "PYTHONPATH": str(CONTENDERS),
        }
        if server:
            env["TEMPORAL_ADDRESS"] = stack.enter_context(temporal(server, folder))
        if far_ledger:
            env["PAPAYYA_DATABASE_URL"] = stack.enter_context(far_postgres())
        yield {"cwd": folder, "env": env}


def figure(
    *arguments: str, server: str | None = None, peer: str | None = None, far_ledger: bool = False
) -> float:
    """What a contender prints. A module is imported rather than run, for the sake of Temporal's sandbox."""
    name, *rest = arguments
    program = (
        [CONTENDERS / name]
        if name.endswith(".py")
        else ["-c", f"import asyncio, {name}; asyncio.run({name}.main())"]
    )
    with arena(server, far_ledger=far_ledger) as place:
        result = subprocess.run([python_of(peer), *program, *rest], capture_output=True, text=True, **place)
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


def starts_a_second(*arguments: str) -> float:
    """Of a command, in a project whose embedded server is up."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        run([sys.executable, "-c", "import papayya; papayya.Papayya().item('job', run_id='one').complete(1)"])
        seconds = []
        for _ in range(5):
            started = time.perf_counter()
            run([sys.executable, *arguments])
            seconds.append(time.perf_counter() - started)
        return 1 / statistics.median(seconds)


@dataclass(frozen=True)
class Work:
    unit: str
    ours: Callable[[], float]
    peers: dict[str, tuple[Callable[[], float], float]]
    """Each with the ratio that is required."""


def agent_work(*arguments: str, ratio_to_dbos: float) -> Work:
    on_temporal = partial(figure, server="tuned")
    peers = {
        "OpenAI Agents on Temporal": (
            partial(on_temporal, "with_openai_agents", *arguments, peer="openai-agents"),
            1,
        ),
        "Pydantic AI on Temporal": (
            partial(on_temporal, "with_pydantic_ai", *arguments, peer="pydantic-ai"),
            1,
        ),
        "Pydantic AI on DBOS": (
            partial(figure, "with_dbos.py", *arguments, peer="pydantic-ai"),
            ratio_to_dbos,
        ),
    }
    return Work("runs/s", partial(on_temporal, "ours.py", *arguments), peers)


WORKS = {
    "steps": Work(
        "steps/s",
        partial(figure, "ours.py", "steps", server="tuned"),
        {"hand-written, same server": (partial(figure, "hand_written.py", server="tuned"), 1.5)},
    ),
    "defaults": Work(
        "steps/s",
        partial(figure, "ours.py", "steps"),
        {"hand-written, stock server": (partial(figure, "hand_written.py", server="stock"), 2)},
    ),
    "agent": agent_work("agent", ratio_to_dbos=1.3),
    "alone": agent_work("agent", "alone", ratio_to_dbos=0),
    "rows": Work(
        "rows/s",
        partial(figure, "ours.py", "rows", server="tuned"),
        {
            "Curator": (partial(figure, "with_curator.py", peer="curator"), 0.45),
            "a bare asyncio loop": (partial(figure, "bare_loop.py"), 0),
        },
    ),
    "capped": Work(
        "rows/s",
        partial(figure, "ours.py", "capped", server="tuned", far_ledger=True),
        {"with no cap": (partial(figure, "ours.py", "uncapped", server="tuned", far_ledger=True), 0.9)},
    ),
    "inline": Work(
        "steps/s",
        partial(figure, "ours.py", "inline"),
        {"DBOS": (partial(figure, "with_dbos.py", "inline", peer="pydantic-ai"), 3)},
    ),
    "batch": Work("of the ideal", partial(figure, "ours.py", "batch"), {"the ideal": (lambda: 1.0, 0.9)}),
    "status": Work(
        "starts/s",
        partial(starts_a_second, "-m", "papayya", "status", "one"),
        {"import temporalio.client": (partial(starts_a_second, "-c", "import temporalio.client"), 0.5)},
    ),
}


def spread(figures: list[float]) -> str:
    return f"{statistics.median(figures):.4g} ({min(figures):.4g} to {max(figures):.4g})"


def compare(name: str, work: Work, rounds: int) -> bool:
    turns = [("papayya", work.ours), *((peer, measure) for peer, (measure, _) in work.peers.items())]
    found: dict[str, list[float]] = {contender: [] for contender, _ in turns}
    for number in range(rounds):
        for contender, measure in turns[:: -1 if number % 2 else 1]:
            found[contender].append(measure())
    print(f"{name}: papayya {spread(found['papayya'])} {work.unit}")
    is_met = True
    for peer, (_, required) in work.peers.items():
        ratios = [ours / theirs for ours, theirs in zip(found["papayya"], found[peer], strict=True)]
        missed = f"; {required} is required" if statistics.median(ratios) < required else ""
        print(f"  {peer} {spread(found[peer])}, ratio {spread(ratios)}{missed}", flush=True)
        is_met &= not missed
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "papayya", quiet=1)  # As installing it does.
    results = [compare(name, WORKS[name], options.rounds) for name in options.works or WORKS]
    sys.exit(not all(results))
