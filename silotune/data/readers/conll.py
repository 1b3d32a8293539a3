"""CoNLL: a word and its tag on each line, and a blank line after each sentence."""

import hashlib
import re
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from typing import Any

from silotune.data.cells import shown
from silotune.data.readers.parsed import Fault, Parsed

CONLL = "It is CoNLL, and each sentence is one row."
DOCUMENT = "document"
_DOCUMENT_START = "-DOCSTART-"
_MARKED = f"The column `{DOCUMENT}` follows its {_DOCUMENT_START} lines."
_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?")
_UNNAMED = "entity"
_LINES_TRIED = 200

_Sentence = list[tuple[int, list[str]]]
"""Each line's number and cells."""


def looks_like_conll(text: str) -> bool:
    lines = text[:100_000].split("\n")
    cells = [_cells(line) for line in islice(filter(str.strip, lines[:-1] or lines), _LINES_TRIED)]
    tags = [each[-1] if len(each) > 1 else "" for each in cells if each[0] != _DOCUMENT_START]
    # A table whose last column holds the blood groups B and O has a header, or sentences in its cells.
    worded = all(" " not in each[0] for each in cells)
    return worded and "O" in tags and all(map(_TAG.fullmatch, tags))


def parse_conll(text: str, declared: bool) -> Parsed:
    """Each sentence is a row, with its words joined by spaces. The word is the first cell, and the tag the last."""
    parsed = Parsed(["text", "spans", DOCUMENT], detected=[] if declared else ["file_format"])
    parsed.notes += [CONLL, _MARKED] if _DOCUMENT_START in text else [CONLL]
    for number, document in enumerate(_documents(text), 1):
        # With the number alone, the first documents of two files would pass for one patient.
        words = "\n".join(cells[0] for sentence in document for _, cells in sentence)
        name = f"{number}-{hashlib.sha256(words.encode(errors='replace')).hexdigest()[:12]}"
        for sentence in document:
            if wrong := next((each for each in sentence if len(each[1]) < 2 or not _TAG.fullmatch(each[1][-1])), None):
                fix = "End each line with a tag such as O, B-Name or I-Name."
                parsed.malformed.append(Fault(wrong[0], f"{shown(wrong[1][-1])} is no BIO or BIOES tag", fix))
            else:
                parsed.add(sentence[0][0], _row(sentence) | {DOCUMENT: name})
    return parsed


def has_documents(notes: Collection[str]) -> bool:
    """From a table's notes."""
    return _MARKED in notes


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def _documents(text: str) -> Iterator[list[_Sentence]]:
    """A sentence before the first -DOCSTART- is a document by itself."""
    document: list[_Sentence] | None = None
    lines = ((number, _cells(line)) for number, line in enumerate(text.split("\n"), 1))
    for kind, group in groupby(lines, lambda line: line[1][0] == _DOCUMENT_START if line[1] else None):
        if kind:
            yield from [document] if document else []
            document = []
        elif kind is not None and document is not None:
            document.append(list(group))
        elif kind is not None:
            yield [list(group)]
    yield from [document] if document else []


def _row(sentence: _Sentence) -> dict[str, Any]:
    """As in the CoNLL scorer, an I that continues nothing begins an entity."""
    spans: list[dict[str, Any]] = []
    start, open_label = 0, None
    for _, (word, *_, tag) in sentence:
        place, label = tag[0], tag[2:] or _UNNAMED
        if place in "IEL" and label == open_label:
            spans[-1]["end"] = start + len(word)
        elif place != "O":
            spans.append({"start": start, "end": start + len(word), "label": label})
        start, open_label = start + len(word) + 1, label if place in "BI" else None
    return {"text": " ".join(cells[0] for _, cells in sentence), "spans": spans}
