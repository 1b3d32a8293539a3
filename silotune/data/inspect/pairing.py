"""Which files are one site's, judged by their names: north.csv and north-test.csv, north/train.csv, test/north.csv."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.errors import InputError

_HELD_OUT = ("test", "testing", "heldout", "holdout", "validation", "valid", "val", "dev", "devel", "eval")
_FILLER = ("train", "training", "data", "set")
_ROLES = _HELD_OUT + _FILLER
_CAMEL_CASE = re.compile(r"(?<=[a-z\d])(?=(?:Train|Test|Held|Hold|Validation))")


@dataclass(frozen=True)
class SiteFiles:
    name: str
    train: str
    test: str | None


def pair_files(sources: Sequence[str]) -> list[SiteFiles]:
    """Every file is used. One that is named like a held-out file, but matches no other, is a site of its own."""
    if repeated := [source for source, count in Counter(sources).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice. Name each file once.")
    common = set.intersection(*(set(Path(source).parents) for source in sources))
    parts = {source: _parts(source, common) for source in sources}
    held_out = {source: not set(words).isdisjoint(_HELD_OUT) for source, (_, words) in parts.items()}
    groups: dict[tuple[str, str], tuple[list[str], list[tuple[int, str]]]] = defaultdict(lambda: ([], []))
    for source, (folder, words) in parts.items():
        trains, tests = groups[folder, "-".join(word for word in words if word not in _ROLES)]
        if ranks := [_HELD_OUT.index(word) for word in words if word in _HELD_OUT]:
            tests.append((min(ranks), source))
        else:
            trains.append(source)
    sites: list[SiteFiles] = []
    for (folder, stem), (trains, tests) in groups.items():
        held = [source for _, source in sorted(tests)]
        if not trains:
            trains = [held.pop(0)]
        if len(held) > 1 or (held and len(trains) > 1):
            raise InputError(
                f"Cannot tell which of {', '.join(trains + held)} belong together. "
                "Give one training file and at most one held-out file for each site."
            )
        for train in trains:
            name = _free_name(stem or "-".join(_words(Path(folder).name)), {site.name for site in sites})
            sites.append(SiteFiles(name, train, next(iter(held), None)))
    if len(sites) == 2 and not any(site.test for site in sites):
        # Two files in all, of which one is named as held out, are a pair whatever else their names say.
        first, second = sorted(sites, key=lambda site: held_out[site.train])
        if held_out[second.train] and not held_out[first.train]:
            return [SiteFiles(first.name, first.train, second.train)]
    return sites


def _parts(source: str, common: set[Path]) -> tuple[str, list[str]]:
    """The folder, and the words of the name. A folder such as `test` counts as a word, unless all files are in it."""
    if source.startswith("hf:"):
        return "", _words(source.rpartition("/")[2].removeprefix("hf:"))
    path = Path(source)
    words = _words(Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem)
    role = _words(path.parent.name)
    if path.parent not in common and role and set(role) <= set(_ROLES):
        return str(path.parent.parent), words + role
    return str(path.parent), words


def _words(name: str) -> list[str]:
    name = re.sub(r"(held|hold)[\W_]out", r"\1out", _CAMEL_CASE.sub("-", unicodedata.normalize("NFC", name)).lower())
    return re.findall(r"[^\W_]+", name)


def _free_name(wanted: str, taken: set[str]) -> str:
    wanted = wanted[:56] or "site"
    names = (f"{wanted}-{number}" if number > 1 else wanted for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
