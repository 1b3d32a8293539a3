"""Which files are one site's, judged by their names: north.csv and north-test.csv, or north/train.csv."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.schema.errors import InputError

_HELD_OUT = ("test", "testing", "heldout", "holdout", "validation", "valid", "val", "dev", "eval")
_FILLER = ("train", "training", "data", "set")


@dataclass(frozen=True)
class SiteFiles:
    name: str
    train: str
    test: str | None


def pair_files(sources: Sequence[str]) -> list[SiteFiles]:
    """Every file is used. One that is named like a held-out file, but matches no other, is a site of its own."""
    if repeated := [source for at, source in enumerate(sources) if source in sources[:at]]:
        raise InputError(f"{repeated[0]} is given twice. Name each file once.")
    groups: dict[tuple[str, str], tuple[list[str], list[tuple[int, str]]]] = defaultdict(lambda: ([], []))
    for source in sources:
        folder, words = _parts(source)
        trains, tests = groups[folder, "-".join(word for word in words if word not in _HELD_OUT + _FILLER)]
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
        first, second = sorted(sites, key=lambda site: _is_held_out(site.train))
        if _is_held_out(second.train) and not _is_held_out(first.train):
            return [SiteFiles(first.name, first.train, second.train)]
    return sites


def _is_held_out(source: str) -> bool:
    return not set(_parts(source)[1]).isdisjoint(_HELD_OUT)


def _parts(source: str) -> tuple[str, list[str]]:
    if source.startswith("hf:"):
        return "", _words(source.rpartition("/")[2].removeprefix("hf:"))
    path = Path(source)
    return str(path.parent), _words(Path(path.name.lower().removesuffix(".gz")).stem)


def _words(name: str) -> list[str]:
    name = re.sub(r"(held|hold)[\W_]out", r"\1out", unicodedata.normalize("NFC", name).lower())
    return re.findall(r"[^\W_]+", name)


def _free_name(wanted: str, taken: set[str]) -> str:
    wanted = wanted[:56] or "site"
    names = (f"{wanted}-{number}" if number > 1 else wanted for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
