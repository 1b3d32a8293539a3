"""What a model says of one input."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entity:
    start: int
    end: int
    """Offsets in characters, as in `text[start:end]`."""
    label: str
    text: str
    probability: float
    """The mean over its words of the chance that the word has this label."""


@dataclass(frozen=True)
class Prediction:
    """The model's answer for one text. Only the fields that suit the task are set."""

    row: int
    """Position of the input, from 1."""
    labels: tuple[str, ...] = ()
    """Classification: the one label. Multi-label: all that reach their threshold, or else are likelier than not."""
    probabilities: dict[str, float] = field(default_factory=dict)
    text: str | None = None
    """Generation: the answer."""
    stopped: bool | None = None
    """Generation: whether the answer ended by itself, within `max_new_tokens`."""
    value: float | None = None
    """Regression: the number, within the job's range."""
    entities: tuple[Entity, ...] | None = None
    redacted: str | None = None
    """Entities: the input, with `[LABEL]` in place of each one that was found. A model misses some."""
    kept: dict[str, str] = field(default_factory=dict)
    """The input's cells in the columns that `keep` names."""
