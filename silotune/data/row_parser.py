"""One row to one record. Nothing here sees a second row, so no record can depend on another's data."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from silotune.data.cells import Choices, Row, UnusableRowError, cell_of, has, listed, shown, text_of
from silotune.data.chat import read_turns
from silotune.data.readers.limits import check_length, check_nesting
from silotune.data.record import UNSUPERVISED, Record, Turn
from silotune.data.template import Template, parse_template
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.schema.columns import Columns, Task

_FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "": UNSUPERVISED}
_FLAG_WORDS = Choices(_FLAGS)


class UnknownLabelError(UnusableRowError):
    def __init__(self, value: str, labels: str) -> None:
        cause = f"the label {shown(value)} is not among the job's labels ({labels})" if value else "the label is empty"
        super().__init__(cause, "Rename it with `map`, or leave such rows out with `exclude`.")


def label_columns(columns: Columns, labels: Sequence[str]) -> dict[str, str]:
    """Multi-label: the column of each of the job's labels that is supervised here."""
    if columns.labels is None:
        return {label: label for label in labels}
    job = Choices(labels)
    # A label that is declared in the job's own spelling wins over one that only matches loosely.
    declared = {job.find(name): column for name, column in columns.labels.items()} | dict(columns.labels)
    return {label: declared[label] for label in labels if label in declared}


class RowParser:
    def __init__(self, columns: Columns, task: Task, labels: Sequence[str], *, labelled: bool) -> None:
        if columns.unit_pattern and not columns.unit:
            raise InputError("`unit_pattern` is set without `unit`. Set `unit` to the column that it should search.")
        self.label_column = columns.label or "label"
        self._columns = columns
        self._task = task
        self._labels = labels
        self._labelled = labelled
        self._label_names = Choices(labels)
        self._label_list = listed(labels)
        self._positions = {label: position for position, label in enumerate(labels)}
        self._label_columns = label_columns(columns, labels)
        self._messages = columns.messages or "messages"
        self._pattern = re.compile(columns.unit_pattern, re.DOTALL) if columns.unit_pattern else None
        self._templates: dict[str, Template] = {
            key: parse_template(getattr(columns, key) or f"{{{key}}}", key)
            for key in ("text", "text_pair", "prompt", "response")
        }

    def inputs(self, available: Row) -> list[tuple[str, str]]:
        """The columns that the model reads, each with the setting that names it."""
        layout = self._layout(available)
        if layout == "messages":
            return [("messages", self._messages)]
        keys = ["text", "text_pair"] if self._is_pair() else [layout]
        return [(key, column) for key in keys for column in self._templates[key].columns]

    def targets(self, available: Row) -> list[tuple[str, str]]:
        """The columns that only training and scoring read, each with the setting that names it."""
        unit = [(key, column) for key in ("unit", "group") if (column := getattr(self._columns, key))]
        if self._task == "classification":
            return [("label", self.label_column), *unit]
        if self._task == "multi-label":
            return [*(("labels", column) for column in self._label_columns.values()), *unit]
        answer = self._templates["response"].columns if self._layout(available) == "prompt" else ()
        return [*(("response", column) for column in answer), *unit]

    def record(self, position: int, row: Row) -> Record:
        fields = self._content(row)
        unit = f"row {position + 1}"
        if self._labelled:
            unit = self._unit(row, self._columns.unit) if self._columns.unit else unit
            if self._columns.group:
                # Training must not depend on a column that only scoring reads, so no value here is unusable.
                name = "".join(filter(str.isprintable, text_of(row, self._columns.group)))
                fields["group"] = name[:64] or "(empty)"
            if self._task == "classification":
                fields["label"] = self._label(row)
            elif self._task == "multi-label":
                fields["flags"] = tuple(self._flag(row, label) for label in self._labels)
        return Record(position, unit, **fields)

    def _is_pair(self) -> bool:
        return self._task != "generation" and bool(self._columns.text_pair)

    def _layout(self, row: Row) -> str:
        columns = self._columns
        if self._task != "generation":
            return "text"
        if columns.messages or columns.prompt or columns.response or columns.text:
            return "messages" if columns.messages else "prompt" if columns.prompt or columns.response else "text"
        if has(row, "messages"):
            return "messages"
        return "prompt" if has(row, "prompt") and (has(row, "response") or not has(row, "text")) else "text"

    def _content(self, row: Row) -> dict[str, Any]:
        layout = self._layout(row)
        if layout == "messages":
            turns = read_turns(cell_of(row, self._messages), labelled=self._labelled)
            check_length(sum(len(turn.content) for turn in turns))
            return {"turns": tuple(Turn(turn.role, _prose(turn.content, "messages")) for turn in turns)}
        if layout == "prompt":
            question = Turn("user", self._fill(row, "prompt"))
            return {
                "turns": (question, Turn("assistant", self._fill(row, "response"))) if self._labelled else (question,)
            }
        return {"text": self._fill(row, "text"), "pair": self._fill(row, "text_pair") if self._is_pair() else None}

    def _fill(self, row: Row, key: str) -> str:
        template = self._templates[key]
        for column in template.columns:
            if not isinstance(cell := cell_of(row, column), str):
                check_nesting(cell)
        text = template.fill(row)
        check_length(len(text or ""))
        if text is None and self._labelled:
            raise UnusableRowError(
                f"the {key} is empty (column {listed(template.columns)})",
                f'Fill it in, or leave such rows out with `exclude = {{ "{template.columns[0]}" = [""] }}`.',
            )
        return _prose(text or template.around([""] * len(template.columns)), key)

    def _unit(self, row: Row, column: str) -> str:
        unit = text_of(row, column)
        if unit and self._pattern:
            match = self._pattern.search(unit)
            if not match:
                raise UnusableRowError(f"`unit_pattern` is not found in {shown(column)}", "Correct the pattern or row.")
            unit = (match[1 if self._pattern.groups else 0] or "").strip()
        if not unit:
            raise UnusableRowError(
                f"the unit is empty (column {shown(column)})",
                f'Fill it in, or leave such rows out with `exclude = {{ "{column}" = [""] }}`.',
            )
        return _valid(unit, "unit")

    def _label(self, row: Row) -> int:
        value = _valid(text_of(row, self.label_column), "label")
        label = self._label_names.find(value)
        if label is None:
            raise UnknownLabelError(value, self._label_list)
        return self._positions[label]

    def _flag(self, row: Row, label: str) -> int:
        column = self._label_columns.get(label)
        value = "" if column is None else text_of(row, column)
        word = _FLAG_WORDS.find(value)
        if word is None:
            raise UnusableRowError(
                f"the column {shown(column or label)} holds {shown(value)}",
                "Use 1 or 0, true or false, yes or no, or an empty cell; `map` can rename other values.",
            )
        return _FLAGS[word]


def _prose(text: str, key: str) -> str:
    """Some systems store an accent apart from its letter, which gives other tokens than the model has seen."""
    return unicodedata.normalize("NFC", _valid(text, key))


def _valid(text: str, key: str) -> str:
    if not is_valid(text):
        raise UnusableRowError(
            f"`{key}` is not valid Unicode", "Set `encoding` to the file's encoding, or save the file as UTF-8."
        )
    return text
