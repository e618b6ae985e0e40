"""Fuzzes each target in `targets.py` with Atheris, two at a time. Usage: fuzzing.py SECONDS [TARGET...]

An input that fails is saved in `build/fuzz`, beside the corpus that the next run starts from.
"""

import contextlib
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

FOLDER = Path(__file__).absolute().parents[2] / "build" / "fuzz"
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, 10**400, 1e308, float("nan"), float("inf")),
    *("", "0", "-5", "x" * 500, "\0", "\ud800", "$", [], [None], [[]], {}, {"$": "int"}, {"": None}),
]


def mutate(data, max_size, seed):
    """Half the time, change one value in a line of JSON. Changing bytes seldom leaves it valid."""
    chance, lines = random.Random(seed), data.split(b"\n")
    number = chance.choice([n for n, line in enumerate(lines) if b"{" in line] or [0])
    before, brace, after = lines[number].partition(b"{")
    with contextlib.suppress(ValueError, RecursionError):
        if chance.random() < 0.5:
            lines[number] = before + json.dumps(_changed(json.loads(brace + after), chance)).encode()
            return b"\n".join(lines)[:max_size]
    return atheris.Mutate(data, max_size)


def _changed(value, chance):
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.15:
        return chance.choice([*ODD_VALUES, [value], [value, value]])
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = _changed(value[key], chance)
    return value


def fuzz(name, seconds):
    with atheris.instrument_imports(include=["papayya"]):
        import targets
    target, seeds = targets.ALL[name]
    (corpus := Path("corpus")).mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-max_len=6000", "-timeout=10", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *options], target, custom_mutator=mutate)
    atheris.Fuzz()


def passes(name, seconds):
    (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
    with (log := folder / "log").open("w") as output:
        command = [sys.executable, Path(__file__).absolute(), "--alone", name, seconds]
        has_failed = subprocess.run(command, cwd=folder, stdout=output, stderr=output).returncode
    lines = log.read_text(errors="replace").splitlines()
    print(f"{name}: FAILED, see {log}" if has_failed else f"{name}: {next(e for e in lines if 'Done' in e)}")
    return not has_failed


if __name__ == "__main__":
    if sys.argv[1] == "--alone":
        fuzz(*sys.argv[2:])
    from targets import ALL

    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(lambda name: passes(name, sys.argv[1]), sys.argv[2:] or ALL))))
