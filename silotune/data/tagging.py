"""From a record's spans of characters to a tag for each of its tokens."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from silotune.data.record import UNTAGGED, Example, Record
from silotune.data.windows import windows

_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def tagged(
    record: Record, ids: Sequence[int], special: Sequence[int], offsets: Sequence[tuple[int, int]], max_length: int
) -> Example:
    """A word is judged by its first token, in exactly one window. One that overlaps a span is in it."""
    content, text = [at for at, flag in enumerate(special) if not flag], record.text
    tokens = np.array([_trimmed(text, *offsets[at]) for at in content], np.int32).reshape(-1, 2)
    visible = np.flatnonzero(tokens[:, 0] < tokens[:, 1])
    words, places = _words(text, tokens[visible])
    tags, firsts = np.full(len(content), UNTAGGED), visible[words]
    tags[firsts] = 0
    starts, ends = np.ascontiguousarray(places.T)
    for span in record.spans:
        inside = firsts[np.searchsorted(ends, span.start, "right") : np.searchsorted(starts, span.end)]
        tags[inside[:1]], tags[inside[1:]] = 2 * span.label + 1, 2 * span.label + 2
    parts = []
    for positions, own in windows(len(ids), content, max_length):
        judged = {content[at]: int(tags[at]) for at in own}
        own_tags = tuple(judged.get(at, UNTAGGED) for at in positions)
        parts.append(Example(record, tuple(ids[at] for at in positions), tags=own_tags))
    return replace(parts[0], more=tuple(parts[1:]), offsets=places)


def _words(text: str, tokens: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The token that begins each word, and the words' offsets. A word is a run of letters and digits, or one token."""
    firsts, places, reach = list[int](), list[list[int]](), -1
    for at, (start, end) in enumerate(tokens.tolist()):
        # A tokenizer of bytes gives several tokens for one character.
        if not (start < reach or (start == reach and _joins(text[start - 1]) and _joins(text[start]))):
            firsts.append(at)
            places.append([start, end])
        places[-1][1] = reach = max(reach, end)
    return firsts, np.array(places, np.int32).reshape(-1, 2)


def _joins(character: str) -> bool:
    """Chinese, Japanese and Thai put no space between words, so there a word can begin at any token."""
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())
