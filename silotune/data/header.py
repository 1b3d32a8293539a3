"""Finds the delimiter and the header row of a delimited file, from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import islice

from silotune.data.cells import fold
from silotune.data.quoting import Dialect, split_rows

DELIMITERS = ("\t", ";", ",", "|")
SAMPLE_ROWS = 60
_SAMPLE_LINES = 2000
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Sample = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    line: int | None
    """From 0; None if the file has no header row."""
    names: list[str]


def find_header(
    lines: Sequence[str], delimiters: Sequence[str], expected: Set[str], given: Sequence[str] | None
) -> Header:
    """`delimiters` come in order of preference. `expected` holds the folded names of the columns that will be used."""
    start = lines[:_SAMPLE_LINES]
    samples = {delimiter: _sample(start, Dialect(delimiter)) for delimiter in delimiters}
    delimiter = max(samples, key=lambda delimiter: _score(samples[delimiter], expected, given))
    sample = samples[delimiter]
    if given or not sample:
        return Header(Dialect(delimiter), None, list(given or ()))
    position = header_position(sample, expected)
    if position is None:
        width = len(sample[_first_full_row(sample)][1])
        return Header(Dialect(delimiter), None, [f"column_{number}" for number in range(1, width + 1)])
    line, cells = sample[position]
    dialect = Dialect(delimiter, padded=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]))
    cells = next(split_rows(lines, dialect, line))[1] or cells
    return Header(dialect, line, cells)


def header_position(sample: Sample, expected: Set[str]) -> int | None:
    """Which of the first rows that are not blank is the header, if any."""
    position = _named_row(sample, expected)
    if position is not None:
        return position
    position = _first_full_row(sample)
    cells, rest = sample[position][1], [row for _, row in sample[position + 1 :]]
    return None if not _hits(cells, expected) and _is_data(cells, rest) else position


def most_names(sample: Sample, expected: Set[str]) -> int:
    """How many of the expected columns the likeliest header row names."""
    return max((_hits(cells, expected) for _, cells in sample), default=0)


def _sample(lines: Sequence[str], dialect: Dialect) -> Sample:
    rows = ((line, cells) for line, cells in split_rows(lines, dialect) if cells and "".join(cells).strip())
    return list(islice(rows, SAMPLE_ROWS))


def _score(sample: Sample, expected: Set[str], given: Sequence[str] | None) -> tuple[int, int, float]:
    """Among rows that name columns, the earlier wins, so that no note below the header can pass for it."""
    if not sample:
        return 0, 0, 0
    widths = Counter(len(cells) for _, cells in sample)
    if given:
        return widths[len(given)], 0, 0
    position = _named_row(sample, expected)
    if position is not None:
        line, cells = sample[position]
        return min(2, _hits(cells, expected)), -line, len(cells)
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
    return 0, 0, count / len(sample) if width > 1 and 2 * count >= len(sample) else 0


def _hits(cells: list[str], expected: Set[str]) -> int:
    return len({fold(cell.strip(' "')) for cell in cells} & expected)


def _named_row(sample: Sample, expected: Set[str]) -> int | None:
    """The first row that names expected columns. Below the first row, one name could be a coincidence."""
    hits = [min(2, _hits(cells, expected)) for _, cells in sample]
    if max(hits) >= 2:
        return hits.index(max(hits))
    return 0 if hits[0] else None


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
