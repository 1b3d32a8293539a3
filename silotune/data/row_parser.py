"""One row to one record. Nothing here sees a second row, so no record can depend on another's data."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from silotune.data.cells import Row, UnusableRowError, cell_of, has, listed, shown, text_of, valid
from silotune.data.chat import read_turns
from silotune.data.readers.limits import check_length, check_nesting
from silotune.data.record import Record, Turn
from silotune.data.template import Template, parse_template
from silotune.errors import InputError
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName, traits_of
from silotune.tasks import HeadTask, task_named


class RowParser:
    def __init__(self, columns: Columns, task: TaskName, labels: Sequence[str], *, labelled: bool) -> None:
        if columns.unit_pattern and not columns.unit:
            raise InputError("`unit_pattern` is set without `unit`. Set `unit` to the column that it should search.")
        self._columns, self._labelled, self._traits = columns, labelled, traits_of(task)
        own = task_named(task, labels)
        self._targets = own.target_columns(columns) if isinstance(own, HeadTask) else None
        self._read_targets = own.reader(columns) if isinstance(own, HeadTask) else None
        self._messages = columns.messages or "messages"
        self._pattern = re.compile(columns.unit_pattern, re.DOTALL) if columns.unit_pattern else None
        self._templates: dict[str, Template] = {
            key: parse_template(getattr(columns, key) or f"{{{key}}}", key)
            for key in ("text", "text_pair", "prompt", "response")
        }
        if columns.codes and columns.labels:
            raise InputError("Both `codes` and `labels` say where the labels are. Keep one.")
        if self._traits.per_token and (columns.text_pair or self._templates["text"].literals != ("", "")):
            raise InputError('Entities lie in the text of one column. Set text = "{COLUMN}", and no `text_pair`.')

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
        if self._targets is not None:
            return [*self._targets, *unit]
        answer = self._templates["response"].columns if self._layout(available) == "prompt" else ()
        return [*(("response", column) for column in answer), *unit]

    def record(self, position: int, row: Row) -> Record:
        fields = self._content(row)
        unit = self.unit(position, row)
        if self._labelled:
            if self._columns.group:
                # Training must not depend on a column that only scoring reads, so no value here is unusable.
                name = "".join(filter(str.isprintable, text_of(row, self._columns.group)))
                fields["group"] = name[:64] or "(empty)"
            if self._read_targets:
                fields |= self._read_targets(row, fields["text"])
        return Record(position, unit, **fields)

    def _is_pair(self) -> bool:
        return not self._traits.generates and bool(self._columns.text_pair)

    def _layout(self, row: Row) -> str:
        columns = self._columns
        if not self._traits.generates:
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
        if self._traits.per_token:
            # Offsets count the cell's own characters, so none may be stripped or composed.
            text, cell = self._fill(row, "text"), cell_of(row, self._templates["text"].columns[0])
            check_length(len(cell) if isinstance(cell, str) else 0)
            return {"text": cell if isinstance(cell, str) else text}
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

    def unit(self, position: int, row: Row) -> str:
        if not (self._labelled and (column := self._columns.unit)):
            return f"row {position + 1}"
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
        return valid(unit, "unit")


def _prose(text: str, key: str) -> str:
    """Some systems store an accent apart from its letter, which gives other tokens than the model has seen."""
    return unicodedata.normalize("NFC", valid(text, key))
