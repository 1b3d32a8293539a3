"""Which of the files that `init` is given hold outcomes and no notes, and on which key they join."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from silotune.data.cells import listed, loose
from silotune.data.inspect.guess import has_label
from silotune.data.inspect.identifying import names_classes
from silotune.data.inspect.opening import open_table
from silotune.data.inspect.pairing import SiteFiles, pair_files, words_of
from silotune.data.inspect.profile import Profile, evenly, profiles
from silotune.data.readers import fhir
from silotune.data.readers.join import key_reader
from silotune.data.readers.table import Table, format_by_name, head_of, is_fhir_folder, read_table
from silotune.errors import InputError
from silotune.schema.columns import Columns, Join

_SAMPLE, _MOST_NOTE_FILES = 2000, 9


@dataclass(frozen=True)
class _File:
    table: Table
    reading: Columns
    columns: list[Profile]

    @property
    def has_notes(self) -> bool:
        return any(
            each.is_chat or (each.is_prose and not (each.is_class and names_classes(each.name)))
            for each in self.columns
        )

    @property
    def words(self) -> float:
        return max((each.words for each in self.columns if each.is_prose), default=0.0)


def sites_of(sources: Sequence[str], given: Columns, outcomes: str | None) -> list[SiteFiles]:
    """`outcomes` is a file that the user has named as such."""
    described = [each for each in sources if not Path(each).name.lower().startswith(("readme", "license"))]
    sources = _with_exports_whole(described or sources)
    if sum(source.lower().endswith(".txt") for source in sources) > _MOST_NOTE_FILES:
        raise InputError("Each file would become a site. If each is one note, name their folder instead.")
    if given.join or not (outcomes or len(sources) > 1 or _is_export(sources[0])):
        return pair_files(sources)
    files = {source: _opened(source, given.only_reading()) for source in sources}
    noted = [file for file in files.values() if file.has_notes]
    tables = {source: file for source, file in files.items() if _is_outcomes(file, noted)}
    tables |= {outcomes: _opened(outcomes, Columns())} if outcomes else {}
    sites = pair_files([source for source in sources if source not in tables])
    sites = [replace(site, join=_join_of(files[site.train], tables)) for site in sites]
    if unused := [source for source in tables if not any(site.join and site.join.file == source for site in sites)]:
        raise InputError(
            f"{unused[0]} has no texts to learn from, and no key that joins it to a site's notes. Its columns are "
            f"{listed(tables[unused[0]].table.columns)}. Leave it out, or name the key, as in --set join.file=FILE "
            "--set join.on.NOTES_COLUMN=ITS_COLUMN. A site takes its outcomes from one file."
        )
    return sites


def _is_outcomes(file: _File, noted: Sequence[_File]) -> bool:
    """It has no notes, or only remarks beside the label that some longer notes with the same key lack."""
    others = [each for each in noted if each is not file]
    texts = {loose(column.name) for each in others for column in each.columns if column.is_prose}
    if not (others and file.table.rows) or (len(file.columns) > 1 and texts & {*map(loose, file.table.columns)}):
        return False
    unlabelled = (each for each in others if each.words > file.words and not has_label(each.columns))
    return not file.has_notes or (has_label(file.columns) and any(_key(each, file) for each in unlabelled))


def _with_exports_whole(sources: Sequence[str]) -> list[str]:
    """The files of a FHIR bulk export are named after their resources, and are one site's."""
    parts = defaultdict[str, list[str]](list)
    for source in sources:
        kind = _resource_type(source)
        if kind == "Bundle" or (kind and kind in Path(source).name.split(".")):
            parts[str(Path(source).parent)].append(source)
    folders = {source: folder for folder, own in parts.items() if len(own) > 1 for source in own}
    return [source for source in sources if source not in folders] + list(dict.fromkeys(folders.values()))


def _resource_type(source: str) -> str | None:
    return (
        fhir.resource_type(head_of(Path(source), fhir.FIRST_RESOURCE))
        if format_by_name(source) in ("json", "jsonl")
        else None
    )


def _is_export(source: str) -> bool:
    return is_fhir_folder(Path(source)) if Path(source).is_dir() else _resource_type(source) == "Bundle"


def _opened(source: str, reading: Columns) -> _File:
    table, reading = open_table(source, reading)
    return _File(table, reading, profiles(table))


def _join_of(notes: _File, tables: dict[str, _File]) -> Join | None:
    source = notes.table.source
    if not tables and fhir.FHIR in notes.table.notes and _is_export(source):
        conditions = read_table(source, notes.reading, kinds=fhir.CONDITIONS)
        tables = {source: _File(conditions, notes.reading, profiles(conditions))}
    found = {name: key for name, table in tables.items() if (key := _key(notes, table))}
    # Two sites may both number their patients from 1, so the files' names count before their keys.
    own = set(words_of(source))
    ranks = {name: (len(own.intersection(words_of(name))), share) for name, (_, share) in found.items()}
    best = [name for name in ranks if ranks[name] == max(ranks.values())]
    if len(best) > 1:
        raise InputError(f"{source} could join {' or '.join(best)}. Give only one of them, or name them alike.")
    if not best:
        return None
    reading = tables[best[0]].reading.model_dump(include={"file_format"}, exclude_none=True)
    return Join(file=best[0], on=found[best[0]][0], **reading)


def _key(notes: _File, outcomes: _File) -> tuple[dict[str, str], float] | None:
    """The finest key that matches nearly as many notes as any does, with the share that it matches."""
    patients, finer, parts = (list[dict[str, str]]() for _ in range(3))
    for own in (each for each in notes.columns if not each.is_structured):
        for theirs in outcomes.columns:
            is_file = own.name == "file" and notes.table.place_name == "file"
            is_key = not own.is_prose and 2 * len(own.values) > own.values.total()
            if own.is_patient and theirs.is_patient:
                patients.append({own.name: theirs.name})
            elif is_file or (own.key == theirs.key and own.kind == theirs.kind and (own.is_identifier or is_key)):
                finer.append({own.name: theirs.name})
            elif own.name == theirs.name and not own.is_prose and fhir.FHIR not in outcomes.table.notes:
                parts.append({own.name: theirs.name})
    read, rows = key_reader(notes.table.place_name), evenly(notes.table.rows, _SAMPLE)

    @lru_cache(maxsize=2)
    def held(*names: str) -> set[bytes]:
        return {read(row, names) for row in outcomes.table.rows}

    def share(key: dict[str, str]) -> float:
        keys = held(*key.values()) - {b""}
        return sum(read(row, list(key)) in keys for row in rows) / max(1, len(rows))

    def distinct(key: dict[str, str]) -> int:
        return len(held(*key.values()))

    patients = sorted(patients, key=share, reverse=True)[:1]
    # A column such as a visit's number is part of the key only if it tells a patient's rows apart.
    both = [one | patient for patient in patients for one in finer]
    both += [one | patient for patient in patients for one in parts if distinct(one | patient) > distinct(patient)]
    tried = [(key, share(key)) for key in (*both, *patients, *finer)]
    most = max((each for _, each in tried), default=0.0)
    # Most visits have no new Condition, and a note should not take the conditions of all its patient's other visits.
    least = 1e-9 if fhir.FHIR in outcomes.table.notes else most / 2
    if notes.table.place_name == "file":
        least = most
    return next(((key, each) for key, each in tried if each >= least), None) if most else None
