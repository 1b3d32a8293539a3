"""A cell as text, and how names and values from a configuration match those in a file."""

import datetime
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from functools import lru_cache
from typing import Any

from silotune.io.decoding import is_valid

Row = Mapping[str, Any]

# Leading zeros and other decimals stay significant, since they tell codes apart: 007 and 7, 250.1 and 250.10.
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0+|,00?)")


class UnusableRowError(Exception):
    """One row cannot become a record."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


def as_text(cell: Any) -> str:
    """The text of a cell of any type, without surrounding space. Nulls and NaN are empty."""
    match cell:
        case str():
            # Fixed-width exports pad with NUL.
            return cell.strip().rstrip("\0").rstrip()
        case None:
            return ""
        case bool():
            return "true" if cell else "false"
        case float() | Decimal() if not math.isfinite(cell):
            return "" if math.isnan(cell) else str(cell)
        case float() | Decimal() if cell == int(cell):
            return str(int(cell))
        case bytes():
            return as_text(cell.decode(errors="surrogateescape"))
        case list() | tuple():
            return "\n".join(text for text in map(as_text, cell) if text)
        case dict():
            return json.dumps(cell, ensure_ascii=False, default=as_text)
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return str(cell)


def fold(text: str) -> str:
    """What remains of a name or value when case, spacing and the `.0` of a whole number are ignored."""
    return without_point(unicodedata.normalize("NFC", " ".join(text.casefold().split())))


def without_point(text: str) -> str:
    """`1.0` as `1`, and any other text as it is."""
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


class Choices:
    """Strings to match against: exactly, or else folded if that leaves only one candidate."""

    def __init__(self, choices: Iterable[str], *, exact: bool = False) -> None:
        self._exact = set(choices)
        self._folded: dict[str, list[str]] = {}
        for choice in () if exact else sorted(self._exact):
            self._folded.setdefault(fold(choice), []).append(choice)

    def candidates(self, text: str) -> list[str]:
        return [text] if text in self._exact else self._folded.get(fold(text), [])

    def find(self, text: str) -> str | None:
        candidates = self.candidates(text)
        return candidates[0] if len(candidates) == 1 else None


def loose(name: str) -> str:
    """What remains of a column's name when spaces, underscores and dashes are ignored too."""
    return re.sub(r"[ _-]", "", fold(name))


class Names(Choices):
    """Columns to match against. `Patient Id` finds `patient_id` if nothing nearer is there."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self._loose: dict[str, list[str]] = {}
        for name in sorted(self._exact):
            self._loose.setdefault(loose(name), []).append(name)

    def candidates(self, text: str) -> list[str]:
        return super().candidates(text) or self._loose.get(loose(text), [])


def holds(columns: Iterable[str], flat: Set[str], column: str) -> bool:
    """Whether it is one of the columns, or a path into one that can nest."""
    names = _keys(tuple(columns))
    return bool(names.candidates(column)) or any({*names.candidates(start)} - flat for start, _ in _cuts(column))


@lru_cache(maxsize=256)
def _keys(keys: tuple[str, ...]) -> Names:
    return Names(keys)


@lru_cache(maxsize=1024)
def _candidates(keys: tuple[str, ...], column: str) -> list[str]:
    return _keys(keys).candidates(column)


def _cuts(path: str) -> list[tuple[str, str]]:
    """At each dot, the last one first, since a name may hold dots itself."""
    return [(path[:at], path[at + 1 :]) for at in range(len(path) - 1, 0, -1) if path[at] == "."]


def has(row: Row, column: str) -> bool:
    return bool(_candidates(tuple(row), column))


def key_of(row: Row, column: str) -> str | None:
    """The row's own spelling of `column`.

    JSON rows may differ in their keys. Matching in the row, not the table, keeps one row's keys from deciding how
    another is read.
    """
    if column in row:
        return column
    candidates = _candidates(tuple(row), column)
    if len(candidates) > 1:
        raise UnusableRowError(f"{shown(column)} could mean {listed(candidates)}", "Spell the column's name exactly.")
    return candidates[0] if candidates else None


def cell_of(row: Row, column: str) -> Any:
    """A name that the row lacks is tried as a path, such as `subject.reference` or `content.0.title`."""
    if (key := key_of(row, column)) is not None:
        return row[key]
    for start, rest in _cuts(column):
        if (key := key_of(row, start)) is not None:
            return _inside(row[key], rest)
    return None


def _inside(cell: Any, path: str) -> Any:
    """A number picks one item of a list, from 0. Any other step is taken in all of its items."""
    if isinstance(cell, Mapping):
        return cell_of(cell, path)
    if not isinstance(cell, list | tuple):
        return None
    step, _, rest = path.partition(".")
    if step.isdecimal():
        item = cell[int(step)] if int(step) < len(cell) else None
        return _inside(item, rest) if rest else item
    found = (_inside(item, path) for item in cell)
    return [each for value in found for each in (value if isinstance(value, list) else [value]) if each is not None]


def text_of(row: Row, column: str) -> str:
    return as_text(cell_of(row, column))


def valid(text: str, key: str) -> str:
    if not is_valid(text):
        raise UnusableRowError(
            f"`{key}` is not valid Unicode", "Set `encoding` to the file's encoding, or save the file as UTF-8."
        )
    return text


def shown(text: str, most: int = 40) -> str:
    """Quoted for a message: short, and with no control characters."""
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def listed(texts: Iterable[str], limit: int = 12, most: int = 40) -> str:
    texts = list(texts)
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(shown(text, most) for text in texts[:limit]) + rest
