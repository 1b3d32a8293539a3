"""What each column of a table seems to hold, judged by its name and a sample of its cells."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from silotune.data.cells import Row, UnusableRowError, as_text, cell_of, fold
from silotune.data.chat import read_turns
from silotune.data.inspect.identifying import (
    DATE,
    ICD,
    RARE,
    REFERENCE,
    SERIAL,
    is_telling,
    names_classes,
    names_people,
)
from silotune.data.readers.conll import DOCUMENT, has_documents
from silotune.data.readers.fhir import PATIENT
from silotune.data.readers.join import JOINED, is_joined
from silotune.data.readers.limits import check_nesting
from silotune.data.readers.table import Table
from silotune.data.spans import is_quotation
from silotune.data.words import is_plain_class, yes_or_no
from silotune.tasks.multi_label import codes_in
from silotune.tasks.regression import number_in

Item = TypeVar("Item")

_SAMPLE_CELLS = 200_000
_MOST_CLASSES, _MOST_NAMED_CLASSES = 100, 2000
_MOST_GRADES, _DEEPEST, _MOST_FIELDS = 10, 3, 50
_ID = "id|identifier|no|nr|num|number|nummer|numero|key|code|ref|reference|uuid|guid|hash"
_PATIENT = re.compile(
    rf"\w*(patient|patienten|paciente|paziente)s?({_ID}|name)?|({_ID})(de|del)?(patient|paciente|paziente)"
    rf"|(pat|pt|subject|subj|person|participant|member|client|resident|user|author|hospital(?=n)|chart|nhs|chi)({_ID})"
    rf"|\w*(mrn|empi|ssn|medicalrecord|usubjid)({_ID})?|pid|ipp|person|participant"
)
_NO_PATIENT = re.compile(r"\w*(in|out|new|is)patient")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|key|ref|reference)$)|[a-z]I[Dd]$")
_CODED = re.compile("code|icd|diagnos|drg|cpt|snomed|loinc")


@dataclass(frozen=True)
class Profile:
    name: str
    values: Counter[str]
    """The sample's cells that are not empty, folded."""
    words: float
    """Their mean number of words. Beyond ASCII, four characters count as one, for scripts without spaces."""
    is_chat: bool
    is_spans: bool = False
    is_list: bool = False
    """Whether some cells list several short values."""
    is_structured: bool = False
    """Whether some cells hold objects."""
    like_names: bool = False
    """Whether some value could be a name or an id, for all that its spelling shows."""
    like_ids: bool = False
    is_nested: bool = False

    @cached_property
    def key(self) -> str:
        """The letters and digits of the name, or of a path's last step, so `Patient ID` and `patient_id` are alike."""
        own = self.name.rpartition(".")[2] if self.is_nested else self.name.removeprefix(f"{JOINED}.")
        return _letters(own)

    @property
    def kind(self) -> str:
        """The step before that, in a path."""
        return _letters(self.name.split(".")[-2]) if self.is_nested else ""

    @property
    def has_words(self) -> bool:
        return not self.is_structured and any(
            any(map(str.isalpha, value)) and not DATE.fullmatch(value) for value in self.values
        )

    @property
    def is_prose(self) -> bool:
        return self.words >= 3 and self.has_words

    @property
    def is_class(self) -> bool:
        """Few values, which recur. A sample of a few rows may be too small to show that they do."""
        total, distinct = self.values.total(), len(self.values)
        recurs = 2 * distinct <= total or (distinct <= 5 and self.words < 3)
        most = _MOST_NAMED_CLASSES if names_classes(self.name) else _MOST_CLASSES
        if self.is_structured or self.is_measured:
            return False
        return 2 <= distinct <= most and recurs and self.words <= 8 and not all(map(DATE.match, self.values))

    @property
    def is_flag(self) -> bool:
        return sorted(yes_or_no(value) or "" for value in self.values) == ["no", "yes"]

    @property
    def is_number(self) -> bool:
        return bool(self.values) and all(number_in(value) is not None for value in self.values)

    @cached_property
    def is_measured(self) -> bool:
        """Numbers that are amounts. Codes, serial numbers and classes that are numbered without a gap are not."""
        if len(self.values) <= _MOST_GRADES or not self.is_number or _CODED.search(self.key):
            return False
        numbers = sorted(number_in(value) or 0.0 for value in self.values)
        if not all(number.is_integer() for number in numbers):
            return True
        numbered = numbers[0] in (0, 1) and numbers[-1] - numbers[0] < 1.05 * len(numbers)
        serial = len(numbers) == self.values.total() > 30 or numbers[0] >= 1e5
        return not (serial or (numbered and names_classes(self.name) and self.key not in ("outcome", "target", "y")))

    @cached_property
    def is_patient(self) -> bool:
        named = any(_PATIENT.fullmatch(key) for key in (self.key, self.kind + self.key))
        named = named and not _NO_PATIENT.fullmatch(self.key)
        referred = all(value.startswith("patient/") for value in self.values)
        plain = self.values and self.words < 5 and not self.is_structured
        return bool((named or referred) and plain and not (self.is_flag and self.values.total() > 4))

    @property
    def is_identifier(self) -> bool:
        return self.is_patient or self.like_ids or bool(_IDENTIFIER.search(self.name))

    @property
    def is_personal(self) -> bool:
        """Whether it holds ids, or is named like people, dates or places."""
        people = names_people(self.name) or self.kind in ("patient", "subject", "person")
        return self.is_identifier or (people and not (self.is_flag or self.is_measured or self.words > 8))

    @property
    def may_label(self) -> bool:
        """Whether its values may be guessed to be labels. Unless its name says so, none may look like a name."""
        if (
            self.is_personal
            or 2 * sum(n for value, n in self.values.items() if is_telling(value)) > self.values.total()
        ):
            return False
        return names_classes(self.name) or not self.like_names


def evenly(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items if len(items) <= most else [items[at * len(items) // most] for at in range(most)]


def profiles(table: Table) -> list[Profile]:
    rows = evenly(table.rows, max(100, min(5000, _SAMPLE_CELLS // max(1, len(table.columns)))))
    cells: dict[str, list[Any]] = {name: [] for name in table.columns}
    for row in rows:
        for name, cell in row.items():
            for path, leaf in ((name, cell), *_fields(name, cell, _DEEPEST)):
                cells.setdefault(path, []).append(leaf)
    # A field that few rows have may be named after its row, as in an object keyed by patient.
    common = {path: each for path, each in cells.items() if path in table.columns or 2 * len(each) > len(rows)}
    found = [_profile(path, each, nested=path not in table.columns) for path, each in common.items()]
    patient = next((each.name for each in found if each.is_patient), None)
    return [replace(each, like_names=False) if patient and _is_shared(each, patient, rows) else each for each in found]


def _is_shared(column: Profile, patient: str, rows: Sequence[Row]) -> bool:
    """Whether its values are ordinary words that many patients have, which no patient's name or id is."""
    if not (column.like_names and column.is_class):
        return False
    pairs = {(safe_text(safe_cell(row, column.name)), safe_text(safe_cell(row, patient))) for row in rows}
    holders = Counter(value for value, _ in pairs if value)
    return all(count >= RARE and value.isalpha() and value.islower() for value, count in holders.items())


def _fields(path: str, cell: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(cell, dict) and depth and len(cell) <= _MOST_FIELDS:
        for key, inner in cell.items():
            yield f"{path}.{key}", inner
            yield from _fields(f"{path}.{key}", inner, depth - 1)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, fold(name)))


def safe_cell(row: Row, column: str) -> Any:
    try:
        return cell_of(row, column)
    except (UnusableRowError, RecursionError):
        return None


def safe_text(cell: Any) -> str:
    """Empty for a cell that is nested past the limit."""
    try:
        if not isinstance(cell, str):
            check_nesting(cell)
    except UnusableRowError:
        return ""
    return as_text(cell)


def _profile(name: str, cells: list[Any], nested: bool) -> Profile:
    texts = [text[:2000] for text in map(safe_text, cells) if text]
    words = sum(max(len(text.split()), 0 if text.isascii() else len(text) // 4) for text in texts)
    first = [cell for cell in cells if cell][:20]
    is_chat, is_spans = 2 * sum(map(_is_chat, first)) > len(first), any(map(_is_spans, first))
    is_structured = is_chat or is_spans or any(map(_holds_objects, first))
    is_list = not is_structured and _lists_codes([cell for cell in cells if cell][:200], is_joined(name))
    distinct = [*dict.fromkeys(texts)][:200]
    values = [code for text in distinct for code in re.split(r"[;,|\n]", text)] if is_list else distinct
    shapes = (REFERENCE,) if names_classes(name) else (REFERENCE, SERIAL)
    ids = sum(any(shape.fullmatch(value.strip()) for shape in shapes) for value in values)
    counts, mean = Counter(map(fold, texts)), words / max(1, len(texts))
    like_names = any(not (is_plain_class(each) or (is_list and ICD.fullmatch(each))) for each in map(str.strip, values))
    return Profile(
        name, counts, mean, is_chat, is_spans, is_list, is_structured, like_names, 2 * ids > len(values), nested
    )


def _holds_objects(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.match(r"""\s*(\[\s*)?\{\s*["']""", cell))
    return isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, dict | list) for item in cell))


def _is_spans(cell: Any) -> bool:
    """By its first item, whatever text it belongs to."""
    with suppress(ValueError, RecursionError):
        cell = json.loads(cell) if isinstance(cell, str) and cell.startswith("[") else cell
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            return bool(cell[0].keys() & {"start", "start_offset", "begin"}) or is_quotation(cell[0])
        first = cell[0] if isinstance(cell, list) and cell else None
        return isinstance(first, list) and [type(part) for part in first] == [int, int, str]
    return False


def _lists_codes(cells: list[Any], joined: bool) -> bool:
    """In a joined column, a few lists are keys whose outcomes conflict."""
    several = [cell for cell in cells if isinstance(cell, list)]
    if joined and several and (10 * len(several) < len(cells) or all(yes_or_no(safe_text(x)) for x in several[0])):
        return False
    try:
        lists = [codes_in(cell) for cell in cells]
    except (UnusableRowError, RecursionError):
        return False
    marked = any(isinstance(cell, list) or re.search(r"[;|]|^\[", str(cell)) for cell in cells)
    return marked and any(len(each) > 1 for each in lists) and all(len(c.split()) <= 8 for each in lists for c in each)


def _is_chat(cell: Any) -> bool:
    try:
        return bool(read_turns(cell, labelled=True))
    except (UnusableRowError, RecursionError):
        return False


def likely_unit(table: Table, columns: Sequence[Profile]) -> str | None:
    """A column named like a patient's id or, failing that, an id that a few rows at a time share."""
    if has_documents(table.notes):
        return DOCUMENT
    if patients := [column for column in columns if column.is_patient]:
        return min(patients, key=lambda column: (column.key.endswith("name"), column.name != PATIENT)).name
    distinct = {}
    for column in columns:
        if column.is_identifier and not column.key.endswith(("conceptid", "definitionid")):
            ids = Counter(filter(None, (safe_text(safe_cell(row, column.name)) for row in table.rows)))
            # With more rows to an id, it is likelier a ward's or a doctor's.
            if len(ids) < ids.total() <= 20 * len(ids):
                distinct[column.name] = len(ids)
    return min(distinct, key=distinct.__getitem__, default=None)
