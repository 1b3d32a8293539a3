"""Messages for whoever holds a file whose rows are unusable."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from silotune.data.cells import Names, fold, shown
from silotune.data.readers.parsed import Fault
from silotune.data.readers.table import Table
from silotune.data.words import yes_or_no
from silotune.errors import nearest
from silotune.schema.columns import Columns
from silotune.schema.findings import Joined

_ROWS_SHOWN = 5
_VALUES_SHOWN = 12
_LONGEST_LABEL = 80


def describe(table: Table, fault: Fault) -> str:
    return f"{table.source}, {table.where(fault)}: {fault.cause}. {fault.fix}"


def no_rows(table: Table) -> str:
    return f"{table.source} has no rows. Check that it is the right file, and was exported whole."


def shared_keys(joined: Joined) -> str:
    return (
        f"{joined.shared_keys:,} keys of {joined.file} belong to more than one patient, so one patient's "
        "outcome would reach another's note. Add the patient's column to that file and to `join.on`."
    )


def unpinned(tables: Sequence[Table]) -> list[str]:
    """For a site, whose guarantee needs every row to be read the same whatever the others hold."""
    keys = ", ".join(dict.fromkeys(f"`{key}`" for table in tables for key in table.detected))
    said = (
        f"Set {keys} for this data set in the site file. Until then that is guessed from the content, so one patient's "
        "row can change how the others are read. `silotune check FILE` shows what is guessed."
    )
    return [said] if keys else []


def summarise(table: Table, faults: Sequence[Fault]) -> str:
    """The count, and a few rows: the first of each kind of fault, so that one run shows all that needs mending."""
    if len(faults) == 1:
        return describe(table, faults[0])
    kinds = list({fault.fix: fault for fault in reversed(faults)}.values())
    chosen = list(dict.fromkeys([*kinds, *faults[:_ROWS_SHOWN]]))[:_ROWS_SHOWN]
    chosen.sort(key=lambda fault: fault.place)
    lines = [f"{table.source}: {len(faults):,} of {len(table.rows) + len(table.malformed):,} rows are unusable."]
    lines += [f"  {table.where(fault)}: {fault.cause}" for fault in chosen]
    if len(faults) > len(chosen):
        lines.append(f"  and {len(faults) - len(chosen):,} more")
    return "\n".join([*lines, *dict.fromkeys(fault.fix for fault in chosen)])


def unknown_labels(found: Counter[str], column: str, columns: Columns, labels: Sequence[str]) -> str:
    """The file's own values that are no label, and lines to paste. These keep the rules that are already set."""
    values = [value for value, _ in found.most_common(_VALUES_SHOWN)]
    counts = ", ".join(f"{shown(value)} ({found[value]:,})" for value in values)
    if len(found) > _VALUES_SHOWN or max(map(len, values)) > _LONGEST_LABEL:
        return f"{shown(column)} holds {len(found):,} unknown values, such as {counts}. Is it the column of labels?"
    mapped = Names(columns.map).find(column) or column
    excluded = Names(columns.exclude).find(column) or column
    renames = columns.map | {mapped: columns.map.get(mapped, {}) | _guesses(values, labels)}
    exclusions = columns.exclude | {excluded: [*columns.exclude.get(excluded, []), *values]}
    return (
        f"Unknown values in {shown(column)}: {counts}. Add them to `labels`, or check and use one of these lines:\n"
        f"  map = {toml_value(renames)}\n"
        f"  exclude = {toml_value(exclusions)}"
    )


def _guesses(values: list[str], labels: Sequence[str]) -> dict[str, str]:
    if len(values) == len(labels) and all(fold(value).isdecimal() for value in values):
        return dict(zip(sorted(values, key=lambda value: int(fold(value))), labels, strict=True))
    answers = {answer: label for label in labels if (answer := yes_or_no(label))}
    return {value: answers.get(yes_or_no(value) or "") or nearest(value, labels) or "LABEL" for value in values}


def toml_value(value: Any) -> str:
    """On one line, which tomli-w does not offer for tables."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    # JSON's strings are TOML's, but for this one control character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
