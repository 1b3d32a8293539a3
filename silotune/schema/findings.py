"""What `silotune check` finds. The figures are exact and some messages quote cells, so they stay with the files."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from silotune.schema.tasks import TaskName


class _Finding(BaseModel):
    model_config = ConfigDict(frozen=True)


class Skipped(_Finding):
    """Rows that are unusable in the same way."""

    count: int
    first: list[str]
    """The place and cause of the first few."""
    fix: str


class Spread(_Finding):
    least: int
    median: int
    p95: int
    most: int


class Cut(_Finding):
    max_length: int
    tokenizer: str | None
    """None where tokens were estimated from characters."""
    measured: int
    """Records, evenly spaced through the file, on which the figures below rest."""
    tokens: Spread
    share_of_records: float
    share_of_tokens: float
    windows: bool = False
    """Longer texts are read whole, in windows of `max_length`."""


class Units(_Finding):
    column: str
    count: int
    rows: Spread
    above_cap: int
    """Units with more rows than one step uses."""


class Joined(_Finding):
    file: str
    rows: int
    """Of that file, after `join.filter`."""
    matched: int
    unmatched: int
    """Notes with and without a row in that file."""
    unused: int
    """Its rows that match no note."""
    repeated_keys: int
    """Its keys with several rows."""
    shared_keys: int
    """Its keys that match the notes of several patients."""


class FileCheck(_Finding):
    """How one data file is read, and what is wrong with it."""

    format: Literal[1] = 1
    file: str
    rows: int
    """Rows that were parsed."""
    columns: list[str]
    sha256: str
    """Of the parsed rows, and so the same however the table was saved."""
    reading: list[str]
    """What the reader detected or passed over."""
    joined: Joined | None = None
    task: TaskName | None = None
    """None where none could be guessed, and so no row became a record."""
    settings: dict[str, Any] = {}
    """The keys of `[data]` with which the rows became records."""
    guessed: list[str] = []
    """Those of the keys that nobody gave."""
    records: int = 0
    filtered: int = 0
    skipped: list[Skipped]
    labels: dict[str, int] = {}
    """Records of each class. In a multi-label task, those that have the label."""
    characters: Spread | None = None
    cut: Cut | None = None
    duplicates: int = 0
    """Records whose text an earlier one has."""
    conflicting: int = 0
    """Of those, the ones with another label than the first."""
    units: Units | None = None
    test: "FileCheck | None" = None
    units_in_both: int | None = None
    texts_in_both: int | None = None
    warnings: list[str]
    errors: list[str]
    """What would stop a simulation. Rows that fail only under guessed keys give a warning instead."""


class JobCheck(_Finding):
    """The checks of all the data files that a job or site file names."""

    format: Literal[1] = 1
    files: dict[str, FileCheck]
    """By the table that names the file, such as `sites.north`."""

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(error for file in self.files.values() for error in file.errors))
