"""From a record's spans of characters to a tag for each of its tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from silotune.data.record import UNTAGGED, Example, Record
from silotune.data.windows import windows


def tagged(
    record: Record, ids: Sequence[int], special: Sequence[int], offsets: Sequence[tuple[int, int]], max_length: int
) -> Example:
    """Every token that holds a character is tagged in exactly one window. One that overlaps a span is in it."""
    content, text = [at for at, flag in enumerate(special) if not flag], record.text
    places = np.array([_trimmed(text, *offsets[at]) for at in content], np.int32).reshape(-1, 2)
    tags, visible = np.full(len(content), UNTAGGED), np.flatnonzero(places[:, 0] < places[:, 1])
    tags[visible], places = 0, places[visible]
    starts, ends = np.ascontiguousarray(places.T)
    for span in record.spans:
        inside = visible[np.searchsorted(ends, span.start, "right") : np.searchsorted(starts, span.end)]
        tags[inside[:1]], tags[inside[1:]] = 2 * span.label + 1, 2 * span.label + 2
    parts = []
    for positions, own in windows(len(ids), content, max_length):
        judged = {content[at]: int(tags[at]) for at in own}
        own_tags = tuple(judged.get(at, UNTAGGED) for at in positions)
        parts.append(Example(record, tuple(ids[at] for at in positions), tags=own_tags))
    return replace(parts[0], more=tuple(parts[1:]), offsets=places)


def word_starts(text: str, offsets: np.ndarray) -> np.ndarray:
    """The tokens that begin a word, which is a run of letters and digits or any other one token."""
    starts, reach = [], -1
    for at, (start, end) in enumerate(offsets.tolist()):
        # A tokenizer of bytes gives several tokens for one character.
        if not (start < reach or (start == reach and text[start].isalnum() and text[start - 1].isalnum())):
            starts.append(at)
        reach = max(reach, end)
    return np.array(starts, int)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())
