"""CSV and TSV files. Every cell stays text."""

import re
from collections.abc import Iterator

from silotune.data.readers import grid
from silotune.data.readers.header import DELIMITERS, Expected, Header, find_header
from silotune.data.readers.parsed import Fault, Parsed
from silotune.data.readers.quoting import Dialect, fits, split_rows
from silotune.errors import InputError
from silotune.schema.columns import Columns

_EXCEL_DELIMITER = re.compile(r'"?sep=([^"\w])"?', re.IGNORECASE)
_QUOTE_FIX = "Put the whole cell in double quotes, and double each quote inside it."


def parse_delimited(lines: list[str], source: str, usual: str, columns: Columns, expected: Expected) -> Parsed:
    """`usual` is the delimiter that the file's name suggests."""
    if columns.delimiter in ('"', "\n", "\r"):
        raise InputError(f'{source}: {columns.delimiter!r} cannot be the `delimiter`. Use one such as ";" or "\\t".')
    declared = _EXCEL_DELIMITER.fullmatch(lines[0].strip(" "))
    if declared:
        lines = ["", *lines[1:]]
    fixed = columns.delimiter or (declared[1] if declared else None)
    dialects = [Dialect(delimiter, quoted=columns.quoted) for delimiter in ([fixed] if fixed else [usual, *DELIMITERS])]
    header = find_header(lines, dialects, expected, columns.header)

    parsed = Parsed(malformed=list(header.above), notes=[f"Cells are separated by {header.dialect.delimiter!r}."])
    if header.line is None or not expected.is_header(header.names):
        parsed.detected += [key for key, value in (("header", columns.header), ("delimiter", fixed)) if not value]
    if header.dialect.delimiter == "\t" and columns.quoted is None:
        parsed.detected.append("quoted")
    if header.line is None and header.names and not columns.header:
        parsed.notes.append("The file has no header row. Name its columns with `header`.")
    elif not header.above and any(line.strip() for line in lines[: header.line or 0]):
        parsed.notes.append(f"The header is on line {(header.line or 0) + 1}; the lines above it are taken as a title.")
    torn: list[int] = []
    grid.fill(parsed, source, header.names, _rows(lines, header, parsed.malformed, torn))
    if torn:
        parsed.doubts.append(
            f"Quotes that may enclose a cell of several lines: {len(torn):,}, the first on line {torn[0] + 1}. Each "
            "line was read as a row. Set quoted = true if they are one cell, or quoted = false if they are rows."
        )
    return parsed


def _rows(lines: list[str], header: Header, malformed: list[Fault], torn: list[int]) -> Iterator[tuple[int, list[str]]]:
    needed, width = grid.named_width(header.names), len(header.names)
    for line, cells in split_rows(lines, header.dialect, header.line or 0, width, torn):
        if line == header.line or (cells is not None and not "".join(cells).strip()):
            continue
        if cells is None:
            malformed.append(Fault(line + 1, "a quote is misplaced or never closed", _QUOTE_FIX))
        elif needed <= len(cells) < width or fits(cells, width):
            yield line + 1, cells
        else:
            malformed.append(_ragged(line + 1, cells, needed, header.dialect.delimiter))


def _ragged(line: int, cells: list[str], width: int, delimiter: str) -> Fault:
    count, breaks = len(cells), sum(cell.count("\n") for cell in cells)
    fix = (
        f"Put cells that hold {delimiter!r} in double quotes."
        if count > width
        else "Add the missing cells, put cells with line breaks in double quotes, or delete the line."
    )
    runs_on = f", and its quotes run on to line {line + breaks}" if breaks else ""
    return Fault(line, f"the row has {count} {'cell' if count == 1 else 'cells'}, not {width}{runs_on}", fix)
