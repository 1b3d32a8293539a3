"""Records that occur at more than one site, whose privacy loss is the sum of those sites' budgets."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from silotune.data.record import Record

_Text = tuple[str, ...]


def shared_records(sites: Mapping[str, Sequence[Record]], by_unit: Collection[str] = ()) -> dict[tuple[str, ...], int]:
    """For each set of two or more sites, the number of distinct records that occur at exactly those sites.

    Records match by text. Sites in `by_unit` name their units alike, so their records also match by unit, and a unit
    counts once however many rows it has. Matching is exact but for Unicode form, case and spacing, so a reworded copy
    is missed.
    """
    text_sites: dict[_Text, set[str]] = defaultdict(set)
    text_units: dict[_Text, set[str]] = defaultdict(set)
    unit_sites: dict[str, set[str]] = defaultdict(set)
    for site, records in sites.items():
        for record in records:
            text = _text(record)
            if text:
                text_sites[text].add(site)
            if site in by_unit:
                unit = _normal(record.unit)
                unit_sites[unit].add(site)
                if text:
                    text_units[text].add(unit)

    same = _Merged()
    for units in text_units.values():
        # A stock phrase that several units of one site share does not make them one person.
        homes = [site for unit in units for site in unit_sites[unit]]
        if len(homes) == len(set(homes)):
            same.merge(units)
    found: dict[str | _Text, set[str]] = defaultdict(set)
    for unit, names in unit_sites.items():
        found[same.root(unit)] |= names
    for text, names in text_sites.items():
        if text not in text_units:
            found[text] = names
        for unit in text_units.get(text, ()):
            found[same.root(unit)] |= names
    counts = Counter(tuple(sorted(names)) for names in found.values() if len(names) > 1)
    return dict(sorted(counts.items()))


def unseen(held_out: Sequence[Record], trained: Iterable[Record]) -> list[Record]:
    """The held-out records whose units are not trained on. Both must name their units alike."""
    seen = {_normal(record.unit) for record in trained}
    return [record for record in held_out if _normal(record.unit) not in seen]


class _Merged:
    """Disjoint sets of units."""

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}

    def root(self, unit: str) -> str:
        while (parent := self._parent.get(unit, unit)) != unit:
            self._parent[unit] = self._parent.get(parent, parent)
            unit = parent
        return unit

    def merge(self, units: set[str]) -> None:
        roots = {self.root(unit) for unit in units}
        self._parent.update(dict.fromkeys(roots, min(roots)))


def _text(record: Record) -> _Text:
    asked = [turn.content for turn in record.turns if turn.role == "user"]
    return tuple(filter(None, map(_normal, asked if record.turns else [record.text, record.pair or ""])))


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
