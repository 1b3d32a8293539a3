"""What a row of a data file becomes: first a record, then an example."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Record:
    row: int
    """Position in the table, from 0."""
    unit: str
    """Rows with the same unit are protected together."""
    text: str = ""
    pair: str | None = None
    turns: tuple[Turn, ...] = ()
    """Generation: the conversation. Empty for plain text."""
    label: int | None = None
    """Classification: position in the job's labels."""
    flags: tuple[int, ...] = ()
    """Multi-label: for each of the job's labels 1, 0, or `UNSUPERVISED`."""
    group: str | None = None
    """For scores by group."""


UNSUPERVISED = -1


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A record in tokens. Compared by identity, so that it is quick to look up."""

    record: Record
    ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()
    """Segment ids, where the tokenizer gives any that are not zero."""
    targets: tuple[int, ...] = ()
    """Generation: ascending positions in `ids` of the tokens that carry loss. Never position 0."""
