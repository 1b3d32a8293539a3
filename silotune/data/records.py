"""A table's rows as records: filtered, then mapped, then filled into templates."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from silotune.data import advice
from silotune.data.cells import Names, UnusableRowError, cell_of, listed, loose, shown, text_of
from silotune.data.layouts import with_layout
from silotune.data.readers.parsed import Fault
from silotune.data.readers.table import Table
from silotune.data.record import Record
from silotune.data.row_parser import RowParser
from silotune.data.rules import Rules, rules_of
from silotune.errors import InputError, nearest
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName
from silotune.tasks.classification import UnknownLabelError


class MissingColumnError(InputError):
    """The table lacks a column that the settings name. The message lists the columns that it has."""


@dataclass(frozen=True)
class Records:
    records: list[Record]
    problems: list[str]
    """One for each unusable row. They quote cells, so they stay at the site."""
    filtered: int
    """Rows that `filter` or `exclude` left out."""
    faults: tuple[Fault, ...] = ()
    """The same problems, in parts."""
    unknown: Counter[str] = field(default_factory=Counter)
    """The file's own values that are no label."""
    unusable: tuple[str, ...] = ()
    """The unit of each unusable row, where that can be read."""


def to_records(
    table: Table, columns: Columns, task: TaskName, labels: Sequence[str], *, strict: bool, labelled: bool = True
) -> Records:
    """With `strict`, an unusable row or an empty result is an `InputError`.

    Without it, only the settings and the column names can raise one. An operator who chooses `labels` could otherwise
    learn from a failure whether some value occurs in the data.
    """
    columns = with_layout(columns, task, table.columns)
    parser = RowParser(columns, task, labels, labelled=labelled)
    rules = _checked_rules(table, columns, parser, labelled)
    available = dict.fromkeys(table.columns)
    if strict and labelled and table.rows:
        read = parser.inputs(available) + parser.targets(available)
        if unresolved := _unresolved(table, [column for _, column in read]):
            raise MissingColumnError(unresolved[0])
    records: list[Record] = []
    faults = list(table.malformed)
    unknown: Counter[str] = Counter()
    filtered, label_column, unusable = 0, columns.label or "label", list[str]()
    for position, row in enumerate(table.rows):
        try:
            if rules.passes(row):
                records.append(parser.record(position, rules.mapped(row)))
            else:
                filtered += 1
        except UnusableRowError as error:
            faults.append(Fault(table.place(position), error.cause, error.fix))
            if isinstance(error, UnknownLabelError):
                unknown[text_of(row, label_column)] += 1
            with suppress(UnusableRowError, RecursionError):
                unusable.append(parser.unit(position, rules.mapped(row)))
        except RecursionError:
            faults.append(Fault(table.place(position), "a cell is nested too deeply", "Flatten it."))
    faults.sort(key=lambda fault: fault.place)

    if strict and faults:
        lines = [advice.unknown_labels(unknown, label_column, columns, labels)] if unknown else []
        if table.joined and table.joined.unmatched:
            lines.append(
                f"{table.joined.unmatched:,} rows have no match in {table.joined.file}. Check that file, and `join.on`."
            )
        raise InputError("\n".join([advice.summarise(table, faults), *lines]))
    if strict and labelled and (unsound := unsound_settings(table, columns)):
        raise InputError(unsound[0])
    if strict and not records:
        raise InputError(_nothing_left(table, rules))
    problems = [advice.describe(table, fault) for fault in faults]
    return Records(records, problems, filtered, tuple(faults), unknown, tuple(unusable))


def unsound_settings(table: Table, columns: Columns) -> list[str]:
    """Faults that leave no row unusable. They depend on the data, so a site reports them only to its own people."""
    found = [advice.shared_keys(table.joined)] if table.joined and table.joined.shared_keys else []
    return found + _unresolved(table, [*columns.filter, *columns.exclude, *columns.map, columns.codes or ""])


def _unresolved(table: Table, names: Sequence[str]) -> list[str]:
    found = []
    for path in (name for name in names if "." in name and not Names(table.columns).candidates(name)):
        with suppress(UnusableRowError, RecursionError):
            if all(cell_of(row, path) in (None, []) for row in table.rows):
                found.append(f"{table.source}: no row has the field {shown(path)}. Correct its path, or remove it.")
    return found


def _checked_rules(table: Table, columns: Columns, parser: RowParser, labelled: bool) -> Rules:
    """The rules that apply, once every column that they and the parser need is known to exist."""
    available = dict.fromkeys(table.columns)
    needed = parser.inputs(available)
    targets = parser.targets(available)
    ruled = [(key, column) for key in ("filter", "exclude", "map") for column in getattr(columns, key)]
    absent: set[str] = set()
    if labelled:
        needed += targets
    else:
        optional = {loose(column) for _, column in targets}
        absent = {
            column for key, column in ruled if not table.holds(column) and (key == "map" or loose(column) in optional)
        }
    # An empty JSON file has no column names to check.
    if table.columns or table.rows:
        for key, column in needed + [(key, column) for key, column in ruled if column not in absent]:
            if not table.holds(column):
                raise MissingColumnError(_missing(table, key, column))
    return rules_of(columns, without=absent)


def _missing(table: Table, key: str, column: str) -> str:
    guess = nearest(column, table.columns)
    if Names(table.columns).find(column.strip("{}")) and key not in ("text", "text_pair", "prompt", "response"):
        fix = f"`{key}` takes a column's name without braces."
    elif guess and not column.startswith("column_"):
        fix = f"Did you mean {shown(guess)}?"
    else:
        fix = f"Set `{key}` to use one of them or, if the file has no header row, name its columns with `header`."
    return f"{table.source} has no column {shown(column)} for `{key}`. Its columns are {listed(table.columns)}. {fix}"


def _nothing_left(table: Table, rules: Rules) -> str:
    if not table.rows:
        return advice.no_rows(table)
    found = "; ".join(
        f"{shown(column)} holds {listed(dict.fromkeys(text_of(row, column) for row in table.rows))}"
        for column in rules.keep | rules.drop
    )
    return f"{table.source}: `filter` and `exclude` leave none of its {len(table.rows):,} rows. Change them: {found}."
