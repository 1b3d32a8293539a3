"""Values that files commonly use for a class."""

import re

from silotune.data.cells import fold

_NO = "0 n no false f neg negative absent nein falsch non faux nee nej nei não nao ne nie нет 否 いいえ"
_YES = "1 y yes true t pos positive present ja j wahr oui vrai sí si sì sim ano tak да 是 はい"
_GRADES = frozenset(
    [
        "low",
        "medium",
        "high",
        "mild",
        "moderate",
        "severe",
        "normal",
        "abnormal",
        "benign",
        "malignant",
        "neutral",
        "unknown",
        "other",
        "maybe",
        "none",
        "routine",
        "urgent",
        "emergency",
        "stable",
        "improved",
        "worse",
        "alive",
        "dead",
    ]
)
_ANSWERS = dict.fromkeys(_NO.split(), "no") | dict.fromkeys(_YES.split(), "yes")


def yes_or_no(value: str) -> str | None:
    return _ANSWERS.get(fold(value))


def is_plain_class(value: str) -> bool:
    """Whether it is too common to say anything of anyone: an answer, a grade, a letter or a small number."""
    folded = fold(value)
    return folded in _ANSWERS or folded in _GRADES or bool(re.fullmatch(r"[a-z]|-?\d\d?", folded))
