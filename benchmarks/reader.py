"""Time and memory from a file to records, and for `silotune check`, as the file grows tenfold."""

import argparse
import csv
import gzip
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import silotune
from silotune.data.demo.clinics import write_clinics
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.schema.columns import Columns

KEYS = {"text": "{note}", "label": "outcome", "unit": "patient_id"}
HEADER = ("patient_id", "note", "outcome")
CASES = ("csv", "csv.gz", "jsonl", "json", "parquet", "xlsx", "check", "join")


def notes(data_root: Path | None, scratch: Path) -> list[str]:
    if data_root:
        return [row["text"] for row in read_table(str(data_root / "dreaddit/dreaddit-train.csv")).rows]
    write_clinics(scratch)
    return [row["note"] for row in read_table(str(scratch / "north.csv")).rows]


def rows(texts: list[str], count: int) -> Iterator[tuple[str, str, str]]:
    """Every note differs, so that no format can store a repeat only once."""
    return ((f"P{n // 3:07}", f"{texts[n % len(texts)]} ({n})", ("no", "yes")[n % 2]) for n in range(count))


def write(path: Path, table: Iterator[tuple[str, str, str]]) -> None:
    if path.suffix == ".join":
        numbered = list(enumerate(table))
        notes = [("note_id", *HEADER[:2]), *((n, patient, note) for n, (patient, note, _) in numbered)]
        outcomes = [("note_id", "outcome"), *((n, outcome) for n, (*_, outcome) in reversed(numbered))]
        for place, lines in ((path, notes), (path.with_suffix(".outcomes"), outcomes)):
            with place.open("w", encoding="utf-8", newline="") as opened:
                csv.writer(opened).writerows(lines)
    elif path.suffix == ".xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        sheet.append(HEADER)
        for row in table:
            sheet.append(row)
        workbook.save(path)
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(list(zip(*table, strict=True)), names=HEADER), path)
    elif path.suffix in (".json", ".jsonl"):
        objects = (json.dumps(dict(zip(HEADER, row, strict=True))) for row in table)
        path.write_text("\n".join(objects) if path.suffix == ".jsonl" else "[" + ",\n".join(objects) + "]")
    else:
        options: dict[str, Any] = {"encoding": "utf-8", "newline": ""}
        with gzip.open(path, "wt", 1, **options) if path.suffix == ".gz" else path.open("w", **options) as file:
            csv.writer(file).writerows([HEADER, *table])


def linux(file: str, pattern: str) -> str:
    found = re.search(pattern, Path("/proc", file).read_text())
    return found[1] if found else platform.machine()


def measure(case: str, path: str) -> None:
    """In a process of its own, so that the peak of memory is this file's alone. Imports are not counted."""
    import openpyxl  # noqa: F401
    import pyarrow.acero
    import pyarrow.parquet  # noqa: F401

    check, columns = silotune.check, Columns(**KEYS)
    if case == "join":
        join = {"file": str(Path(path).with_suffix(".outcomes")), "on": "note_id"}
        columns = Columns.model_validate(KEYS | {"label": "joined.outcome", "join": join})
    before, began = int(linux("self/status", r"VmRSS:\s*(\d+)")), time.process_time()
    if case == "check":
        records = check(path, columns=KEYS).records
    else:
        records = len(
            to_records(read_table(path, columns), columns, "classification", ["no", "yes"], strict=True).records
        )
    seconds, peak = time.process_time() - began, int(linux("self/status", r"VmHWM:\s*(\d+)"))
    print(json.dumps({"records": records, "cpu_s": seconds, "peak_bytes": 1024 * (peak - before)}))


def main() -> None:
    # `meters` would import PyTorch, which the reader does without.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, help="Use Dreaddit's posts from here. Default: the demo's notes.")
    parser.add_argument("--json", type=Path, help="Also write the figures here.")
    parser.add_argument("--rows", nargs=2, type=int, default=[100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="`check` reads the CSV file.")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    figures: dict[str, Any] = {"format": 1, "machine": linux("cpuinfo", r"model name\s*: (.*)"), "cases": {}}
    print(f"{figures['machine']}\n{'Case':8}{'Rows':>11}{'File MB':>9}{'CPU s':>8}{'Peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        texts = notes(arguments.data_root, Path(scratch))
        for case in arguments.cases:
            figures["cases"][case] = sizes = []
            for count in arguments.rows:
                path = Path(scratch, f"{count}.{'csv' if case == 'check' else case}")
                if not path.exists():
                    write(path, rows(texts, count))
                found = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", case, path]))
                if found["records"] != count:
                    sys.exit(f"{case}: {count:,} rows gave {found['records']:,} records.")
                sizes.append(found | {"file_bytes": path.stat().st_size})
                megabytes = sizes[-1]["file_bytes"] / 1e6, found["peak_bytes"] / 1e6
                print(f"{case:8}{count:>11,}{megabytes[0]:>9.0f}{found['cpu_s']:>8.1f}{megabytes[1]:>9.0f}", flush=True)
            growth = [sizes[1][key] / max(sizes[0][key], 1e-9) for key in ("records", "cpu_s", "peak_bytes")]
            print(f"{'':8}{growth[0]:>10.1f}x{'':9}{growth[1]:>7.1f}x{growth[2]:>8.1f}x", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
