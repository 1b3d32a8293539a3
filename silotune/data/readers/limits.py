"""How much the reader takes. Below these limits, time and memory grow in step with the file."""

from dataclasses import dataclass
from typing import Any, Protocol

from silotune.data.cells import UnusableRowError
from silotune.errors import InputError

MAX_COLUMNS = 20_000
MAX_RECORD_CHARACTERS = 5_000_000
MAX_NESTING = 32

_CHUNK = 2**24


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Limits:
    """On a file as a whole. The limits on one row make only that row unusable, and so hold everywhere."""

    size: float = 2e9
    """Bytes, once unpacked."""
    rows: float = 20_000_000
    """In a text file, lines."""

    def check(self, source: str, *, size: int = 0, rows: int = 0) -> None:
        fix = "Export fewer rows or columns, or deal the patients to several files."
        if size > self.size:
            raise InputError(f"{source} holds more than the limit of {self.size / 1e6:,g} MB, once unpacked. {fix}")
        if rows > self.rows:
            raise InputError(f"{source} has more than the limit of {self.rows:,.0f} rows or lines. {fix}")

    def read(self, stream: _Readable, source: str) -> bytes:
        """All of a stream whose length is not known beforehand, such as a pipe or a gzip file."""
        chunks, size = [], 0
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            self.check(source, size=size)
            chunks.append(chunk)
        return b"".join(chunks)


LIMITS = Limits()
UNLIMITED = Limits(float("inf"), float("inf"))
"""For a site, where one more patient must not turn an answer into a failure."""


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns, above the limit of {MAX_COLUMNS:,}. "
            "Check that each row is on a line of its own, or export fewer columns."
        )


def check_length(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UnusableRowError(
            f"the record has {characters:,} characters, above the limit of {MAX_RECORD_CHARACTERS:,}",
            "Shorten it, or split it into several rows.",
        )


def check_nesting(cell: Any) -> None:
    """Level by level, so that the outcome does not depend on how much stack is left."""
    level = [cell]
    for _ in range(MAX_NESTING + 1):
        holders = [item for item in level if isinstance(item, list | tuple | dict)]
        if not holders:
            return
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    raise UnusableRowError(f"a cell is nested too deeply, past the limit of {MAX_NESTING} levels", "Flatten it.")
