"""Simulated sites from one file, and seeded subsets. A unit's rows always stay together."""

import hashlib
import heapq
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from silotune.data.record import Record
from silotune.errors import InputError
from silotune.schema.columns import Split
from silotune.schema.job import MAX_SITES

_DRAWS = 1000

# A unit's name, and whether it belongs to the test file alone.
_Unit = tuple[str, bool]
_Units = dict[_Unit, list[Record]]


def partition(
    train: Sequence[Record],
    test: Sequence[Record],
    split: Split,
    seed: int,
    *,
    train_values: Sequence[str] = (),
    test_values: Sequence[str] = (),
) -> dict[str, tuple[list[int], list[int]]]:
    """For each site, the `Record.row` numbers of its training and test records.

    `train_values` and `test_values` hold each record's text in `split.column`. A unit that occurs in both files goes
    to one site in both. Every site gets training records, but a site may get no test records.
    """
    if not train:
        raise InputError(f"{split.train} has no rows to split. Check the file, and any `filter` or `exclude`.")
    train_units, test_units = [_unit(record, False) for record in train], [_unit(record, True) for record in test]
    if split.method == "column":
        names, site_of = _by_column(train_units, test_units, train_values, test_values, split)
    else:
        trained, tested = _grouped(train_units, train), _grouped(test_units, test)
        if len(trained) < split.sites:
            raise InputError(
                f"{split.train} has {len(trained)} units, too few for {split.sites} sites. Lower `sites` under [split]."
            )
        names = [f"site-{number + 1}" for number in range(split.sites)]
        files = [trained, {unit: records for unit, records in tested.items() if unit not in trained}]
        shuffler = random.Random(_hash("partition", seed, ""))
        site_of = (_evenly if split.method == "even" else _by_dirichlet)(files, names, split, shuffler)
        if split.even_test:
            site_of |= _evenly(files[1:], names, split, shuffler)
    sites: dict[str, tuple[list[int], list[int]]] = {name: ([], []) for name in names}
    for side, (units, records) in enumerate([(train_units, train), (test_units, test)]):
        for unit, record in zip(units, records, strict=True):
            sites[site_of[unit]][side].append(record.row)
    return sites


def hold_out(records: Sequence[Record], share: float, seed: int) -> tuple[list[Record], list[Record]]:
    """The records kept and those held out.

    A unit's side depends on its name alone, so adding a patient moves nobody else. The share is met on average.
    """
    kept: list[Record] = []
    held: list[Record] = []
    for record in records:
        (held if _hash("hold out", seed, record.unit) < share * 2**64 else kept).append(record)
    return kept, held


def take_units(records: Sequence[Record], count: int, seed: int) -> list[Record]:
    """All the records of `count` units, in their order. A larger count takes the same units and more."""
    units = {record.unit for record in records}
    taken = set(heapq.nsmallest(count, units, key=lambda unit: _hash("take", seed, unit)))
    return [record for record in records if record.unit in taken]


def spread_over_units(records: Sequence[Record], count: int) -> list[int]:
    """The positions of `count` records: one from each unit, then a second from each, and so on."""
    seen: Counter[str] = Counter()
    turns = {}
    for at in sorted(range(len(records)), key=lambda at: _hash("spread", records[at].row, records[at].unit)):
        seen[records[at].unit] += 1
        turns[at] = seen[records[at].unit]
    return sorted(heapq.nsmallest(count, turns, key=turns.__getitem__))


def _hash(purpose: str, seed: int, unit: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{purpose}:{seed}:{unit}".encode(errors="replace")).digest()[:8])


def _unit(record: Record, in_test: bool) -> _Unit:
    # Without a `unit` column the reader names a unit after its row, and row 5 of each file is not one patient.
    return record.unit, in_test and record.unit == f"row {record.row + 1}"


def _grouped(units: Sequence[_Unit], records: Sequence[Record]) -> _Units:
    groups: _Units = defaultdict(list)
    for unit, record in zip(units, records, strict=True):
        groups[unit].append(record)
    return groups


def _evenly(files: list[_Units], names: list[str], split: Split, shuffler: random.Random) -> dict[_Unit, str]:
    return {
        unit: names[at % split.sites]
        for units in files
        for at, unit in enumerate(shuffler.sample(list(units), len(units)))
    }


def _by_dirichlet(files: list[_Units], names: list[str], split: Split, shuffler: random.Random) -> dict[_Unit, str]:
    piles: dict[int, tuple[list[_Unit], list[_Unit]]] = defaultdict(lambda: ([], []))
    for side, units in enumerate(files):
        for unit in shuffler.sample(list(units), len(units)):
            piles[_usual_label(units[unit])][side].append(unit)
    sizes = np.array([[len(pile) for pile in pair] for pair in piles.values()])
    counts = _draw_counts(sizes, split, np.random.default_rng(shuffler.getrandbits(64)))
    site_of: dict[_Unit, str] = {}
    for pair, pair_counts in zip(piles.values(), counts, strict=True):
        for pile, pile_counts in zip(pair, pair_counts, strict=True):
            dealt = (name for name, count in zip(names, pile_counts, strict=True) for _ in range(count))
            site_of.update(zip(pile, dealt, strict=True))
    return site_of


def _usual_label(records: list[Record]) -> int:
    labels = Counter(record.label for record in records if record.label is not None)
    if labels.total() < len(records):
        raise InputError(
            'The "dirichlet" split skews sites by class, so it needs one label for each row, as in classification. '
            'Set `method` to "even" or "column" under [split].'
        )
    return min(labels, key=lambda label: (-labels[label], label))


def _draw_counts(sizes: np.ndarray, split: Split, generator: np.random.Generator) -> np.ndarray:
    """Units for each label, file and site, from `sizes` by label and file. Both files get the same shares."""
    untested = None
    for _ in range(_DRAWS):
        shares = generator.dirichlet([split.alpha] * split.sites, size=len(sizes))
        edges = np.rint(shares.cumsum(axis=1)[:, None, :] * sizes[:, :, None]).astype(int)
        counts = np.diff(edges, axis=2, prepend=0)
        all_train, all_test = counts.sum(axis=0).all(axis=1)
        if all_train and (all_test or sizes[:, 1].sum() < split.sites):
            return counts
        if all_train and untested is None:
            untested = counts
    if untested is None:
        raise InputError(
            f"With alpha = {split.alpha:g}, each of {_DRAWS} draws left one of the {split.sites} sites with no rows. "
            "Raise `alpha` or lower `sites` under [split]."
        )
    return untested


def _by_column(
    train: list[_Unit], test: list[_Unit], train_values: Sequence[str], test_values: Sequence[str], split: Split
) -> tuple[list[str], dict[_Unit, str]]:
    if not split.column:
        raise InputError('The "column" split needs `column` under [split]. Name the column that says whose a row is.')
    names, site_of_value = _column_sites(split, {*train_values, *test_values})
    site_of: dict[_Unit, str] = {}
    for unit, value in zip(train + test, [*train_values, *test_values], strict=True):
        if value not in site_of_value:
            raise InputError(
                f"The value {value!r} of column {split.column!r} is in no group. Add it to one under [split.groups], "
                "or leave its rows out with `exclude`."
            )
        site = site_of_value[value]
        if site_of.setdefault(unit, site) != site:
            raise InputError(
                f"The unit {unit[0]!r} has rows at both {site_of[unit]!r} and {site!r}, and a unit is never split. "
                f"Put those values of {split.column!r} in one group under [split.groups], or split by another column."
            )
    if empty := set(names) - {site_of[unit] for unit in train}:
        name = min(empty)
        values = ", ".join(repr(value) for value, site in site_of_value.items() if site == name) or "nothing"
        raise InputError(
            f"The site {name!r} would be empty: it takes {values}, which no row of {split.train} has in "
            f"{split.column!r}. Correct [split.groups], or leave those rows out with `exclude`."
        )
    return names, site_of


def _column_sites(split: Split, values: set[str]) -> tuple[list[str], dict[str, str]]:
    """The sites' names, and each value's site."""
    if (count := len(split.groups or values)) > MAX_SITES:
        raise InputError(
            f"The split by {split.column!r} makes {count:,} sites, above the limit of {MAX_SITES:,}. Split by a "
            "coarser column, or put its values in fewer groups under [split.groups]."
        )
    names: list[str] = []
    titles: dict[str, str] = {}
    site_of: dict[str, str] = {}
    for title, members in (split.groups or {value: [value] for value in sorted(values)}).items():
        name = re.sub(r"[^\w.-]+", "-", title).lstrip("_.-")[:64].rstrip(".-")
        # Sites get folders, and some file systems ignore case.
        if not name or titles.setdefault(name.casefold(), title) != title:
            cause = f"and {titles[name.casefold()]!r} give the same site name" if name else "gives no site name"
            raise InputError(f"{title!r} {cause}. Name the sites under [split.groups], as `name = [values]`.")
        for value in members:
            if site_of.setdefault(value, name) != name:
                raise InputError(
                    f"The value {value!r} is in both {site_of[value]!r} and {name!r} under [split.groups]. "
                    "Keep it in one."
                )
        names.append(name)
    return names, site_of
