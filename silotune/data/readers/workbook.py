"""Excel workbooks. A sheet gives the rows that the same table gives as CSV."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from silotune.data.cells import Choices, as_text, listed, shown
from silotune.data.readers import grid
from silotune.data.readers.header import SAMPLE_ROWS, Expected, Sample, header_position, records_above
from silotune.data.readers.limits import Limits
from silotune.data.readers.parsed import Fault, Parsed
from silotune.errors import InputError
from silotune.schema.columns import Columns

_ZERO_PADDED = re.compile("0{2,}")


def parse_workbook(raw: bytes, source: str, columns: Columns, expected: Expected, limits: Limits) -> Parsed:
    parsed = Parsed(place_name="row")
    with _failures_named(source):
        _check_archive(raw, source, limits)
        with closing(_open(raw, results=False)) as book:
            sheet = _choose(book, source, columns.sheet, expected, limits)
            others = [each.title for each in book.worksheets if each is not sheet]
            formulas: dict[int, list[int]] = {}
            rows = dict(_rows(sheet, source, limits, formulas))
        parsed.notes.append(f"The rows are those of the sheet {shown(sheet.title)}.")
        if others:
            parsed.notes.append(f"Sheets that were not read: {listed(others)}.")
            parsed.detected += [] if columns.sheet else ["sheet"]
        if formulas and (unknown := _insert_results(raw, sheet.title, rows, formulas)):
            parsed.notes.append(
                f"Formulas with no stored result, read as their own text: {unknown:,}. Saving in Excel stores results."
            )
    filled = [(number, cells) for number, cells in rows.items() if any(cells)]
    width = max((len(cells) for _, cells in filled), default=0)
    position = None if columns.header or not filled else header_position(_padded(filled[:SAMPLE_ROWS]), expected)
    if not columns.header and (position is None or not expected.is_header(filled[position][1])):
        parsed.detected.append("header")
    if position is not None:
        parsed.malformed = records_above(filled[:SAMPLE_ROWS], position)
        if position and not parsed.malformed:
            parsed.notes.append(f"The header is in row {filled[position][0]}; the rows above it are taken as a title.")
        header = filled[position][1]
        return grid.fill(parsed, source, header + [""] * (width - len(header)), filled[position + 1 :])
    if filled and not columns.header:
        parsed.notes.append("The sheet has no header row. Name its columns with `header`.")
    header = columns.header or [f"column_{number}" for number in range(1, width + 1)]
    parsed.malformed = [
        Fault(number, f"the row has {len(cells)} cells, not {len(header)}", "Name every column in `header`.")
        for number, cells in filled
        if any(cells[len(header) :])
    ]
    return grid.fill(parsed, source, header, (row for row in filled if not any(row[1][len(header) :])))


@contextmanager
def _failures_named(source: str) -> Iterator[None]:
    try:
        # The package's warnings are about styles and extensions, or quote a cell.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The package passes on whatever its zip, XML and number parsers raise.
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{source} is a damaged workbook or zip archive ({reason}). Save it again as .xlsx or CSV."
        ) from None


def _check_archive(raw: bytes, source: str, limits: Limits) -> None:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        # `zipfile` unpacks no more than the size that a member declares.
        limits.check(source, size=sum(member.file_size for member in archive.infolist()))
        if not any(
            name.startswith("xl/") and name.endswith(".xml") and "workbook" in name for name in archive.namelist()
        ):
            raise InputError(
                f"{source} is a zip archive, or a document other than an .xlsx workbook. "
                "Unpack it, or save the table as .xlsx or CSV."
            )


def _open(raw: bytes, *, results: bool) -> Any:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        # Some exporters declare too small a range, and the package would stop at its edge.
        sheet.reset_dimensions()
    return book


def _choose(book: Any, source: str, name: str | None, expected: Expected, limits: Limits) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name:
        if found := Choices(sheets).find(name):
            return sheets[found]
        raise InputError(f"{source} has no sheet {shown(name)}. Set `sheet` to one of {listed(sheets)}.")
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"] or list(sheets)
    if len(visible) == 1:
        return sheets[visible[0]]
    ranks = {
        title: _rank(list(islice(_rows(sheets[title], source, limits, {}), SAMPLE_ROWS)), expected) for title in visible
    }
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and any(ranks[best[0]]):
        raise InputError(f"{source} holds several tables: {listed(best)}. Set `sheet` to one of them.")
    return sheets[best[0]]


def _rank(sample: Sample, expected: Expected) -> tuple[int, bool, bool]:
    """A sheet that names the wanted columns comes before any other table, and a table before a page of notes."""
    names = max((expected.hits(cells) for _, cells in sample), default=0)
    return names, sum(sum(map(bool, cells)) > 1 for _, cells in sample) > 1, bool(sample)


def _rows(sheet: Any, source: str, limits: Limits, formulas: dict[int, list[int]]) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each row that is not blank. Where the formulas are goes into `formulas`."""
    for number, row in enumerate(sheet.iter_rows(), 1):
        limits.check(source, rows=number)
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if places := [at for at in range(len(cells)) if row[at].data_type == "f"]:
            formulas[number] = places
        if cells:
            yield number, cells


def _insert_results(raw: bytes, title: str, rows: dict[int, list[str]], formulas: dict[int, list[int]]) -> int:
    """Put in the results that Excel stored, and count the formulas that have none.

    Those keep their text, since programs that write workbooks take any note that begins with "=" for a formula.
    """
    unknown = 0
    with closing(_open(raw, results=True)) as book:
        for number, row in enumerate(book[title].iter_rows(), 1):
            for at in formulas.get(number, ()):
                if row[at].value is None and row[at].data_type != "str":
                    unknown += 1
                else:
                    rows[number][at] = _text(row[at])
    return unknown


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        if "_x" in value:
            from openpyxl.utils.escape import unescape

            value = unescape(value)
        return value.replace("\r\n", "\n").replace("\r", "\n").strip()
    if cell.data_type == "f":
        return getattr(value, "text", None) or "="
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    text = as_text(value)
    # Patient 007 is often the number 7, shown in the format 000.
    if text.isdecimal() and cell.has_style and _ZERO_PADDED.fullmatch(cell.number_format):
        return text.zfill(len(cell.number_format))
    return text


def _padded(sample: Sample) -> Sample:
    width = max(len(cells) for _, cells in sample)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in sample]
