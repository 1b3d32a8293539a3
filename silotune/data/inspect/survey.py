"""The figures and warnings of `silotune check`, for a training file and its held-out file."""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from silotune.data import advice
from silotune.data.cells import fold, listed, shown, without_point
from silotune.data.inspect.guess import Guess
from silotune.data.inspect.lengths import Ruler, characters, spread, texts_of
from silotune.data.inspect.profile import likely_unit, profiles, safe_cell, safe_text
from silotune.data.readers.parsed import Fault
from silotune.data.readers.table import Table
from silotune.data.record import Record
from silotune.data.records import Records, to_records, unsound_settings
from silotune.errors import InputError
from silotune.schema.findings import FileCheck, Skipped, Units
from silotune.tasks import HeadTask, task_named

_ROWS_SHOWN = 3
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?e\+\d+", re.IGNORECASE)
# Text that was saved as UTF-8, opened as Windows-1252 or Mac Roman, and saved again; or that lost characters.
_GARBLED = re.compile("\u00c3[\u00a0-\u00bf]|\u00e2\u20ac|\u201a\u00c4|\ufffd")


@dataclass(frozen=True)
class Survey:
    guess: Guess
    labels: Sequence[str]
    ruler: Ruler
    max_rows_per_unit: int
    private: bool = True
    """False for public data, which needs no unit."""
    range: Sequence[float] | None = None

    def of(self, train: Table, test: Table | None = None) -> FileCheck:
        found = self._records(train)
        check = self._file(train, found)
        warnings = check.warnings + self._unprotected(train, test)
        if test is None:
            return check.model_copy(update={"warnings": warnings})
        held = self._records(test)
        other = self._file(test, held)
        texts = len({texts_of(r) for r in found.records} & {texts_of(r) for r in held.records})
        units = len({r.unit for r in found.records} & {r.unit for r in held.records}) if check.units else None
        if units:
            warnings.append(
                f"Units in both the training and the held-out file: {units:,}. Scores will flatter the model, and "
                "expose those patients if they are released. Split the files by patient."
            )
        if texts:
            warnings.append(f"Texts in both the training and the held-out file: {texts:,}. Scores will be flattered.")
        both = {"test": other, "units_in_both": units, "texts_in_both": texts}
        return check.model_copy(update=both | {"warnings": warnings, "errors": check.errors + other.errors})

    def _records(self, table: Table) -> Records:
        return to_records(table, self.guess.columns, self.guess.task, self.labels, strict=False)

    def _file(self, table: Table, found: Records) -> FileCheck:
        records, columns = found.records, self.guess.columns
        duplicates, conflicting = _duplicates(records)
        rows = Counter(record.unit for record in records) if columns.unit else Counter[str]()
        above = sum(count > self.max_rows_per_unit for count in rows.values())
        labels = self._task.counts(records, columns) if self._task else {}
        cut = self.ruler.cut(records) if records else None
        errors, warnings = self._failures(table, found)
        warnings += [*table.doubts, *_id_warnings(rows), *_text_warnings(records)]
        warnings += self._task.warnings(records) if self._task else []
        if records and (absent := [label for label, count in labels.items() if not count]):
            warnings.append(f"No record has the label {listed(absent)}.")
        if cut and cut.share_of_tokens > 0.2:
            warnings.append(
                f"Training would cut {cut.share_of_tokens:.0%} of the tokens. Raise `training.max_length`, or choose "
                'what stays with `training.keep`, where "all" lets a classifier read whole texts.'
            )
        if self.ruler.model and not self.ruler.tokenizer:
            warnings.append(f"Cannot load tokenizer.json of the model '{self.ruler.model}', so tokens are estimated.")
        return FileCheck(
            **_as_read(table, self._label_columns()),
            task=self.guess.task,
            settings=columns.model_dump(exclude_unset=True),
            guessed=list(self.guess.reasons),
            records=len(records),
            filtered=found.filtered,
            skipped=_skipped(table, found.faults),
            labels=labels,
            characters=spread(map(characters, records)) if records else None,
            cut=cut,
            duplicates=duplicates,
            conflicting=conflicting,
            units=Units(column=columns.unit_name, count=len(rows), rows=spread(rows.values()), above_cap=above)
            if rows
            else None,
            warnings=list(map(_writable, warnings)),
            errors=list(map(_writable, errors)),
        )

    def _failures(self, table: Table, found: Records) -> tuple[list[str], list[str]]:
        """The errors, which are those that a run gives; and the warnings."""
        if unsound := unsound_settings(table, self.guess.columns):
            return unsound, []
        if found.records and not found.faults:
            return [], []
        if found.records and self.guess.reasons:
            errors = [advice.summarise(table, table.malformed)] if table.malformed else []
            rest = len(found.faults) - len(table.malformed)
            return errors, [f"Rows that are unusable with the guessed keys: {rest:,}."] if rest else []
        try:
            to_records(table, self.guess.columns, self.guess.task, self.labels, strict=True)
        except InputError as error:
            return [str(error)], []
        return [], []

    @property
    def _task(self) -> HeadTask | None:
        task = task_named(self.guess.task, self.labels, self.range)
        return task if isinstance(task, HeadTask) else None

    def _unprotected(self, train: Table, test: Table | None) -> list[str]:
        column = likely_unit(train, profiles(train)) if self.private and not self.guess.columns.unit else None
        if column is None:
            return []
        ids = _ids(train, column)
        shared = len(ids.keys() & _ids(test, column).keys()) if test else 0
        return [
            f"The column {shown(column)} looks like a patient id, and `unit` is not set, so each row is protected "
            f"and not each patient. Distinct ids: {len(ids):,}; most rows of one: {max(ids.values()):,}"
            f"{f'; also in the held-out file: {shared:,}' if shared else ''}. "
            f"Set unit = {advice.toml_value(_writable(column))}."
        ]

    def _label_columns(self) -> list[str]:
        return [column for _, column in self._task.target_columns(self.guess.columns)] if self._task else []


def only_read(table: Table, why: str) -> FileCheck:
    """For a table that fits no task."""
    errors = [_writable(advice.summarise(table, table.malformed))] if table.malformed else []
    skipped = _skipped(table, table.malformed)
    return FileCheck(**_as_read(table, []), skipped=skipped, warnings=[_writable(why), *table.doubts], errors=errors)


def _as_read(table: Table, labelled: Sequence[str]) -> dict[str, Any]:
    return {
        "file": _writable(table.source),
        "rows": len(table.rows),
        "columns": list(map(_writable, table.columns)),
        "sha256": _fingerprint(table, set(map(fold, labelled))),
        "reading": list(map(_writable, table.notes)),
        "joined": table.joined,
    }


def _fingerprint(table: Table, loose: Set[str]) -> str:
    """Unlike `Table.digest`, this passes over what matching passes over, and in the `loose` columns over case."""
    names = {name: fold(name) for name in table.columns}
    digest = hashlib.sha256()
    for row in table.rows:
        cells = sorted(
            (names[name], fold(text) if names[name] in loose else without_point(unicodedata.normalize("NFC", text)))
            for name, cell in row.items()
            if (text := safe_text(cell))
        )
        digest.update(json.dumps(cells).encode() + b"\n")
    return digest.hexdigest()


def _ids(table: Table, column: str) -> Counter[str]:
    return Counter(filter(None, (safe_text(safe_cell(row, column)) for row in table.rows)))


def _duplicates(records: Sequence[Record]) -> tuple[int, int]:
    first: dict[tuple[str, ...], Record] = {}
    conflicting = 0
    for record in records:
        earlier = first.setdefault(texts_of(record), record)
        conflicting += earlier.answer != record.answer
    return len(records) - len(first), conflicting


def _skipped(table: Table, faults: Sequence[Fault]) -> list[Skipped]:
    kinds: dict[str, list[Fault]] = defaultdict(list)
    for fault in faults:
        kinds[fault.fix].append(fault)
    return [
        Skipped(count=len(kind), first=[f"{table.where(f)}: {f.cause}" for f in kind[:_ROWS_SHOWN]], fix=fix)
        for fix, kind in kinds.items()
    ]


def _id_warnings(rows: Counter[str]) -> list[str]:
    warnings = []
    if alike := len(rows) - len({fold(unit).lstrip("0") for unit in rows}):
        warnings.append(
            f"Ids that differ from another only in case, leading zeros or a closing .0: {alike:,}. They count as "
            "different patients, so if they are the same, spell them alike."
        )
    if rounded := sum(bool(_ROUNDED_ID.fullmatch(unit)) for unit in rows):
        warnings.append(f"Ids that a spreadsheet has rounded, such as 1.2E+15: {rounded:,}. Export the column as text.")
    return warnings


def _text_warnings(records: Sequence[Record]) -> list[str]:
    garbled = sum(any(not text.isascii() and _GARBLED.search(text) for text in texts_of(r)) for r in records)
    return [f"Records whose accents or quotes look garbled by a wrong encoding: {garbled:,}."] if garbled else []


def _writable(text: str) -> str:
    """A file's or a column's name may hold bytes that are no text."""
    return text.encode(errors="backslashreplace").decode()
