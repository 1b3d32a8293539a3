"""Outcomes from a second file, joined to the notes. A note stays one row, however many outcomes it has.

Where both files name the patient, a row of outcomes reaches only that patient's notes. Otherwise it belongs to whoever
has its key, which must then be one patient's. No note's match depends on another note.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from silotune.data.cells import (
    Row,
    UnusableRowError,
    as_text,
    cell_of,
    holds,
    listed,
    loose,
    shown,
    text_of,
    without_point,
)
from silotune.data.readers.fhir import without_type
from silotune.data.readers.folder import without_ending
from silotune.data.readers.parsed import Fault, Parsed
from silotune.data.rules import rules_of
from silotune.errors import InputError
from silotune.schema.columns import Columns, Join
from silotune.schema.findings import Joined

JOINED = "joined"
"""The column that says whether a note has a match, and the start of the names of the second file's columns."""
MOST_MATCHES = 10_000

_Key = tuple[bytes, bytes]
"""A row's key and its patient."""


def join(notes: Parsed, outcomes: Parsed, source: str, columns: Columns) -> None:
    """Adds the outcomes' columns to `notes`."""
    settings = columns.join
    assert settings is not None
    _check_columns(notes, outcomes, source, settings)
    read = key_reader(notes.place_name)
    own_unit = columns.unit if columns.unit and not is_joined(columns.unit) else None
    their_unit = next((theirs for own, theirs in settings.on.items() if loose(own) == loose(own_unit or "")), own_unit)
    rules = rules_of(Columns(filter=settings.filter))
    rows = [row for row in outcomes.rows if not settings.filter or _or(False, rules.passes, row)]
    ours, theirs = (
        [(read(row, names), read(row, [unit]) if unit else b"") for row in table]
        for table, names, unit in ((notes.rows, [*settings.on], own_unit), (rows, [*settings.on.values()], their_unit))
    )
    groups, matches = _matches(ours, theirs)
    del ours, theirs

    merged = {at: _merged([rows[each] for each in groups[at]]) for at in set(matches) if at is not None}
    kept, faults, owners, shared = list[int](), list[Fault](), dict[int, str](), set[int]()
    for position, (row, match) in enumerate(zip(notes.rows, matches, strict=True)):
        row |= {JOINED: "no"} if match is None else merged[match]
        patient = _or("", text_of, row, own_unit) if own_unit else ""
        if match is not None and patient and owners.setdefault(match, patient) != patient:
            shared.add(match)
        if cause := match is not None and _unusable(row, len(groups[match]), columns.unit):
            faults.append(Fault(notes.places[position], cause, "Join on a column that names one note or one patient."))
        else:
            kept.append(position)
    notes.rows, notes.places = [notes.rows[at] for at in kept], [notes.places[at] for at in kept]
    notes.malformed += faults + [_elsewhere(fault, outcomes, settings.file) for fault in outcomes.malformed]
    notes.columns = list(dict.fromkeys([*notes.columns, JOINED, *(f"{JOINED}.{name}" for name in outcomes.columns)]))
    notes.flat |= {JOINED, *(f"{JOINED}.{name}" for name in outcomes.flat)}
    notes.doubts += [f"{settings.file}: {doubt}" for doubt in outcomes.doubts]
    notes.detected += [f"join.{key}" for key in outcomes.detected]
    notes.joined = Joined(
        file=settings.file,
        rows=len(rows),
        matched=len(matches) - matches.count(None),
        unmatched=matches.count(None),
        unused=len(rows) - sum(len(groups[at]) for at in merged),
        repeated_keys=sum(len(group) > 1 for group in groups),
        shared_keys=len(shared) + sum(_has_several_patients(row, columns.unit) for row in merged.values()),
    )


@lru_cache(maxsize=256)
def is_joined(column: str) -> bool:
    return loose(column.partition(".")[0]) == JOINED


def key_reader(place_name: str) -> Callable[[Row, Sequence[str]], bytes]:
    """For notes with this kind of place, and the file that is joined to them. A key is empty unless all its parts are
    there. Keys are compared exactly, apart from a closing `.0`, a file's ending and a FHIR reference's type."""
    plain: Callable[[str], str] = {"file": without_ending, "resource": without_type}.get(place_name, str)

    def read(row: Row, names: Sequence[str]) -> bytes:
        parts = [without_point(plain(_or("", text_of, row, name))) for name in names]
        return ascii(parts).encode() if all(parts) else b""

    return read


def _check_columns(notes: Parsed, outcomes: Parsed, source: str, settings: Join) -> None:
    wanted = (source, notes, [*settings.on]), (settings.file, outcomes, [*settings.on.values(), *settings.filter])
    for file, table, names in wanted:
        for name in names if table.columns else ():
            if not holds(table.columns, table.flat, name):
                raise InputError(f"{file} has no column {shown(name)} for `join`. Choose from {listed(table.columns)}.")


def _matches(notes: Sequence[_Key], outcomes: Sequence[_Key]) -> tuple[list[list[int]], list[int | None]]:
    """The outcomes in groups with one key and patient, and each note's group. Grouping first keeps the work linear."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def table(keys: Sequence[_Key]) -> pa.Table:
        key, patient = (pa.array((each[side] for each in keys), pa.large_binary(), size=len(keys)) for side in (0, 1))
        return pa.table({"key": key, "patient": patient, "row": pa.array(range(len(keys)), pa.int64())})

    grouped = table(outcomes).filter(pc.field("key") != b"")
    grouped = grouped.group_by(["key", "patient"], use_threads=False).aggregate([("row", "list")])
    groups = grouped.select(["key", "patient"]).append_column("named", pa.array(range(len(grouped)), pa.int64()))
    unnamed = groups.filter(pc.field("patient") == b"").select(["key", "named"]).rename_columns(["key", "unnamed"])
    found = table(notes).join(groups, ["key", "patient"], use_threads=False).join(unnamed, "key", use_threads=False)
    found = found.sort_by("row")
    return grouped["row_list"].to_pylist(), pc.coalesce(found["named"], found["unnamed"]).to_pylist()


def _merged(rows: Sequence[Row]) -> dict[str, Any]:
    """A column in which the rows differ becomes the list of its values."""
    if len(rows) == 1:
        return {JOINED: "yes"} | {f"{JOINED}.{name}": cell for name, cell in rows[0].items()}
    cells: dict[str, dict[str, Any]] = {}
    for row in rows[:MOST_MATCHES]:
        for name, cell in row.items():
            if text := _or("", as_text, cell):
                cells.setdefault(f"{JOINED}.{name}", {}).setdefault(text, cell)
    lists = {name: list(values.values()) for name, values in cells.items()}
    return {JOINED: "yes"} | {name: values if len(values) > 1 else values[0] for name, values in lists.items()}


def _unusable(row: Row, matches: int, unit: str | None) -> str | None:
    if matches > MOST_MATCHES:
        return f"its key has {matches:,} rows in the joined file, above the limit of {MOST_MATCHES:,}"
    return "the joined file gives it several patients" if _has_several_patients(row, unit) else None


def _has_several_patients(row: Row, unit: str | None) -> bool:
    return bool(unit and is_joined(unit) and isinstance(_or(None, cell_of, row, unit), list))


def _elsewhere(fault: Fault, table: Parsed, file: str) -> Fault:
    title = shown(table.place_titles[fault.place - 1]) if table.place_titles and fault.place else fault.place
    return replace(fault, place=0, elsewhere=fault.elsewhere or f"in {file}, {table.place_name} {title}")


def _or(default: Any, read: Callable[..., Any], *arguments: Any) -> Any:
    """No row may fail the whole file."""
    try:
        return read(*arguments)
    except (UnusableRowError, RecursionError):
        return default
