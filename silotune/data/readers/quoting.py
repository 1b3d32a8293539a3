"""Lines of a delimited file to lists of cells, mending stray quotes where that can be done.

The `csv` module lets an unclosed quote swallow the rows after it. Here a row that is not valid CSV is read again as
one line, in the ways that careless writers quote. Two stray quotes that happen to make one valid long cell cannot be
told from a real one.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# The default of 128 KB is shorter than some clinical notes.
csv.field_size_limit(2**31 - 1)

_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool = False
    """Spaces follow the delimiter, so a quote after them still opens a cell."""
    quoted: bool | None = None
    """Whether quotes enclose cells. With None they do, except where they look like stray ones."""

    def parse(self, lines: Sequence[str], start: int, stop: int, escape: str | None = None) -> tuple[list[str], int]:
        """The cells of the row that begins at `start`, or none if it is not valid CSV; and how many lines were read."""
        reader = csv.reader(
            (lines[index] + "\n" for index in range(start, stop)),
            delimiter=self.delimiter,
            skipinitialspace=self.padded,
            escapechar=escape,
            strict=True,
        )
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return [], reader.line_num


def fits(cells: list[str], width: int) -> bool:
    """Empty cells past the last column are only trailing delimiters."""
    return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def split_rows(
    lines: Sequence[str], dialect: Dialect, start: int = 0, width: int | None = None, torn: list[int] | None = None
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line, from 0, with its cells; None where the quoting is beyond repair.

    Lines that begin a valid row of several lines, and are still read as a row of their own, go into `torn`.
    """
    failed_until = 0
    while start < len(lines):
        line = lines[start]
        if '"' not in line or dialect.quoted is False:
            plain = line.split(dialect.delimiter)
            yield start, [cell.lstrip(" ") for cell in plain] if dialect.padded else plain
            start += 1
            continue
        # Lines inside a span that already failed are read one by one. Scanning on from each would be quadratic.
        cells, span = dialect.parse(lines, start, start + 1 if start < failed_until else len(lines))
        if cells and not (span > 1 and _are_whole_rows(lines[start : start + span], dialect, width)):
            # Only a row with too many cells is read again. A short one could be made to fit by tearing a quoted cell.
            too_wide = span == 1 and width is not None and len(cells) > width and not fits(cells, width)
            yield start, (_repair(line, dialect, width) or cells) if too_wide else cells
            start += span
        else:
            if cells and width is not None and torn is not None and fits(cells, width):
                torn.append(start)
            failed_until = max(failed_until, start + span - 1)
            yield start, _repair(line, dialect, width)
            start += 1


def _are_whole_rows(lines: Sequence[str], dialect: Dialect, width: int | None) -> bool:
    """Whether two stray quotes in an unquoted TSV file only look like the ends of one long cell.

    Commas give no such evidence: prose is full of them.
    """
    if dialect.quoted or dialect.delimiter != "\t" or width is None or width < 2:
        return False
    return all(fits(line.split("\t"), width) for line in lines if line.strip())


def _repair(line: str, dialect: Dialect, width: int | None) -> list[str] | None:
    for cells in _other_readings(line, dialect):
        if cells and (width is None or fits(cells, width)):
            return cells
    return None


def _other_readings(line: str, dialect: Dialect) -> Iterator[list[str]]:
    delimiter = dialect.delimiter
    if '\\"' in line and delimiter != "\\":
        yield dialect.parse([line], 0, 1, escape="\\")[0]
    if delimiter != " ":
        unpadded = re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line)
        yield Dialect(delimiter, padded=True).parse([unpadded], 0, 1)[0]
    yield [cell[1:-1] if _QUOTED.fullmatch(cell) else cell for cell in line.split(delimiter)]
