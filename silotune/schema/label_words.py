"""The `[label_words]` table: a prompt, and the word that stands for each label."""

import re
from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from silotune.errors import nearest
from silotune.schema.base import Strict, Value

_PART = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")
_BLANKS = ("text", "text_pair", "mask")


class LabelWords(Strict):
    """The model fills in a blank, and each label's score starts as the model's own score for a word."""

    prompt: str = Field(
        max_length=10_000,
        description="A template with `{text}` and `{mask}`, and for pairs `{text_pair}`. For a causal model it must "
        "end in `{mask}`.",
    )
    words: dict[str, Value] = Field(description="`{label = word}` for every label. Each word must be one token.")

    @model_validator(mode="after")
    def _is_well_formed(self) -> Self:
        split_prompt(self.prompt)
        labels: dict[str, str] = {}
        for label, word in self.words.items():
            if not word or word != word.strip():
                raise ValueError(
                    f"the word for {label!r} is empty, or has a space at one end. Give the bare word: a space before "
                    "{mask} in the prompt counts as the word's."
                )
            if labels.setdefault(word, label) != label:
                raise ValueError(f"{labels[word]!r} and {label!r} both have the word {word!r}. Give each its own.")
        return self

    @property
    def takes_pairs(self) -> bool:
        return "text_pair" in split_prompt(self.prompt)[1]

    def check_labels(self, labels: Sequence[str]) -> None:
        for label in self.words:
            if label not in labels:
                fix = f"Did you mean '{guess}'?" if (guess := nearest(label, labels)) else f"The labels are {labels}."
                raise ValueError(f"`label_words.words` names '{label}', which is no label. {fix}")
        for label in labels:
            if label not in self.words:
                raise ValueError(f"the label '{label}' has no word. Add one to `label_words.words`.")


def split_prompt(prompt: str) -> tuple[list[str], list[str]]:
    """The fixed text before each blank and after the last, and the blanks' names."""
    literals, blanks = [""], []
    for part in _PART.findall(prompt):
        if part in ("{{", "}}"):
            literals[-1] += part[0]
        elif part[0] not in "{}":
            literals[-1] += part
        elif part[1:-1] in _BLANKS:
            blanks.append(part[1:-1])
            literals.append("")
        else:
            raise ValueError(
                f"the prompt has {part!r}, but its only blanks are {{text}}, {{text_pair}} and {{mask}}. Name columns "
                "under [data], and write a literal brace twice."
            )
    for blank in _BLANKS:
        if (count := blanks.count(blank)) > 1 or (count == 0 and blank != "text_pair"):
            raise ValueError(
                f'the prompt has {{{blank}}} {count} times. Write it once, as in "{{text}} It was {{mask}}."'
            )
    return literals, blanks
