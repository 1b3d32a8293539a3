"""What each column of a table seems to hold, judged by its name and a sample of its cells."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from silotune.data.cells import UnusableRowError, as_text, fold
from silotune.data.chat import read_turns
from silotune.data.readers.conll import DOCUMENT, has_documents
from silotune.data.readers.limits import check_nesting
from silotune.data.readers.table import Table
from silotune.tasks.multi_label import codes_in
from silotune.tasks.regression import number_in

Item = TypeVar("Item")

_SAMPLE_CELLS = 200_000
_MOST_CLASSES = 100
_FLAGS = frozenset({"0", "1", "true", "false", "yes", "no"})
_ID = "id|identifier|no|nr|num|number|nummer|numero|key|code|ref|uuid|guid|hash"
_PATIENT = re.compile(
    rf"\w*(patient|patienten|paciente|paziente)s?({_ID}|name)?|({_ID})(de|del)?(patient|paciente|paziente)"
    rf"|(pat|pt|subject|subj|person|participant|member|client|resident|user|author|hospital(?=n)|chart|nhs|chi)({_ID})"
    rf"|\w*(mrn|empi|ssn|medicalrecord|usubjid)({_ID})?|pid|ipp|person|participant"
)
_NO_PATIENT = re.compile(r"\w*(in|out|new|is)patient")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$)|[a-z]I[Dd]$")
_DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}([ T][\d:.+Z-]+)?")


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

    @property
    def key(self) -> str:
        """The name's letters and digits, so that `Patient ID` and `patient_id` are alike."""
        return "".join(filter(str.isalnum, fold(self.name)))

    @property
    def has_words(self) -> bool:
        return any(any(map(str.isalpha, value)) and not _DATE.fullmatch(value) for value in self.values)

    @property
    def is_prose(self) -> bool:
        return self.words >= 3 and self.has_words

    @property
    def is_class(self) -> bool:
        """Few values, which recur. A sample of a few rows may be too small to show that they do."""
        total, distinct = self.values.total(), len(self.values)
        recurs = 2 * distinct <= total or (distinct <= 5 and self.words < 3)
        return 2 <= distinct <= _MOST_CLASSES and recurs and self.words <= 8 and not all(map(_DATE.match, self.values))

    @property
    def is_flag(self) -> bool:
        return len(self.values) == 2 and self.values.keys() <= _FLAGS

    @property
    def is_number(self) -> bool:
        return bool(self.values) and all(number_in(value) is not None for value in self.values)

    @property
    def is_patient(self) -> bool:
        named = _PATIENT.fullmatch(self.key) and not _NO_PATIENT.fullmatch(self.key)
        return bool(named and self.values and self.words < 5 and not (self.is_flag and self.values.total() > 4))

    @property
    def is_identifier(self) -> bool:
        return self.is_patient or bool(_IDENTIFIER.search(self.name))


def evenly(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items if len(items) <= most else [items[at * len(items) // most] for at in range(most)]


def profiles(table: Table) -> list[Profile]:
    rows = evenly(table.rows, max(100, min(5000, _SAMPLE_CELLS // max(1, len(table.columns)))))
    cells: dict[str, list[Any]] = {name: [] for name in table.columns}
    for row in rows:
        for name, cell in row.items():
            cells[name].append(cell)
    return [_profile(name, column) for name, column in cells.items()]


def safe_text(cell: Any) -> str:
    """Empty for a cell that is nested past the limit."""
    try:
        if not isinstance(cell, str):
            check_nesting(cell)
    except UnusableRowError:
        return ""
    return as_text(cell)


def _profile(name: str, cells: list[Any]) -> Profile:
    texts = [text[:2000] for text in map(safe_text, cells) if text]
    words = sum(max(len(text.split()), 0 if text.isascii() else len(text) // 4) for text in texts)
    first = [cell for cell in cells if cell][:20]
    is_chat, is_spans = 2 * sum(map(_is_chat, first)) > len(first), any(map(_is_spans, first))
    is_list = not (is_chat or is_spans) and _lists_codes([cell for cell in cells if cell][:200])
    return Profile(name, Counter(map(fold, texts)), words / max(1, len(texts)), is_chat, is_spans, is_list)


def _is_spans(cell: Any) -> bool:
    """By its first item, whatever text it belongs to."""
    with suppress(ValueError, RecursionError):
        cell = json.loads(cell) if isinstance(cell, str) and cell.startswith("[") else cell
        if isinstance(cell, list) and cell and isinstance(cell[0], dict):
            return bool(cell[0].keys() & {"start", "start_offset", "begin"})
        first = cell[0] if isinstance(cell, list) and cell else None
        return isinstance(first, list) and [type(part) for part in first] == [int, int, str]
    return False


def _lists_codes(cells: list[Any]) -> bool:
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
        return min(patients, key=lambda column: column.key.endswith("name")).name
    distinct = {}
    for column in columns:
        if column.is_identifier:
            ids = Counter(filter(None, (safe_text(row.get(column.name)) for row in table.rows)))
            # With more rows to an id, it is likelier a ward's or a doctor's.
            if len(ids) < ids.total() <= 20 * len(ids):
                distinct[column.name] = len(ids)
    return min(distinct, key=distinct.__getitem__, default=None)
