"""JSON and JSON Lines, told apart by their content."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Set
from itertools import islice
from typing import Any

from silotune.data.cells import fold, listed
from silotune.data.chat import is_conversation
from silotune.data.readers.parsed import Fault, Parsed
from silotune.errors import InputError

_SPACE = re.compile(r"\s*")
# Under other keys, several lists of objects are taken as conversations keyed by id.
_SPLITS = frozenset({"train", "test", "validation", "dev"})


class _Repeating(dict[str, Any]):
    """An object that holds a key twice. A plain dict would lose the first value, which may be a whole row."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    return plain if len(plain) == len(pairs) else _Repeating(pairs)


def _integer(digits: str) -> int | str:
    """Python refuses to convert thousands of digits, and one such cell must not spoil the whole file."""
    return int(digits) if len(digits) < 600 else digits


# Not strict: people paste tabs and line breaks into strings, and the meaning is clear.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer, strict=False)


def parse_json(text: str, source: str, expected: Set[str], *, by_line: bool) -> Parsed:
    """`by_line` says that the file claims to be JSON Lines. `expected` holds the folded names of wanted columns."""
    lines = text.split("\n")
    first = list(islice(filter(str.strip, lines), 20))
    if (by_line or len(first) > 1) and any(map(_is_whole_row, first[:1])):
        return _from_lines(lines)
    try:
        documents = _documents(text)
    except (ValueError, RecursionError) as error:
        # JSON Lines under another name, whose first line is the broken one.
        if by_line or 2 * sum(map(_is_whole_row, first)) >= len(first):
            return _from_lines(lines)
        where = f", line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{source}{where}: not valid JSON ({_reason(error)}). Correct it, or export again.") from None
    if len(documents) == 1 and isinstance(documents[0], dict):
        return _from_object(documents[0], source, expected)
    return _collect(enumerate(documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents, 1))


def _is_whole_row(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(_DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        ahead = error.doc[error.pos : error.pos + 2]
        if ahead.startswith(("//", "/*", "#")):
            return "JSON has no comments"
        if ahead.startswith("'"):
            return "JSON needs double quotes"
        if ahead.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
            return "a comma follows the last item"
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "nested too deeply"


def _documents(text: str) -> list[Any]:
    """All the values in the text: `jq` writes indented objects one after another."""
    documents = []
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        document, position = _DECODER.raw_decode(text, space.end())
        documents.append(document)
    return documents


def _from_lines(lines: list[str]) -> Parsed:
    def value(number: int, line: str) -> Any:
        try:
            return _DECODER.decode(line.strip().lstrip("\ufeff").removesuffix(","))
        except (ValueError, RecursionError) as error:
            return Fault(number, f"not valid JSON ({_reason(error)})", "Write one whole object on each line.")

    return _collect(((number, value(number, line)) for number, line in enumerate(lines, 1) if line.strip()), "line")


def _from_object(document: dict[str, Any], source: str, expected: Set[str]) -> Parsed:
    pairs = document.pairs if isinstance(document, _Repeating) else list(document.items())
    if any(fold(key) in expected for key in document):
        return _collect(enumerate(_transposed(document) or [document], 1))
    tables = [(key, value) for key, value in pairs if isinstance(value, list) and _holds_objects(value)]
    names = [key for key, _ in tables]
    if not _has_rows([value for _, value in pairs], expected):
        if len(tables) == 1:
            parsed = _collect(enumerate(tables[0][1], 1))
            parsed.notes.append(f"The rows are those under {listed(names)}.")
            if others := [key for key, _ in pairs if key not in names]:
                parsed.notes.append(f"Keys that were not read: {listed(others)}.")
            return parsed
        if tables and (len(tables) < len(pairs) or not _SPLITS.isdisjoint(names) or len(set(names)) == 1):
            raise InputError(f"{source} holds several tables: {listed(names)}. Save each in a file of its own.")
    return _collect(enumerate((_keyed(key, value, expected) for key, value in pairs), 1))


def _has_rows(values: list[Any], expected: Set[str]) -> bool:
    """Whether these are rows keyed by id, so that one of another shape must not pass for the table.

    A single object with a wanted name may be the file's metadata.
    """
    wanted = expected - {"id", "key"}
    rows = sum(isinstance(value, dict) and not wanted.isdisjoint(map(fold, value)) for value in values)
    return rows > 1 or ("value" in expected and any(map(is_conversation, values)))


def _holds_objects(values: list[Any]) -> bool:
    return any(isinstance(value, dict) for value in values)


def _keyed(key: str, value: Any, expected: Set[str]) -> dict[str, Any]:
    """Each row decides for itself where its key goes, or one that has an `id` would take the unit from all others."""
    if isinstance(value, _Repeating):
        return value
    row = value if isinstance(value, dict) else {"value": value}
    return {"id": key} | ({"key": key} if "id" in row or "key" in expected else {}) | row


def _transposed(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of an object of columns, as pandas and `datasets` write it; none if the object is something else."""
    columns = list(document.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[key] for name, column in document.items()} for key in columns[0]]
    same_length = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if same_length and not all(map(_holds_objects, columns)):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return []


def _collect(values: Iterable[tuple[int, Any]], place_name: str = "row") -> Parsed:
    parsed = Parsed(place_name=place_name)
    for place, value in values:
        if isinstance(value, Fault):
            parsed.malformed.append(value)
        elif isinstance(value, _Repeating):
            repeated = [key for key, count in Counter(key for key, _ in value.pairs).items() if count > 1]
            parsed.malformed.append(Fault(place, f"the key {listed(repeated)} occurs twice", "Keep one of them."))
        elif isinstance(value, dict | str):
            parsed.add(place, value if isinstance(value, dict) else {"text": value})
        elif is_conversation(value):
            parsed.add(place, {"messages": value})
        else:
            parsed.malformed.append(Fault(place, "the row is not an object", 'Write it as {"column": value, ...}.'))
    parsed.columns = list({key: None for row in parsed.rows for key in row})
    return parsed
