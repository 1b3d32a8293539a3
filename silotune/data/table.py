"""One reader for every kind of data file."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silotune.data.arrow import parse_parquet, read_hub, read_saved
from silotune.data.cells import as_text, fold
from silotune.data.delimited import parse_delimited
from silotune.data.jsonfile import parse_json
from silotune.data.parsed import Fault, Parsed
from silotune.data.template import parse_template
from silotune.schema.columns import Columns
from silotune.schema.decoding import decode
from silotune.schema.errors import InputError, nearest
from silotune.schema.files import full_path

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
}
_UNSUPPORTED = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"%PDF-": "a PDF document",
    b"SQLite format 3\x00": "a database",
    b"ARROW1\x00": "an Arrow file",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}


@dataclass(frozen=True)
class Table:
    source: str
    columns: tuple[str, ...]
    rows: list[dict[str, Any]]
    """A row of a JSON file holds only the columns that it has."""
    places: tuple[int, ...] = ()
    """Where each row begins, from 1. If empty, rows are known by their number."""
    place_name: str = "row"
    malformed: tuple[Fault, ...] = ()
    """Rows that could not be parsed, and so are not in `rows`."""
    notes: tuple[str, ...] = ()
    """What the reader detected or passed over, for whoever holds the file."""

    def place(self, row: int) -> int:
        return self.places[row] if self.places else row + 1

    def digest(self) -> str:
        """SHA-256 of the rows as text, so the same whatever the file's format, encoding or order of columns."""
        digest = hashlib.sha256()
        for row in self.rows:
            try:
                cells = {column: text for column, cell in row.items() if (text := as_text(cell))}
            except RecursionError:
                cells = {}
            digest.update(json.dumps(cells, sort_keys=True).encode() + b"\n")
        return digest.hexdigest()


def locate(source: str, root: Path) -> str:
    """`source` as an absolute path, starting at `root` if it is relative. An `hf:` source is no path."""
    if source.startswith("hf:"):
        return source
    return str(full_path(source, root))


def read_table(source: str, columns: Columns | None = None) -> Table:
    """Raises `InputError` if the source as a whole is unreadable. A malformed row goes into `Table.malformed`."""
    parsed = read_hub(source) if source.startswith("hf:") else _read_path(source, columns or Columns())
    return Table(
        source,
        tuple(parsed.columns),
        parsed.rows,
        tuple(parsed.places),
        parsed.place_name,
        tuple(parsed.malformed),
        tuple(parsed.notes),
    )


def _read_path(source: str, columns: Columns) -> Parsed:
    path = Path(source)
    try:
        if path.is_dir():
            return read_saved(path, source)
        raw = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{source} does not exist. {_missing_file_fix(path)}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{source} cannot be read ({reason}). Check the path and its permissions.") from None
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.decompress(raw)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{source} is a damaged gzip file ({error}). Copy or compress it again.") from None
    for magic, kind in _UNSUPPORTED.items():
        if raw.startswith(magic):
            raise InputError(f"{source} is {kind}, which cannot be read. Save the table as CSV, JSON or Parquet.")

    file_format = columns.file_format or _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if file_format == "parquet" or raw[:4] == raw[-4:] == b"PAR1":
        return parse_parquet(raw, source)
    text = decode(raw, source, columns.encoding, keep_invalid=True).replace("\r\n", "\n").replace("\r", "\n")
    # DOS-era exporters end the file with Ctrl-Z.
    return _parse_text(text.removesuffix("\x1a"), source, file_format, columns)


def _parse_text(text: str, source: str, file_format: str | None, columns: Columns) -> Parsed:
    expected = _expected_names(columns)
    if file_format in ("json", "jsonl") or (file_format is None and text.lstrip()[:1] in ("{", "[")):
        return parse_json(text, source, expected, by_line=file_format == "jsonl")
    lines = text.split("\n")
    if file_format == "text" and (columns.file_format or not _is_table(lines[0], columns, expected)):
        parsed = Parsed(["text"])
        for number, line in enumerate(lines, 1):
            if line.strip():
                parsed.add(number, {"text": line})
        return parsed
    return parse_delimited(lines, source, "\t" if file_format in ("tsv", "text") else ",", columns, expected)


def _is_table(first_line: str, columns: Columns, expected: Set[str]) -> bool:
    """Excel gives its tab-separated files the ending .txt."""
    names = [fold(name.strip('"')) for name in first_line.split("\t")]
    return bool(columns.delimiter or columns.header) or (len(names) > 1 and not expected.isdisjoint(names))


def _expected_names(columns: Columns) -> set[str]:
    """The folded names of the columns that will be read, by which the parsers recognise a header."""
    names = [columns.label or "label", columns.messages, columns.unit, columns.group, *(columns.labels or {}).values()]
    names += [*columns.map, *columns.filter, *columns.exclude]
    for key in ("text", "text_pair", "prompt", "response"):
        if template := getattr(columns, key):
            names += parse_template(template, key).columns
    if not (columns.text or columns.prompt or columns.messages):
        names += ["text", "prompt", "response", "messages"]
    return {fold(name) for name in names if name}


def _missing_file_fix(path: Path) -> str:
    try:
        guess = nearest(path.name, (sibling.name for sibling in path.parent.iterdir()))
    except OSError:
        guess = None
    return f"Did you mean {guess!r}?" if guess else "Check the path, and the folder that relative paths start at."
