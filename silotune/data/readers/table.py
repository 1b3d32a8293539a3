"""One reader for every kind of data file."""

import gzip
import hashlib
import io
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silotune.data.cells import as_text, fold, holds, listed, shown
from silotune.data.layouts import KNOWN_NAMES
from silotune.data.readers import fhir
from silotune.data.readers.arrow import is_saved, parse_parquet, read_hub, read_saved
from silotune.data.readers.conll import looks_like_conll, parse_conll
from silotune.data.readers.delimited import parse_delimited
from silotune.data.readers.folder import has_texts, read_texts
from silotune.data.readers.header import SAMPLE_ROWS, Expected
from silotune.data.readers.join import is_joined, join
from silotune.data.readers.jsonfile import parse_json
from silotune.data.readers.limits import LIMITS, Limits
from silotune.data.readers.parsed import Fault, Parsed
from silotune.data.readers.workbook import parse_workbook
from silotune.data.template import named_columns
from silotune.errors import InputError, nearest
from silotune.io.decoding import decode, unfenced, unix_lines
from silotune.io.files import full_path
from silotune.schema.columns import Columns
from silotune.schema.findings import Joined

ONE_ROW_A_LINE = "Each line that is not blank is one row."

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
    **dict.fromkeys((".conll", ".bio", ".iob"), "conll"),
}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel or Word document",
    b"{\\rtf1": "an RTF document",
    b"BZh91AY&SY": "a bzip2 archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"%PDF-": "a PDF document",
    b"SQLite format 3\x00": "a database",
    b"ARROW1\x00": "an Arrow file",
    b"\xfd7zXZ\x00": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}
# Many records systems export a web page under the ending .xls.
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table)\b", re.IGNORECASE)
_GZIP = b"\x1f\x8b"
_SAVE_AGAIN = "Save the table as CSV, .xlsx, JSON or Parquet."


@dataclass(frozen=True)
class Table:
    source: str
    columns: tuple[str, ...]
    rows: list[dict[str, Any]]
    """A row holds only the columns that it has."""
    places: tuple[int, ...] = ()
    """Where each row begins, from 1. If empty, rows are known by their number."""
    place_name: str = "row"
    malformed: tuple[Fault, ...] = ()
    """Rows that could not be parsed, and so are not in `rows`."""
    notes: tuple[str, ...] = ()
    """What the reader detected or passed over, for whoever holds the file."""
    place_titles: tuple[str, ...] = ()
    """The name of each place, where the places are files."""
    doubts: tuple[str, ...] = ()
    """Where the file could be read in another way, with the key that decides it."""
    detected: tuple[str, ...] = ()
    """Unset keys that the reader chose by looking at records, so that one could change how the others are read."""
    joined: Joined | None = None
    flat: frozenset[str] = frozenset()
    """The columns whose format cannot nest."""

    def holds(self, column: str) -> bool:
        return holds(self.columns, self.flat, column)

    def place(self, row: int) -> int:
        return self.places[row] if self.places else row + 1

    def where(self, fault: Fault) -> str:
        if fault.elsewhere:
            return fault.elsewhere
        return (
            f"{self.place_name} {shown(self.place_titles[fault.place - 1], 80) if self.place_titles else fault.place}"
        )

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


def located(columns: Columns, root: Path) -> Columns:
    """Only the keys of `[data]`, with the joined file as an absolute path."""
    return columns.over(Columns()).with_join_at(lambda file: locate(file, root))


def read_table(
    source: str, columns: Columns | None = None, limits: Limits = LIMITS, kinds: tuple[str, ...] = fhir.NOTES
) -> Table:
    """Raises `InputError` if the source as a whole is unreadable. A malformed row goes into `Table.malformed`.

    `kinds` are the resources to take from a FHIR folder or bundle.
    """
    columns = columns or Columns()
    own = {name for name in _named(columns) if not is_joined(name)}
    parsed = _read(source, columns, own | {*map(fold, columns.join.on if columns.join else ())}, limits, kinds)
    if second := columns.join:
        theirs = {name.partition(".")[2] for name in _named(columns) - own} - {""}
        theirs |= {*map(fold, (*second.on.values(), *second.filter))}
        try:
            outcomes = _read(second.file, second.only_reading(), theirs, limits, fhir.CONDITIONS)
        except InputError as error:
            raise InputError(f"In `join`: {error}") from None
        join(parsed, outcomes, source, columns)
    return Table(
        source,
        tuple(parsed.columns),
        parsed.rows,
        tuple(parsed.places),
        parsed.place_name,
        tuple(parsed.malformed),
        tuple(parsed.notes),
        tuple(parsed.place_titles),
        tuple(parsed.doubts),
        tuple(parsed.detected),
        parsed.joined,
        frozenset(parsed.flat),
    )


def head_of(path: Path, size: int = 4096) -> str:
    """The start of a file as text, and nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            raw = file.read(size)
            file.seek(0)
            raw = gzip.GzipFile(fileobj=file).read(size) if raw.startswith(_GZIP) else raw
        return decode(raw, str(path), None, keep_invalid=True)
    except (OSError, EOFError, zlib.error, InputError):
        return ""


def is_fhir_folder(path: Path) -> bool:
    files = () if has_texts(path) else fhir.export_files(path, (*fhir.NOTES, *fhir.CONDITIONS))
    return any(fhir.resource_type(head_of(file, fhir.FIRST_RESOURCE)) for file in files[:20])


def _read(source: str, columns: Columns, named: set[str], limits: Limits, kinds: tuple[str, ...]) -> Parsed:
    """`named` holds the folded names of the columns that this file is expected to have."""
    if source.startswith("hf:"):
        return read_hub(source, limits)
    path = Path(source)
    try:
        if path.is_dir():
            return _read_folder(path, columns, named, limits, kinds)
        if columns.file_format == "brat":
            raise InputError(f"{source} is no folder. Name the one that holds brat's .txt and .ann files.")
        return _read_file(source, columns, named, limits, kinds)
    except FileNotFoundError:
        raise InputError(f"{source} does not exist. {_missing_file_fix(path)}") from None
    except OSError as error:
        raise InputError(f"{source} cannot be read ({error.strerror}). Check the path and its permissions.") from None


def _read_folder(path: Path, columns: Columns, named: set[str], limits: Limits, kinds: tuple[str, ...]) -> Parsed:
    source, declared = str(path), columns.file_format == "fhir"
    if is_saved(path):
        return read_saved(path, source, limits)
    if not (declared or is_fhir_folder(path)):
        annotated = True if columns.spans or columns.file_format == "brat" else False if named else None
        return _flat(read_texts(path, source, columns.encoding, limits, annotated))
    files = fhir.export_files(path, kinds)
    limits.check(source, size=sum(file.stat().st_size for file in files))
    texts = ((file.name, _text(_bytes(str(file), limits), str(file), columns, limits)) for file in files)
    parsed = fhir.parse_fhir(texts, kinds, in_folder=True)
    parsed.notes.append(
        f"{' and '.join(kinds)} resources are read from {listed(file.name for file in files) or 'no file'}."
    )
    parsed.detected += [] if declared else ["file_format"]
    limits.check(source, rows=len(parsed.rows))
    return parsed


def _bytes(source: str, limits: Limits) -> bytes:
    try:
        limits.check(source, size=Path(source).stat().st_size)
    except ValueError as error:
        raise InputError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None
    with Path(source).open("rb") as file:
        raw = limits.read(file, source)
    try:
        return limits.read(gzip.GzipFile(fileobj=io.BytesIO(raw)), source) if raw.startswith(_GZIP) else raw
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source} is a damaged gzip file ({error}). Copy or compress it again.") from None


def _text(raw: bytes, source: str, columns: Columns, limits: Limits) -> str:
    text = unix_lines(decode(raw, source, columns.encoding, keep_invalid=True))
    limits.check(source, rows=text.count("\n"))
    return text


def format_by_name(source: str) -> str | None:
    return _FORMATS.get(Path(Path(source).name.lower().removesuffix(".gz")).suffix)


def _read_file(source: str, columns: Columns, named: set[str], limits: Limits, kinds: tuple[str, ...]) -> Parsed:
    raw = _bytes(source, limits)
    if raw.startswith(b"PK\x03\x04"):
        return _flat(parse_workbook(raw, source, columns, _expected(columns, named), limits))
    for magic, kind in _UNSUPPORTED.items():
        if raw.startswith(magic):
            raise InputError(f"{source} is {kind}, which cannot be read. {_SAVE_AGAIN}")

    file_format = columns.file_format or format_by_name(source)
    if file_format == "parquet" or raw[:4] == raw[-4:] == b"PAR1":
        return parse_parquet(raw, source, limits)
    text = _text(raw, source, columns, limits)
    del raw
    # Settings that name only a resource's own fields read it as plain JSON.
    wants_fhir = not columns.file_format and (not named or "text" in named or kinds != fhir.NOTES)
    if file_format == "fhir" or (wants_fhir and fhir.resource_type(text)):
        parsed = fhir.parse_fhir([(source, text)], kinds, in_folder=False)
        parsed.detected += [] if columns.file_format else ["file_format"]
    else:
        parsed = _parse_text(text, source, file_format, columns, named)
    limits.check(source, rows=len(parsed.rows))
    return parsed


def _parse_text(text: str, source: str, file_format: str | None, columns: Columns, named: set[str]) -> Parsed:
    open_to_it = not (columns.file_format or columns.header or columns.delimiter or columns.label or columns.labels)
    if file_format == "conll" or (open_to_it and looks_like_conll(text)):
        return parse_conll(text, declared=file_format == "conll")
    if file_format == "text" and (columns.file_format or not _is_table(text, columns, named)):
        parsed = Parsed(["text"], notes=[ONE_ROW_A_LINE], detected=[] if columns.file_format else ["file_format"])
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                parsed.add(number, {"text": line})
        return parsed
    if file_format is None and _MARKUP.match(text):
        raise InputError(f"{source} is an HTML or XML document, which cannot be read. {_SAVE_AGAIN}")
    text, expected = unfenced(text), _expected(columns, named)
    if file_format in ("json", "jsonl") or (file_format is None and re.match(r"\s*[{\[]", text)):
        return parse_json(text, source, expected.names, by_line=file_format == "jsonl")
    usual = "\t" if file_format in ("tsv", "text") else ","
    return _flat(parse_delimited(text.split("\n"), source, usual, columns, expected))


def _flat(parsed: Parsed) -> Parsed:
    parsed.flat = set(parsed.columns)
    return parsed


def _is_table(text: str, columns: Columns, named: set[str]) -> bool:
    """Excel and many records systems give their tables the ending .txt.

    Where the settings name only `text`, just the first line counts, so that no later one changes how all are read.
    """
    if columns.delimiter or columns.header:
        return True
    expected = _expected(columns, named).names
    lines = text[:100_000].split("\n")[:SAMPLE_ROWS]
    rows = [{fold(cell.strip(' "')) for cell in re.split(r"[\t;,|]", line)} for line in lines]
    tabbed = [fold(cell.strip('"')) for cell in lines[0].split("\t")]
    if (len(tabbed) > 1 and not expected.isdisjoint(tabbed)) or len(rows[0] & {*expected, *KNOWN_NAMES}) > 1:
        return True
    return any(len(row) > 1 and row & (named - {"text"}) for row in rows)


def _named(columns: Columns) -> set[str]:
    """The folded names of the columns that the settings name."""
    names = [*named_columns(columns), columns.group, *columns.map, *columns.filter, *columns.exclude]
    return {fold(name) for name in names if name}


def _expected(columns: Columns, named: set[str]) -> Expected:
    """A path counts as the column that it leads into, too."""
    defaults = () if columns.text or columns.prompt or columns.messages else KNOWN_NAMES
    sole = next(iter(named)) if len(named) == 1 and not defaults else None
    roots = {name.partition(".")[0] for name in named}
    return Expected(named | roots | {fold(columns.label or "label"), *defaults}, sole)


def _missing_file_fix(path: Path) -> str:
    if re.search(r"[\\\0-\x1f]", str(path)):
        return "Write the path with forward slashes: in TOML's double quotes, a backslash starts an escape."
    try:
        guess = nearest(path.name, (sibling.name for sibling in path.parent.iterdir()))
    except OSError:
        guess = None
    if guess:
        return f"Did you mean {guess!r}?"
    return "Check the path. In a job or site file, a relative one starts at that file's folder, or at --data-root."
