"""What a row of a data file becomes: first a record, then an example."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    content: str


class Span(NamedTuple):
    start: int
    end: int
    label: int
    """Position in the job's labels."""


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
    codes: tuple[int, ...] = ()
    """Multi-label, in place of `flags`: the positions of the labels that it has. It lacks all the others."""
    value: float = 0.0
    spans: tuple[Span, ...] = ()
    """In order, and without overlaps."""
    ignored: tuple[str, ...] = ()
    """Its codes and kinds of entity that are not among the job's labels."""

    @property
    def answer(self) -> tuple[Any, ...]:
        """What it teaches. The newer fields count only where they are set, so that stored digests stay equal."""
        newer = self.codes, self.value, self.spans
        return self.label, self.flags, *(newer if any(newer) else ())


UNSUPERVISED = UNTAGGED = -1


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A record in tokens. Compared by identity, so that it is quick to look up."""

    record: Record
    ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()
    """Segment ids, where the tokenizer gives any that are not zero."""
    targets: tuple[int, ...] = ()
    """Generation: ascending positions in `ids` of the tokens that carry loss. Never position 0."""
    tags: tuple[int, ...] = ()
    """Entities: each token's row of the head, or `UNTAGGED` unless it begins a word that this window judges."""
    more: tuple["Example", ...] = ()
    """The further windows of a text that is read whole. All of the fields above are those of its first."""
    offsets: Any = None
    """Entities: an array with the start and end in the text of each word, over all the windows."""

    @property
    def windows(self) -> tuple["Example", ...]:
        return self, *self.more
