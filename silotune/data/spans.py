"""A cell that lists an entity's spans of characters."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from silotune.data.cells import UnusableRowError, as_text, fold, shown, valid
from silotune.data.readers.limits import check_nesting
from silotune.data.record import Span

_SHAPE = 'Write a list such as [{"start": 0, "end": 4, "label": "Name"}] or [[0, 4, "Name"]].'
_MOST_QUOTATIONS = 1000
_KEYS = (("start", "start_offset", "begin"), ("end", "end_offset"), ("label", "type", "entity_group"))


def spans_in(cell: Any, text: str) -> list[tuple[int, int, str]]:
    """Each with its label, and without the space at its ends."""
    in_a_table = isinstance(cell, str)
    if in_a_table:
        try:
            cell = json.loads(cell) if cell.strip() else []
        except ValueError:
            raise UnusableRowError("the spans are not valid JSON", _SHAPE) from None
    if cell is not None and not isinstance(cell, list | tuple):
        raise UnusableRowError("the spans are not a list", _SHAPE)
    check_nesting(cell)
    if sum(map(is_quotation, cell or ())) > _MOST_QUOTATIONS:
        raise UnusableRowError(f"more than {_MOST_QUOTATIONS:,} spans have no offsets", _SHAPE)
    spans = [span for item in cell or () for each in _placed(item, text) if (span := _span(each, text))]
    # Reading a table turns each line ending into one character, also inside a cell.
    first_break = text.find("\n") if in_a_table else -1
    if first_break >= 0 and any(first_break < at and _is_inside_a_word(text, at) for span in spans for at in span[:2]):
        raise UnusableRowError(
            "a span after a line break starts or ends inside a word",
            "Count a line ending as one character, or export the notes as JSON Lines, which keeps them as they are.",
        )
    return spans


def without_overlaps(spans: Iterable[Span]) -> tuple[Span, ...]:
    """In order. A token has one tag, so of spans that overlap the longest is kept."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        at = bisect_left(kept, span)
        if all(other.end <= span.start or span.end <= other.start for other in kept[max(0, at - 1) : at + 1]):
            kept.insert(at, span)
    return tuple(kept)


def is_quotation(item: Any) -> bool:
    """Whether a span is given by its words alone, as in {"text": "John Smith", "label": "Name"}."""
    if not (isinstance(item, dict) and isinstance(item.get("text"), str)):
        return False
    return [any(key in item for key in keys) for keys in _KEYS] == [False, False, True]


def _is_inside_a_word(text: str, at: int) -> bool:
    pair = text[at - 1 : at + 1]
    return len(pair) == 2 and pair.isascii() and (pair.isalpha() or pair.isdigit())


def _placed(item: Any, text: str) -> list[Any]:
    """A quotation marks every place at which its words stand by themselves."""
    if not is_quotation(item):
        return [item]
    words = item["text"].strip()
    found = re.finditer(rf"(?<![0-9A-Za-z]){re.escape(words)}(?![0-9A-Za-z])", text) if words else ()
    if not (placed := [item | {"start": each.start(), "end": each.end()} for each in found]):
        raise UnusableRowError(f"the span {shown(words)} is not in the text", "Quote it exactly, or give its offsets.")
    return placed


def _span(item: Any, text: str) -> tuple[int, int, str] | None:
    quoted = None
    if isinstance(item, dict):
        quoted, item = item.get("text"), [next((item[key] for key in keys if key in item), None) for keys in _KEYS]
    if not isinstance(item, list | tuple) or len(item) != 3 or not (label := as_text(item[2])):
        raise UnusableRowError("a span lacks its start, end or label", _SHAPE)
    start, end = (int(place) if place.isdecimal() and len(place) < 10 else -1 for place in map(as_text, item[:2]))
    if not 0 <= start < end <= len(text):
        raise UnusableRowError(
            f"the span from {shown(as_text(item[0]))} to {shown(as_text(item[1]))} is not within the text",
            "Count characters from 0, and end a span just after its last one.",
        )
    covered = text[start:end]
    if isinstance(quoted, str) and fold(quoted) != fold(covered):
        raise UnusableRowError(
            f"a span covers {shown(covered)}, and not its own {shown(quoted)}",
            "The text has changed since it was labelled, or the offsets count bytes. Export both again.",
        )
    start += len(covered) - len(covered.lstrip())
    return (start, start + len(covered.strip()), valid(label, "spans")) if covered.strip() else None
