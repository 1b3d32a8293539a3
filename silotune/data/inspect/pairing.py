"""Which files are one site's, judged by their names: north.csv and north-test.csv, north/train.csv, test/north.csv."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from silotune.errors import InputError
from silotune.schema.columns import Join

_HELD_OUT = (
    "validation",
    "valid",
    "val",
    "devel",
    "dev",
    "eval",
    "heldout",
    "holdout",
    "testing",
    "test",
)
"""The first that a site has is scored on, so that a test file stays unopened while the job is tuned."""
_FILLER = ("training", "train", "dataset", "data", "set", "split")
_ROLES = _HELD_OUT + _FILLER
_ROLE = "|".join(_ROLES)
_LONG_ROLE = "|".join(role for role in _ROLES if role.startswith(("train", "test", "valid", "devel", "h")))
_CAMEL_CASE = re.compile(r"(?<=[a-z\d])(?=(?:Train|Test|Held|Hold|Valid|Devel))")


@dataclass(frozen=True)
class SiteFiles:
    name: str
    train: str
    test: str | None
    unused: tuple[str, ...] = ()
    """Further held-out files."""
    join: Join | None = None


def pair_files(sources: Sequence[str]) -> list[SiteFiles]:
    """A file that is named like a held-out one is trained on only if it can be no other's."""
    if repeated := [source for source, count in Counter(sources).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice. Name each file once.")
    common = set.intersection(*(set(Path(source).parents) for source in sources))
    parts = _run_together({source: _parts(source, common) for source in sources})
    ranks = {source: min(map(_rank, words), default=len(_HELD_OUT)) for source, (_, words) in parts.items()}
    places = {
        source: (folder, "-".join(w for w in words if w not in _ROLES)) for source, (folder, words) in parts.items()
    }
    trains = [source for source in sources if ranks[source] == len(_HELD_OUT)]
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for source in sources:
        # Two files in all, of which one is named as held out, are a pair whatever else their names say.
        its = len(trains) == 1 and (len(sources) == 2 or places[source][1].startswith(places[trains[0]][1]))
        groups[places[trains[0] if its else source]].append(source)
    sites: list[SiteFiles] = []
    for (folder, stem), files in groups.items():
        own, held = (
            [each for each in files if each in trains],
            sorted({*files} - {*trains}, key=lambda s: (ranks[s], s)),
        )
        own = own or [held.pop()]
        if held and len(own) > 1:
            raise InputError(
                f"Cannot tell which of {', '.join(own + held)} belong together. Give one training file for each site."
            )
        for train in own:
            name = _free_name(stem or "-".join(words_of(Path(folder).name)), {site.name for site in sites})
            sites.append(SiteFiles(name, train, next(iter(held), None), tuple(held[1:])))
    return sites


def is_named_as_held_out(source: str) -> bool:
    return not set(words_of(Path(source).name)).isdisjoint(_HELD_OUT)


def words_of(name: str) -> list[str]:
    """In lower case. A mark that combines with a letter is part of its word, as the vowels of Devanagari are."""
    name = re.sub(r"(held|hold)[\W_]out", r"\1out", _CAMEL_CASE.sub("-", unicodedata.normalize("NFC", name)).lower())
    words = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in name).split()
    roles = (re.findall(rf"{_ROLE}|\d+", word) if re.fullmatch(rf"({_ROLE})+\d*", word) else [word] for word in words)
    return [word for each in roles for word in each if word[0].isalnum()]


def _rank(word: str) -> int:
    return _HELD_OUT.index(word) if word in _HELD_OUT else len(_HELD_OUT)


def _run_together(parts: dict[str, tuple[str, list[str]]]) -> dict[str, tuple[str, list[str]]]:
    """`northtest` is two words if another file is called `north` or `northtrain`. `latest` is one."""

    def cut(word: str) -> list[str]:
        found = re.fullmatch(rf"(.+?)((?:{_LONG_ROLE})(?:{_ROLE})*)", word)
        return [found[1], *words_of(found[2])] if found and word not in _ROLES else [word]

    forms = defaultdict[str, set[str]](set)
    for word in (word for _, words in parts.values() for word in words):
        forms[cut(word)[0]].add(word)
    return {
        source: (folder, [each for word in words for each in (cut(word) if len(forms[cut(word)[0]]) > 1 else [word])])
        for source, (folder, words) in parts.items()
    }


def _parts(source: str, common: set[Path]) -> tuple[str, list[str]]:
    """The folder, and the words of the name. A folder such as `test` counts as a word, unless all files are in it."""
    if source.startswith("hf:"):
        return "", words_of(source.rpartition("/")[2].removeprefix("hf:"))
    path = Path(source)
    words = words_of(Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem)
    role = words_of(path.parent.name)
    if path.parent not in common and role and set(role) <= set(_ROLES):
        return str(path.parent.parent), words + role
    return str(path.parent), words


def _free_name(wanted: str, taken: set[str]) -> str:
    wanted = wanted[:56] or "site"
    names = (f"{wanted}-{number}" if number > 1 else wanted for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
