"""`papayya run` on a large file: the time to its first row, and its peak memory, fresh and when resumed.

For the resume, all but the last rows are written straight to the ledger as completed, and the command then
writes every result with `--join`. Exits 1 if the command's memory ever reaches 250 MB.

    python benchmarks/large_file.py [ROWS] [FORMAT ...]
"""

import csv
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

import papayya

LIMIT_MB, LEFT = 250, 50
WORDS = "the quick brown fox jumps over a lazy dog and " * 20
client = openai.OpenAI(api_key="none")  # A real job has one, and it takes memory.


@papayya.agent
def measure(text: str) -> dict:
    Path("started").touch()
    return {"length": len(text)}


def write(path: Path, count: int) -> None:
    rows = ({"id": f"r{n}", "text": f"{n} {WORDS}", "label": str(n % 5)} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    elif path.suffix == ".xlsx":
        import xlsxwriter

        with xlsxwriter.Workbook(path, {"use_zip64": True}) as book:
            (sheet := book.add_worksheet()).write_row(0, 0, ("id", "text", "label"))
            for number, row in enumerate(rows, 1):
                sheet.write_row(number, 0, row.values())
    else:
        with path.open("w", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows(itertools.chain([("id", "text", "label")], map(dict.values, rows)))
            else:
                file.writelines(f"{',' if n else '['}{json.dumps(row)}\n" for n, row in enumerate(rows))
                file.write("]")


def fill_ledger(path: Path, count: int) -> None:
    from papayya._input_files.source import ReadOptions
    from papayya._ledger.rows import item_rows
    from papayya._ledger.tables import insert_new, item_values, items
    from papayya.cli.input_checks import read_file
    from papayya.client._local_runs.element_ids import id_of_element
    from papayya.worker.connections import Connections

    def add(db, page) -> None:
        ids = [id_of_element("large", *identity[1:]) for identity in page]
        made = zip(ids, page, strict=True)
        done = (
            item_rows.ItemRow(id=id, run_id="large", agent="measure", item_id=each[1], status="completed")
            for id, each in made
        )
        db.execute(insert_new(db, items), [item_rows.fields_of(row) for row in done])
        db.execute(insert_new(db, item_values), [{"item": id, "output": '{"length":1}'} for id in ids])

    connections = Connections.current()
    identities = itertools.islice(read_file(path, None, ReadOptions()).identities(), count - LEFT)
    while page := list(itertools.islice(identities, 5000)):
        connections.run(connections.ledger()).write(add, page).result()


def run(path: Path, *options: str, is_stopped: bool) -> tuple[float, float, float]:
    """Returns the seconds until the first row starts and until the end, and the peak memory in MB."""
    Path("started").unlink(missing_ok=True)
    command = [
        sys.executable,
        "-m",
        "papayya",
        "run",
        __file__,
        "--file",
        path,
        "--run-id",
        "large",
        *options,
    ]
    started, process = (
        time.perf_counter(),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    )
    while not Path("started").exists():
        assert process.poll() is None, "the command has failed"
        time.sleep(0.05)
    first = time.perf_counter() - started
    if is_stopped:
        time.sleep(5)
        process.send_signal(signal.SIGINT)
    peak = 0.0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) / 1e3 for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.02)
    assert process.returncode == (3 if is_stopped else 0)
    return first, time.perf_counter() - started, peak


def in_child(function: str, path: Path, count: int) -> None:
    subprocess.run(
        [sys.executable, __file__, function, path, str(count)], check=True, stderr=subprocess.DEVNULL
    )


def main(count: int = 1_000_000, *formats: str) -> None:
    peaks = []
    for suffix in formats or ("csv", "json", "parquet", "xlsx"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.chdir(folder)
            in_child("write", path := Path(f"rows.{suffix}"), int(count))
            first, _, peak = run(path, is_stopped=True)
            print(
                f"{path}, {path.stat().st_size / 1e6:.0f} MB: first row after {first:.0f} s, {peak:.0f} MB",
                flush=True,
            )
            peaks.append(peak)
            if suffix == "csv":
                in_child("fill_ledger", path, int(count))
                first, end, peak = run(path, "--out", "out.csv", "--join", is_stopped=False)
                print(
                    f"  resumed: first row after {first:.0f} s, results after {end:.0f} s, {peak:.0f} MB",
                    flush=True,
                )
                peaks.append(peak)
    sys.exit(max(peaks) >= LIMIT_MB)


if __name__ == "__main__":
    if sys.argv[1:2] in (["write"], ["fill_ledger"]):
        globals()[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(*sys.argv[1:])
