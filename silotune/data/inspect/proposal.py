"""The settings with which some sites' files train, and the reason for each guess."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from silotune.data.cells import Choices, Names, UnusableRowError, fold, listed, shown, text_of
from silotune.data.inspect.guess import Guess, guess, passed_over, worth_reading
from silotune.data.inspect.identifying import is_telling
from silotune.data.inspect.labels import SiteLabels, in_one_spelling, in_order, publishable
from silotune.data.inspect.lengths import Ruler
from silotune.data.inspect.opening import open_table
from silotune.data.inspect.pairing import SiteFiles
from silotune.data.inspect.profile import Profile, likely_unit, profiles
from silotune.data.inspect.survey import Survey
from silotune.data.readers.join import is_joined
from silotune.data.readers.table import ONE_ROW_A_LINE, Table, read_table
from silotune.data.records import to_records
from silotune.data.rules import rules_of
from silotune.data.template import named_columns, parse_template
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.schema.columns import Columns
from silotune.schema.findings import FileCheck
from silotune.schema.settings import Privacy, Training
from silotune.schema.tasks import TaskName, traits_of

_LINES_OF_A_NOTE = 200


@dataclass(frozen=True)
class ProposedSite:
    files: SiteFiles
    guess: Guess
    check: FileCheck


@dataclass(frozen=True)
class Proposal:
    task: TaskName
    labels: list[str]
    sites: list[ProposedSite]
    warnings: list[str]
    range: list[float] | None = None


def propose(
    sites: Sequence[SiteFiles], given: Columns, task: TaskName | None, *, without_unit: bool = False
) -> Proposal:
    """Every file is then read with the proposed settings, so a file that would stop the job raises `InputError`."""
    read: list[SiteLabels] = []
    values: list[float] = []
    warnings: list[str] = []
    for files in sites:
        table, reading = open_table(files.train, Columns(join=files.join).over(given) if files.join else given)
        found = profiles(table)
        guessed = _guess(table, found, reading, task, read[0].guess if read else None, without_unit)
        if files.join:
            guessed = replace(guessed, reasons=guessed.reasons | {"join": "the keys of these two files match"})
        read.append(SiteLabels.of(table, found, guessed))
        if traits_of(guessed.task).numeric:
            values += [
                each.value for each in to_records(table, guessed.columns, guessed.task, [], strict=False).records
            ]
        if files.join and not any(map(is_joined, named_columns(guessed.columns))):
            raise InputError(
                f"Cannot tell which column of {files.join.file} is the outcome. Name it, as in --set "
                "label=joined.COLUMN. If all who are in that file are the cases, use --set label=joined."
            )
        if not task and guessed.columns.is_plain_text and traits_of(guessed.task).generates and len(read) == 1:
            warnings.append(_no_label(table, found))
    read = in_one_spelling(read)
    first, (totals, more) = read[0].guess, publishable(read)
    flags = {fold(name): name for each in reversed(read) for name in each.guess.columns.labels or ()}
    traits, labels = traits_of(first.task), [*flags.values(), *(x for x in in_order(totals) if fold(x) not in flags)]
    if not traits.exclusive and len(labels) < traits.least_labels:
        raise InputError(f"{sites[0].train}: no label occurs often enough to learn. Check the file, and --task.")
    if traits.exclusive and len(labels) < 2:
        raise InputError(
            f"{sites[0].train}: the column {shown(first.columns.label or '')} holds only {labels}, "
            "and a classifier needs two labels. Name another column with --set label=COLUMN, or choose another --task."
        )
    proposed = [_verified(files, each.guess, labels) for files, each in zip(sites, read, strict=True)]
    if len(proposed) > 1 and all(map(_is_one_patients, proposed)):
        raise InputError(
            "Each file seems to be one patient's, and would become a site with that file's name. Name their folder if "
            "they are notes, and otherwise put them in one file."
        )
    return Proposal(first.task, labels, proposed, warnings + more, _round_range(values))


def _is_one_patients(site: ProposedSite) -> bool:
    check = site.check
    return check.units.count == 1 if check.units else ONE_ROW_A_LINE in check.reading and check.rows < _LINES_OF_A_NOTE


def _no_label(table: Table, found: Sequence[Profile]) -> str:
    """The warning, unless the job should not be written at all."""
    if unsure := passed_over(worth_reading(table, found)):
        raise InputError(
            f"{table.source}: cannot tell whether {listed(unsure)} is a label, or holds names or ids, which must not "
            "enter a job. If it is the label, add --set label=COLUMN, and for amounts --task regression. To learn to "
            "write such texts, add --task generation."
        )
    return (
        "No column looks like a label, so the job learns to write such texts. To classify them, name the column with "
        "--set label=COLUMN, or give the file of outcomes too."
    )


def _round_range(values: Sequence[float]) -> list[float] | None:
    """Rounded outwards to one digit of its width, since the least and greatest value are each one patient's."""
    if not values:
        return None
    low, high = min(values), max(values)
    step = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1))
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return [float(f"{end:.12g}") for end in (low, high if high > low else low + step)]


def _guess(
    table: Table,
    found: Sequence[Profile],
    given: Columns,
    task: TaskName | None,
    first: Guess | None,
    without_unit: bool,
) -> Guess:
    """The first site's keys, as far as this file has their columns, since all sites must learn the same thing."""
    names, reasons = Names(each.name for each in found), dict[str, str]()
    for key, reason in first.reasons.items() if first else ():
        same = Columns(**{key: getattr(first.columns, key)}) if first else Columns()
        named = named_columns(same)
        if named and key != "labels" and all(map(names.find, named)):
            given, reasons[key] = same.over(given), reason
    own = guess(table, found, given, first.task if first else task)
    columns, reasons = own.columns, reasons | own.reasons
    if not (columns.unit or without_unit) and (unit := likely_unit(table, found)):
        columns = Columns(unit=unit).over(columns)
        is_patient = any(each.name == unit and each.is_patient for each in found)
        reasons["unit"] = "it is named like a patient's id" if is_patient else "it is an id that several rows share"
    if odd := [name for name in named_columns(columns) if is_telling(" ".join(name.split()))]:
        raise InputError(
            f"{table.source}: the column name {shown(odd[0])} looks like a record's own value. If the file has no "
            """header row, name its columns with --set 'header=["a", "b"]'. Otherwise rename the column."""
        )
    return Guess(own.task, columns, reasons)


def _verified(files: SiteFiles, guessed: Guess, labels: Sequence[str]) -> ProposedSite:
    tables = [read_table(source, guessed.columns) for source in (files.train, files.test) if source]
    guessed = _with_exclusions(guessed, tables, labels)
    ruler = Ruler(Training().max_length, cuts=not traits_of(guessed.task).per_token)
    check = Survey(replace(guessed, reasons={}), labels, ruler, Privacy().max_rows_per_unit).of(*tables)
    if check.errors:
        raise InputError(check.errors[0])
    return ProposedSite(files, guessed, check)


def _with_exclusions(guessed: Guess, tables: Sequence[Table], labels: Sequence[str]) -> Guess:
    """Leave out rows that lack a text, a label or a unit, or whose label no training file has."""
    columns, known = guessed.columns, Choices(labels)
    traits = traits_of(guessed.task)
    label = columns.label if "label" in traits.targets else None
    templates = [getattr(columns, key) for key in ("text", "text_pair", "prompt", "response")]
    slots = [parse_template(template, "text").columns for template in templates if template]
    needed = [name for name in (label, columns.unit, *(names[0] for names in slots if len(names) == 1)) if name]
    rules, empty, usable, others = rules_of(columns), Counter[str](), dict[str, str](), 0
    for row in (row for table in tables for row in table.rows):
        # Whatever else is wrong with a row is reported when the proposal is checked.
        with suppress(UnusableRowError, RecursionError):
            if not rules.passes(row):
                continue
            if lacking := next((name for name in needed if not text_of(rules.mapped(row), name)), None):
                empty[lacking] += 1
            elif label and traits.exclusive and known.find(value := text_of(rules.mapped(row), label)):
                usable.setdefault(fold(text_of(row, label)), text_of(row, label))
            elif label and traits.exclusive:
                others += is_valid(value)
    reasons = dict(guessed.reasons)
    if empty:
        exclude = columns.exclude | {name: [*columns.exclude.get(name, []), ""] for name in empty}
        columns = Columns(exclude=exclude).over(columns)
        causes = (f"{count:,} whose {shown(name)} is empty" for name, count in empty.most_common())
        reasons["exclude"] = f"rows are left out: {'; '.join(causes)}"
    if others and label:
        # The other values are not named, since they may be no labels at all.
        columns = Columns(filter=columns.filter | {label: sorted(usable.values())}).over(columns)
        reasons["filter"] = f"rows are left out: {others:,} whose {shown(label)} is not among `labels`"
    return Guess(guessed.task, columns, reasons)
