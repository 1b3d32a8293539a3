"""CSV and TSV files. Every cell stays text."""

import re
from collections import Counter
from collections.abc import Sequence, Set

from silotune.data.cells import fold
from silotune.data.header import DELIMITERS, find_header
from silotune.data.parsed import Fault, Parsed
from silotune.data.quoting import fits, split_rows
from silotune.schema.columns import Columns
from silotune.schema.errors import InputError

_EXCEL_DELIMITER = re.compile(r'"?sep=([^"\w])"?', re.IGNORECASE)
_QUOTE_FIX = "Put the whole cell in double quotes, and double each quote inside it."


def parse_delimited(lines: list[str], source: str, usual: str, columns: Columns, expected: Set[str]) -> Parsed:
    """`usual` is the delimiter that the file's name suggests."""
    if columns.delimiter in ('"', "\n", "\r"):
        raise InputError(f'{source}: {columns.delimiter!r} cannot be the `delimiter`. Use one such as ";" or "\\t".')
    declared = _EXCEL_DELIMITER.fullmatch(lines[0].strip(" "))
    if declared:
        lines = ["", *lines[1:]]
    fixed = columns.delimiter or (declared[1] if declared else None)
    header = find_header(lines, [fixed] if fixed else [usual, *DELIMITERS], expected, columns.header)

    names = _unique(header.names)
    # A delimiter at the end of the header row opens a column that rows are free to leave out.
    needed = max((number for number, name in enumerate(header.names, 1) if name.strip()), default=len(names))
    title = [fold(name) for name in header.names]
    parsed = Parsed(names, notes=[f"Cells are separated by {header.dialect.delimiter!r}."])
    if header.line is None and not columns.header:
        parsed.notes.append("The file has no header row. Name its columns with `header`.")
    elif any(line.strip() for line in lines[: header.line or 0]):
        parsed.notes.append(f"The header is on line {(header.line or 0) + 1}; the lines above it are taken as a title.")

    repeats = 0
    for line, cells in split_rows(lines, header.dialect, header.line or 0, len(names)):
        if line == header.line or (cells is not None and not "".join(cells).strip()):
            continue
        if cells is None:
            parsed.malformed.append(Fault(line + 1, "a quote is misplaced or never closed", _QUOTE_FIX))
        elif not (needed <= len(cells) < len(names) or fits(cells, len(names))):
            parsed.malformed.append(_ragged(line + 1, len(cells), needed, header.dialect.delimiter))
        elif _repeats(cells, title):
            repeats += 1
        else:
            parsed.add(line + 1, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False)))
    if repeats:
        parsed.notes.append(f"Rows left out because they repeat the header: {repeats:,}.")
    _drop_empty_columns(parsed, needed)
    return parsed


def _repeats(cells: list[str], title: list[str]) -> bool:
    """Joined exports repeat their header, and byte-order mark. With one column, the row could as well be data."""
    return (
        len(title) > 1
        and fold(cells[0].lstrip("\ufeff").strip('"')) == title[0]
        and all(fold(cell) == name for cell, name in zip(cells[1:], title[1:], strict=False))
    )


def _ragged(line: int, count: int, width: int, delimiter: str) -> Fault:
    fix = (
        f"Put cells that hold {delimiter!r} in double quotes."
        if count > width
        else "Add the missing cells, put cells with line breaks in double quotes, or delete the line."
    )
    return Fault(line, f"the row has {count} {'cell' if count == 1 else 'cells'}, not {width}", fix)


def _unique(header: Sequence[str]) -> list[str]:
    """Columns that share a name are all numbered, so that none is picked silently."""
    names = [name.strip() or f"column_{number}" for number, name in enumerate(header, 1)]
    counts = Counter(names)
    taken = set(names)
    last: Counter[str] = Counter()
    for index, name in enumerate(names):
        if counts[name] > 1:
            while names[index] in taken:
                last[name] += 1
                names[index] = f"{name}_{last[name]}"
            taken.add(names[index])
    return names


def _drop_empty_columns(parsed: Parsed, needed: int) -> None:
    while len(parsed.columns) > needed and not any(row[parsed.columns[-1]].strip() for row in parsed.rows):
        name = parsed.columns.pop()
        for row in parsed.rows:
            del row[name]
