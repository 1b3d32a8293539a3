"""Templates that substitute columns, and can do nothing else.

`str.format` would also read attributes, index cells and pad to any width, and cannot name a column with a dot in it.
"""

import re
from dataclasses import dataclass

from silotune.data.cells import Row, shown, text_of
from silotune.errors import InputError
from silotune.schema.columns import Columns

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]+\}|[{}]|[^{}]+")


@dataclass(frozen=True)
class Template:
    columns: tuple[str, ...]
    literals: tuple[str, ...]
    """The text before each column, and after the last."""

    def fill(self, row: Row) -> str | None:
        """The text for a row, or None where all its cells are empty: the template's own words are not data."""
        cells = [text_of(row, column) for column in self.columns]
        return self.around(cells) if any(cells) else None

    def around(self, cells: list[str]) -> str:
        return "".join(literal + cell for literal, cell in zip(self.literals, [*cells, ""], strict=True)).strip()


def parse_template(template: str, key: str) -> Template:
    """`key` is the setting that holds the template, for messages."""
    columns: list[str] = []
    literals = [""]
    for token in _TOKEN.findall(template):
        if token in ("{", "}"):
            raise InputError(
                f"The template `{key}` = {shown(template)} has a stray '{token}'. "
                f"Write a column as {{name}}, and a literal brace as {token * 2}."
            )
        if token in ("{{", "}}"):
            literals[-1] += token[0]
        elif token.startswith("{"):
            columns.append(token[1:-1])
            literals.append("")
        else:
            literals[-1] += token
    if not columns:
        name = template if template.strip() and not set(template) & set('{}"\n') else "column"
        raise InputError(
            f"The template `{key}` = {shown(template)} names no column, so every row would give the same text. "
            f'Put the column in braces: {key} = "{{{name}}}".'
        )
    return Template(tuple(columns), tuple(literals))


def named_columns(columns: Columns) -> list[str]:
    """Those that become a record's text, labels or unit."""
    names = [
        columns.label,
        columns.codes,
        columns.spans,
        columns.messages,
        columns.unit,
        *(columns.labels or {}).values(),
    ]
    for key in ("text", "text_pair", "prompt", "response"):
        if template := getattr(columns, key):
            names += parse_template(template, key).columns
    return [name for name in names if name]
