"""Names of columns, and values, that could identify someone. A job is sent to every site, so none may enter one."""

import re

from silotune.data.cells import fold
from silotune.data.words import is_plain_class

DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}([ T][\d:.+Z-]+)?")
REFERENCE = re.compile(r"(?i:urn:\S+|https?://\S+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}.*)|[A-Z][a-z]\w+[/?]\S*\d\S*")
SERIAL = re.compile(r"[^\W\d_]{1,12}[-_ #]?\d{3,}[\w-]*")
ICD = re.compile(r"[A-Z]\d\d(\.\w{1,4})?")
LEAST_HOLDERS, RARE = 2, 5

_MONTH = (
    "jan(uary?)?|feb(ruary?)?|mar(ch)?|märz|apr(il)?|ma[yi]|jun[ei]?|jul[yi]?|aug(ust)?|sep(t|tember)?|o[ck]t(ober)?"
    "|nov(ember)?|de[cz](ember)?"
)
_WITHIN = re.compile(
    rf"{DATE.pattern}|\b(19|20)\d\d([-/][01]\d|[01]\d[0-3]\d)\b|\b({_MONTH})[-. ]*\d|\d[-. ]*({_MONTH})(?![a-z])"
    r"|\w@\w|\d{3}[- ]\d{4}|^(dr|mr|mrs|ms|prof|herr|frau)[. ]|^patient\W+\d|[\n{}]",
    re.IGNORECASE,
)
# Each of these is matched against the whole words of a column's name.
_PEOPLE = re.compile(
    r"(sur|first|last|full|given|family|middle|maiden|user|vor|nach) ?name|(author|doctor|physician|provider|clinician"
    r"|practitioner|nurse|surgeon|attending|consultant|specialist|reviewer|annotator|contact|guardian|owner|user)s?"
    r"|rn|md|gp|pcp|dr|who|by|signed|staff|\w*arzt|address|street|city|town|postcode|postal|zip|zipcode|\w*phone|e?mail"
    r"|birth\w*|dob|accession|account|(birth|admit|chart)?date|datetime|\w*datum|time|timestamp"
)
_NAMES = re.compile("name|nom|nombre|nome|naam|display")
_CLASSES = re.compile(
    r"\w*label(s|ed)?|class(es|ification)?|categor\w+|(type|outcome|intent|grade|stage|risk|level|result|topic|section"
    r"|decision|condition|target|answer|finding|rating|tag|code|group|kind|flag|emotion|relation)s?|status|special[it]*y"
    r"|severity|urgency|diagnos\w+|triage|priority|sentiment|polarity|mood|stance|genre|disposition|department|dept"
    r"|service|acuity|icd\d*|dx|y|kategorie|klasse|befund|ergebnis|etiqueta|resultado"
)
_AMOUNTS = re.compile(
    r"(day|hour|minute|week|month|night|score|cost|charge|count|value|amount|rating|level|total|dose)s|length|los|stay"
    r"|duration|score|cost|count|value|amount|rating|level|total|dose|similarity|weight|bmi|ratio|index|pct|percent"
    r"|\w*dauer|\w*tage"
)
_MOST_WORDS, _MOST_CHARACTERS = 8, 80


def names_classes(name: str) -> bool:
    return _has(_CLASSES, name) and not _has(_PEOPLE, name)


def names_amounts(name: str) -> bool:
    return _has(_AMOUNTS, name)


def names_people(name: str) -> bool:
    """Or their dates and places."""
    return _has(_PEOPLE, name) or (_has(_NAMES, name) and not names_classes(name))


def is_telling(value: str) -> bool:
    """Whether it has the shape of a date, a reference, an address or free text."""
    long = len(value) > _MOST_CHARACTERS or len(value.split()) > _MOST_WORDS
    return long or bool(REFERENCE.fullmatch(value) or _WITHIN.search(value))


def may_be_published(value: str, holders: int, ids: set[str]) -> bool:
    """Of a value that so many patients have. `ids` are the folded values of the file's ids and names."""
    if is_plain_class(value):
        return True
    if is_telling(value) or (fold(value) in ids and not (fold(value).isdecimal() and len(value) < 4)):
        return False
    return holders >= (RARE if re.search(r"\s|\d{4}", value) else LEAST_HOLDERS)


def _has(pattern: re.Pattern[str], name: str) -> bool:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return any(map(pattern.fullmatch, words))
