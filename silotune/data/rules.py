"""Row filters and value maps."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from silotune.data.cells import Choices, Row, as_text, cell_of, has, key_of, loose, text_of
from silotune.schema.columns import Columns


@dataclass(frozen=True)
class Rules:
    keep: dict[str, Choices]
    drop: dict[str, Choices]
    rename: dict[str, tuple[Choices, dict[str, str]]]

    def passes(self, row: Row) -> bool:
        kept = [_is_among(row, column, values) for column, values in self.keep.items()]
        dropped = [_is_among(row, column, values) for column, values in self.drop.items()]
        return all(kept) and not any(dropped)

    def mapped(self, row: Row) -> Row:
        changes = {}
        for column, (old, new) in self.rename.items():
            key = key_of(row, column) or column
            found = old.find(text_of(row, key))
            if found is not None:
                changes[key] = new[found]
        return {**row, **changes} if changes else row


def _is_among(row: Row, column: str, values: Choices) -> bool:
    """A path through a list leads to several values, of which one is enough."""
    cell = cell_of(row, column)
    cells = cell if isinstance(cell, list) and cell and not has(row, column) else [cell]
    return any(values.candidates(as_text(each)) for each in cells)


def rules_of(columns: Columns, without: Collection[str] = ()) -> Rules:
    """The rules in `columns`, less those on the columns in `without`."""

    def choices(column: str, values: Iterable[str]) -> Choices:
        # Ids that differ in any way are different patients.
        is_unit = columns.unit is not None and not columns.unit_pattern and loose(column) == loose(columns.unit)
        return Choices((value.strip() for value in values), exact=is_unit)

    return Rules(
        {column: choices(column, values) for column, values in columns.filter.items() if column not in without},
        {column: choices(column, values) for column, values in columns.exclude.items() if column not in without},
        {
            column: (choices(column, values), {old.strip(): new for old, new in values.items()})
            for column, values in columns.map.items()
            if column not in without
        },
    )
