"""What the parser of each file format hands to the table reader."""

from dataclasses import dataclass, field
from typing import Any

from silotune.schema.findings import Joined


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a row is unusable."""

    place: int
    """The row's line, or its number in formats without lines. Both count from 1."""
    cause: str
    fix: str
    elsewhere: str | None = None
    """The file and place, where the row is in another file than the table's own."""


@dataclass
class Parsed:
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    place_name: str = "line"
    place_titles: list[str] = field(default_factory=list)
    malformed: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    detected: list[str] = field(default_factory=list)
    joined: Joined | None = None
    flat: set[str] = field(default_factory=set)

    def add(self, place: int, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.places.append(place)
