"""Opening a file of which little is known, for whoever holds it. What is found is set as a key."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from silotune.data.readers.fhir import FHIR
from silotune.data.readers.table import ONE_ROW_A_LINE, Table, format_by_name, head_of, located, read_table
from silotune.errors import InputError
from silotune.io.decoding import unfenced
from silotune.io.mistakes import describe
from silotune.schema.columns import Columns

_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def settings_of(keys: Mapping[str, Any] | None) -> Columns:
    try:
        return located(Columns.model_validate(dict(keys or {})), Path.cwd())
    except ValidationError as error:
        raise InputError(describe(error)) from None


def open_table(source: str, given: Columns) -> tuple[Table, Columns]:
    """The table, and the settings that read it. A file's content outranks its ending."""
    if given.file_format:
        return read_table(source, given), given
    named, head = format_by_name(source), unfenced(head_of(Path(source)))
    if named in ("csv", "tsv", "text") and _JSON.match(head):
        given = Columns(file_format="json").over(given)
    elif named in ("json", "jsonl") and (table := _as_delimited(source, given, head)):
        return table
    own = read_table(source, given)
    if FHIR in own.notes:
        return own, Columns(file_format="fhir").over(given)
    # With no column named, a table in a .txt file would pass for lines.
    return (ONE_ROW_A_LINE in own.notes and not given.text and _as_delimited(source, given, head)) or (own, given)


def _as_delimited(source: str, given: Columns, head: str) -> tuple[Table, Columns] | None:
    if re.match(r"\s*([{\[`#/]|$)", head) and format_by_name(source) != "text":
        return None
    delimited = Columns(file_format="csv").over(given)
    with suppress(InputError):
        table = read_table(source, delimited)
        lines = [line for line in head.split("\n")[:-1] if line.strip()] or [head]
        tabbed = all("\t" in line.strip() for line in lines)
        names = [name for name in table.columns if not name.startswith("joined")]
        headed = all(len(name.split()) <= 3 and not name.startswith("column_") for name in names)
        regular = table.rows and 10 * len(table.malformed) <= len(table.rows)
        if len(names) > 1 and regular and (tabbed or headed):
            return table, delimited
    return None
