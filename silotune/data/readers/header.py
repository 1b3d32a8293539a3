"""Finds the delimiter and the header row of a delimited file, from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median

from silotune.data.cells import fold, loose
from silotune.data.readers.parsed import Fault
from silotune.data.readers.quoting import Dialect, split_rows

DELIMITERS = ("\t", ";", ",", "|")
SAMPLE_ROWS = 60
_SAMPLE_LINES = 2000
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Sample = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Expected:
    """The folded names of the columns that will be read, by which the parsers recognise a header."""

    names: Set[str]
    sole: str | None = None
    """The one that the settings name, where they name no other."""

    def hits(self, cells: Sequence[str]) -> int:
        return len({*map(loose, _folded(cells))} & {*map(loose, self.names)})

    def is_header(self, cells: Sequence[str]) -> bool:
        """The first such row is the header, whatever the rows below it hold. A name alone could be a title."""
        alone = self.sole is not None and loose(self.sole) in map(loose, _folded(cells))
        return self.hits(cells) > 1 or (alone and _count_filled(cells) > 1)


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    line: int | None
    """From 0; None if the file has no header row."""
    names: list[str]
    above: Sequence[Fault] = ()
    """Records that stand above the header."""


def find_header(
    lines: Sequence[str], dialects: Sequence[Dialect], expected: Expected, given: Sequence[str] | None
) -> Header:
    """`dialects` come in order of preference."""
    start = lines[:_SAMPLE_LINES]
    samples = {dialect: _sample(start, dialect) for dialect in dialects}
    dialect = max(samples, key=lambda dialect: _score(samples[dialect], expected, given))
    sample = samples[dialect]
    if given or not sample:
        return Header(dialect, None, list(given or ()))
    position = header_position(sample, expected)
    if position is None:
        width = len(sample[_first_full_row(sample)][1])
        return Header(dialect, None, [f"column_{number}" for number in range(1, width + 1)])
    line, cells = sample[position]
    dialect = replace(dialect, padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]))
    cells = next(split_rows(lines, dialect, line))[1] or cells
    return Header(dialect, line, cells, records_above([(at + 1, row) for at, row in sample], position))


def header_position(sample: Sample, expected: Expected) -> int | None:
    """Which of the first rows that are not blank is the header, if any."""
    position = _named_row(sample, expected)
    if position is not None:
        return position
    position = _first_full_row(sample)
    cells, rest = sample[position][1], [row for _, row in sample[position + 1 :]]
    return None if not expected.hits(cells) and _is_data(cells, rest) else position


def records_above(sample: Sample, position: int) -> list[Fault]:
    """Sorting a sheet can move its header down among the records. Those above it must not pass for a title.

    A record is over half as full as the usual row, and has a value that the same column has again.
    """
    usual = median(_count_filled(cells) for _, cells in sample[position:])
    above = [(place, cells) for place, cells in sample[:position] if 2 * _count_filled(cells) > max(usual, 2)]
    below = [cells for _, cells in sample[position + 1 :]]
    shared: dict[int, set[tuple[int, str]]] = {}
    for place, cells in above:
        others = below or [other for _, other in above if other is not cells]
        if values := _values(cells) & set().union(*map(_values, others)):
            shared[place] = values
    # One row that only shares a number, such as "Page, 1", is likelier a title.
    if len(shared) < 2 and all(_NUMBER.fullmatch(value) for values in shared.values() for _, value in values):
        return []
    return [Fault(place, "the row stands above the header", "Move the header row to the top.") for place, _ in above]


def _values(cells: Sequence[str]) -> set[tuple[int, str]]:
    return {(column, cell.strip()) for column, cell in enumerate(cells) if cell.strip()}


def _count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _folded(cells: Sequence[str]) -> set[str]:
    return {fold(cell.strip(' "')) for cell in cells}


def _sample(lines: Sequence[str], dialect: Dialect) -> Sample:
    rows = ((line, cells) for line, cells in split_rows(lines, dialect) if cells and "".join(cells).strip())
    return list(islice(rows, SAMPLE_ROWS))


def _score(sample: Sample, expected: Expected, given: Sequence[str] | None) -> tuple[int, int, float]:
    """Among rows that name columns, the earlier wins, so that no note below the header can pass for it."""
    if not sample:
        return 0, 0, 0
    widths = Counter(len(cells) for _, cells in sample)
    if given:
        return widths[len(given)], 0, 0
    position = _named_row(sample, expected)
    if position is not None:
        line, cells = sample[position]
        return 1 + expected.is_header(cells), -line, len(cells)
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
    return 0, 0, count / len(sample) if width > 1 and 2 * count >= len(sample) else 0


def _named_row(sample: Sample, expected: Expected) -> int | None:
    """The first row that names expected columns. Below the first row, one name could be a coincidence."""
    named = (position for position, (_, cells) in enumerate(sample) if expected.is_header(cells))
    return next(named, 0 if expected.hits(sample[0][1]) else None)


def _filled(cells: list[str]) -> int:
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _first_full_row(sample: Sample) -> int:
    """Titles are narrower than the table, or padded to its width with empty cells."""
    widths = Counter(_filled(cells) for _, cells in sample)
    width = max(widths, key=lambda width: (widths[width], width))
    position = next(position for position, (_, cells) in enumerate(sample) if _filled(cells) >= width)
    return position + _spans_columns(sample[position][1][:width], [row for _, row in sample[position + 1 :]])


def _spans_columns(cells: list[str], rest: list[list[str]]) -> bool:
    """Whether this is a row of headings over groups of columns: it has gaps, and a row of names follows it."""
    if len(rest) < 2 or all(cell.strip() for cell in cells[1:]):
        return False
    names = [cell.strip() for cell in rest[0][: len(cells)]]
    return len(names) == len(cells) and all(names) and _names_numbers(names, rest[1:])


def _names_numbers(names: list[str], rows: list[list[str]]) -> bool:
    return any(
        not _NUMBER.fullmatch(name) and all(at < len(row) and _NUMBER.fullmatch(row[at].strip()) for row in rows)
        for at, name in enumerate(names)
    )


def _is_data(first: list[str], rest: list[list[str]]) -> bool:
    """True if a cell of the first row is like those below it, and none is a word above numbers."""
    alike = False
    # Joined exports repeat the header, with their byte-order mark before it.
    rows = [row for row in rest if len(row) == len(first) and [row[0].lstrip('\ufeff"').rstrip('"'), *row[1:]] != first]
    for index, cell in enumerate(cell.strip() for cell in first):
        below = [row[index].strip() for row in rows if row[index].strip()]
        if not cell or not below:
            continue
        numbers = all(_NUMBER.fullmatch(value) for value in below)
        if numbers and not _NUMBER.fullmatch(cell):
            return False
        alike = alike or numbers or cell in below
    return alike
