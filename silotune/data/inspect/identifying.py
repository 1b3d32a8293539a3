"""Names of columns, and values, that could identify someone. A job is sent to every site, so none may enter one."""

import re

from silotune.data.cells import fold
from silotune.data.words import is_plain_class

DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}([ T][\d:.+Z-]+)?")
REFERENCE = re.compile(r"(?i:urn:\S+|https?://\S+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}.*)|[A-Z][a-z]\w+[/?]\S*\d\S*")
SERIAL = re.compile(r"[^\W\d_]{1,12}[-_ #]?\d{3,}[\w-]*")

ICD = re.compile(r"[A-Z]\d\d(\.\w{1,4})?")

_MONTHS = "jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz]"
_WITHIN = re.compile(
    rf"{DATE.pattern}|\b(19|20)\d\d([-/][01]\d\b|[01]\d[0-3]\d)|\b({_MONTHS})[a-z]*[-. ]+\d|\d[-. ]+({_MONTHS})"
    r"|\w@\w|\d{3}[- ]\d{3,4}|^(dr|mr|mrs|ms|prof|herr|frau)[. ]|^patient\W+\d|[\n{}]",
    re.IGNORECASE,
)
_PERSON = re.compile(r"(?:[^\W\d_][\w'-]*\.?,? ){1,3}[^\W\d_][\w'-]*\.?")
_PEOPLE = re.compile(
    "surname|(first|last|full|given|family|middle|maiden|user|vor|nach)name|author|doctor|physician|provider|clinician"
    "|practitioner|nurse|surgeon|attending|consultant|signed|reviewer|annotator|arzt|contact|guardian|address|street"
    "|city|town|postcode|postal|zip|phone|mail|birth|^dob$|accession|account|by$|(?<!up)date|datum|time(stamp)?$"
)
_NAMES = re.compile("name$|^(nom|nombre|nome|naam|display)$")
_CLASSES = re.compile(
    "label|class|categor|type|outcome|status|intent|special|severity|grade|stage|risk|level|urgen|diagnos|result|triage"
    "|priority|sentiment|topic|section|decision|disposition|condition|target|answer|department|dept|service|finding"
    "|acuity|rating|tags?$|codes?$|^icd|^dx|^y$|kategorie|klasse|befund|ergebnis|etiqueta|resultado"
)
_MOST_WORDS, _MOST_CHARACTERS = 8, 80
LEAST_HOLDERS, RARE = 2, 5


def names_classes(key: str) -> bool:
    """`key` is the letters and digits of a column's name."""
    return bool(_CLASSES.search(key)) and not _PEOPLE.search(key)


def names_people(key: str) -> bool:
    """Or their dates and places."""
    return bool(_PEOPLE.search(key) or (_NAMES.search(key) and not names_classes(key)))


def is_telling(value: str) -> bool:
    """Whether it has the shape of a date, a reference, an address or free text."""
    long = len(value) > _MOST_CHARACTERS or len(value.split()) > _MOST_WORDS
    return long or bool(REFERENCE.fullmatch(value) or _WITHIN.search(value))


def could_be_a_name(value: str) -> bool:
    """Or an id. In a script without capitals, any word could be."""
    return not is_plain_class(value) and (not value.islower() or bool(re.search(r"\d{3}", value)))


def may_be_published(value: str, holders: int, ids: set[str]) -> bool:
    """Of a value that so many patients have. `ids` are the folded values of the file's ids and names."""
    if is_plain_class(value):
        return True
    is_number = fold(value).isdecimal()
    if is_telling(value) or (fold(value) in ids and not (is_number and len(value) < 4)):
        return False
    like_a_person = _PERSON.fullmatch(value) and all(word[0].isupper() for word in value.split())
    return holders >= (RARE if like_a_person or re.search(r"\d{4}", value) else LEAST_HOLDERS)
