"""Rows of cells under a header, as delimited files and workbooks hold them, to rows by column name."""

from collections import Counter
from collections.abc import Iterable, Sequence

from silotune.data.cells import fold
from silotune.data.readers.limits import check_width
from silotune.data.readers.parsed import Parsed


def named_width(header: Sequence[str]) -> int:
    """A delimiter at the end of the header row opens a column that rows are free to leave out."""
    return max((number for number, name in enumerate(header, 1) if name.strip()), default=len(header))


def fill(parsed: Parsed, source: str, header: Sequence[str], rows: Iterable[tuple[int, list[str]]]) -> Parsed:
    """`rows` are the places and cells of those that are not blank. Unnamed columns at the end stay only if used."""
    check_width(source, len(header))
    names, title = _unique(header), [fold(name) for name in header]
    needed = used = named_width(header)
    repeats = 0
    for place, cells in rows:
        if _repeats(cells, title):
            repeats += 1
            continue
        while len(cells) > needed and not cells[-1].strip():
            cells.pop()
        used = max(used, len(cells))
        parsed.add(place, dict(zip(names, cells, strict=False)))
    parsed.columns = names[:used]
    if repeats:
        parsed.notes.append(f"Rows left out because they repeat the header: {repeats:,}.")
    return parsed


def _repeats(cells: list[str], title: list[str]) -> bool:
    """Joined exports repeat their header, and byte-order mark. With one column, the row could as well be data."""
    return (
        len(title) > 1
        and len(cells) > 1
        and fold(cells[0].lstrip("\ufeff").strip('"')) == title[0]
        and all(fold(cell) == name for cell, name in zip(cells[1:], title[1:], strict=False))
    )


def _unique(header: Sequence[str]) -> list[str]:
    """Columns that share a name are all numbered, so that none is picked silently."""
    names = [name.strip() or f"column_{number}" for number, name in enumerate(header, 1)]
    counts = Counter(names)
    taken = set(names)
    last: Counter[str] = Counter()
    for index, name in enumerate(names):
        if counts[name] > 1:
            while names[index] in taken:
                last[name] += 1
                names[index] = f"{name}_{last[name]}"
            taken.add(names[index])
    return names
