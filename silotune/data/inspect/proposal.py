"""The settings with which some sites' files train, and the reason for each guess."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from silotune.data.cells import Choices, UnusableRowError, fold, listed, shown, text_of
from silotune.data.inspect.guess import Guess, guess, in_order, label_counts, merge_spellings, open_table
from silotune.data.inspect.lengths import Ruler
from silotune.data.inspect.pairing import SiteFiles
from silotune.data.inspect.profile import likely_unit, profiles
from silotune.data.inspect.survey import Survey
from silotune.data.readers.table import Table, read_table
from silotune.data.records import to_records
from silotune.data.rules import rules_of
from silotune.data.template import named_columns, parse_template
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.schema.columns import Columns
from silotune.schema.findings import FileCheck
from silotune.schema.settings import Privacy, Training
from silotune.schema.tasks import TaskName, traits_of

_RARE = 5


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
    guesses: list[Guess] = []
    counts: list[Counter[str]] = []
    values: list[float] = []
    for files in sites:
        table, reading = open_table(files.train, given)
        guesses.append(_guess(table, reading, task, guesses[0] if guesses else None, without_unit))
        counts.append(label_counts(table, guesses[-1]))
        if traits_of(guesses[0].task).numeric:
            values += [
                each.value for each in to_records(table, guesses[-1].columns, guesses[0].task, [], strict=False).records
            ]
    task = guesses[0].task
    totals = merge_spellings(sum(counts, Counter()))
    flags = {fold(name): name for each in reversed(guesses) for name in each.columns.labels or ()}
    traits, warnings = traits_of(task), []
    if traits.independent and (rare := [code for code, count in totals.items() if count < _RARE]):
        warnings.append(f"Codes that fewer than {_RARE} rows have are left out of `labels`: {len(rare):,}.")
        totals = Counter({code: count for code, count in totals.items() if count >= _RARE})
    labels = [*flags.values(), *(label for label in in_order(totals) if fold(label) not in flags)]
    if not traits.exclusive and len(labels) < traits.least_labels:
        raise InputError(f"{sites[0].train}: no label occurs often enough to learn. Check the file, and --task.")
    if traits.exclusive and len(labels) < 2:
        raise InputError(
            f"{sites[0].train}: the column {shown(guesses[0].columns.label or '')} holds only {labels}, "
            "and a classifier needs two labels. Name another column with --set label=COLUMN, or choose another --task."
        )
    proposed = [_verified(files, each, labels) for files, each in zip(sites, guesses, strict=True)]
    return Proposal(task, labels, proposed, warnings + _label_warnings(totals, counts), _round_range(values))


def _round_range(values: Sequence[float]) -> list[float] | None:
    """Rounded outwards to one digit of its width, since the least and greatest value are each one patient's."""
    if not values:
        return None
    low, high = min(values), max(values)
    step = 10.0 ** math.floor(math.log10(high - low or abs(high) or 1))
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return [float(f"{end:.12g}") for end in (low, high if high > low else low + step)]


def _guess(table: Table, given: Columns, task: TaskName | None, first: Guess | None, without_unit: bool) -> Guess:
    """The first site's keys, as far as this file has their columns, since all sites must learn the same thing."""
    found, names, reasons = profiles(table), Choices(table.columns), dict[str, str]()
    for key, reason in first.reasons.items() if first else ():
        same = Columns(**{key: getattr(first.columns, key)}) if first else Columns()
        if key != "file_format" and all(names.find(name) for name in named_columns(same)):
            given, reasons[key] = same.over(given), reason
    own = guess(table, found, given, first.task if first else task)
    columns, reasons = own.columns, reasons | own.reasons
    if not (columns.unit or without_unit) and (unit := likely_unit(table, found)):
        columns = Columns(unit=unit).over(columns)
        is_patient = any(each.name == unit and each.is_patient for each in found)
        reasons["unit"] = "it is named like a patient's id" if is_patient else "it is an id that several rows share"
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
    rules, left_out = rules_of(columns), Counter[tuple[str, str]]()
    for row in (row for table in tables for row in table.rows):
        # Whatever else is wrong with a row is reported when the proposal is checked.
        with suppress(UnusableRowError, RecursionError):
            for name in needed if rules.passes(row) else ():
                value = text_of(rules.mapped(row), name)
                if not value or (name == label and traits.exclusive and not known.find(value) and is_valid(value)):
                    left_out[name, text_of(row, name)] += 1
                    break
    if not left_out:
        return guessed
    exclude = {name: list(values) for name, values in columns.exclude.items()}
    for name, value in left_out:
        exclude.setdefault(name, []).append(value)
    causes = [
        f"{count:,} whose {shown(name)} is {f'{shown(value)}, which no training file has' if value else 'empty'}"
        for (name, value), count in left_out.most_common(5)
    ]
    reason = f"rows are left out: {'; '.join(causes)}{'; and more' if len(left_out) > len(causes) else ''}"
    return Guess(guessed.task, Columns(exclude=exclude).over(columns), guessed.reasons | {"exclude": reason})


def _label_warnings(totals: Counter[str], counts: Sequence[Counter[str]]) -> list[str]:
    warnings = []
    if rare := [label for label, count in totals.items() if count < _RARE]:
        warnings.append(
            f"Fewer than {_RARE} rows have the label {listed(rare)}. No epsilon covers the list of labels, which shows "
            "that they occur. Merge them with `map`, or leave them out with `exclude`."
        )
    spelt = [set(map(fold, each)) for each in counts]
    if totals and any(spelt[0].isdisjoint(other) for other in spelt[1:]):
        warnings.append("Some sites share no label. If they spell the same classes differently, rename with `map`.")
    return warnings
