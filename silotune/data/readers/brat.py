"""brat's standoff format: beside each text file, a .ann file that lists its entities."""

import re
from bisect import bisect_left
from typing import Any

from silotune.data.cells import UnusableRowError, shown
from silotune.io.decoding import unix_lines

_ENTITY = re.compile(r"T\S*\t(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)\t(.*)")


def brat_spans(text: str, annotations: str) -> list[dict[str, Any]]:
    """Offsets into `unix_lines(text)`. Each part of a discontinuous entity is a span, and relations are passed over.

    Tools differ in whether they count a byte order mark and a carriage return, and copying a file can add or remove
    either. Each entity quotes its text, which shows how it was counted.
    """
    entities = []
    for line in unix_lines(annotations).split("\n"):
        if match := _ENTITY.fullmatch(line):
            entities.append((match[1], [tuple(map(int, part.split())) for part in match[2].split(";")], match[3]))
        elif line.startswith("T"):
            raise UnusableRowError(f"its .ann file has the line {shown(line)}", "Save it from brat again.")
    clean, best = unix_lines(text), None
    for counted in (mark + body for body in (clean, text, clean.replace("\n", "\r\n")) for mark in ("", "\ufeff")):
        wrong = [quoted for _, parts, quoted in entities if _words(*(counted[a:z] for a, z in parts)) != _words(quoted)]
        if not wrong:
            extra = [match.start() for match in re.finditer("^\ufeff|\r(?=\n)", counted)]
            return [
                {"start": start - bisect_left(extra, start), "end": end - bisect_left(extra, end), "label": label}
                for label, parts, _ in entities
                for start, end in parts
            ]
        best = min(best or wrong, wrong, key=len)
    raise UnusableRowError(
        f"its .ann file has {shown((best or [''])[0])} where the text does not",
        "The text has changed since it was labelled. Export both again.",
    )


def _words(*texts: str) -> list[str]:
    return " ".join(texts).split()
