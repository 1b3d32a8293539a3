"""Guessing the task and its columns from a file. For whoever holds the file: a site never guesses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from silotune.data import advice
from silotune.data.cells import listed, loose
from silotune.data.inspect.identifying import DATE, names_amounts, names_classes
from silotune.data.inspect.profile import Profile
from silotune.data.readers import fhir
from silotune.data.readers.conll import CONLL
from silotune.data.readers.join import JOINED, is_joined
from silotune.data.readers.table import Table
from silotune.data.template import named_columns
from silotune.data.words import yes_or_no
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName, Traits, traits_of
from silotune.tasks.multi_label import FLAG_VALUES

_TEXTS = ("text", "note", "notes", "notetext", "clinicalnote", "report", "narrative", "sentence", "content", "body")
_LABELS = ("label", "goldlabel", "outcome", "class", "target", "triage", "finaldecision", "decision", "diagnosis", "y")
_WEAK_LABELS = ("category", "sentiment", "result", "status", "priority", "folder")
_CODES = (
    "codes",
    "labels",
    "icd",
    "icdcodes",
    "icd9codes",
    "icd10codes",
    "icd9",
    "icd10",
    "diagnoses",
    "tags",
    "code",
    "icdcode",
)
_VALUES = ("score", "value", "similarity", "rating", "lengthofstay", "los", "losdays", "days", "duration", "cost")
_SOURCES = ("dialogue", "dialog", "conversation", "transcript", "findings")
_WRITTEN_UP = ("note", "notetext", "clinicalnote", "sectiontext", "summary", "impression", "report")
_CONCEPTS = ("cohortdefinitionid", "conditionconceptid")
_OMOP_NOTE = frozenset({"noteid", "personid", "notetext"})
_PROMPTS = ("prompt", "question", "query", "instruction", "input")
_RESPONSES = ("response", "output", "completion", "answer", "longanswer", "summary")
_PAIRS = (("text", "textpair"), ("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"))
_ABOUT_THE_PATIENT = ("sex", "gender", "age", "race", "ethnicity", "site", "hospital", "ward", "split", "year", "file")


class NoGuessError(InputError):
    """The file was read, but none of its columns suits a key that the task needs."""


@dataclass(frozen=True)
class Guess:
    task: TaskName
    columns: Columns
    """The keys that were given, and those that were guessed."""
    reasons: dict[str, str]
    """For each key that was guessed, why."""


def guess(table: Table, found: Sequence[Profile], given: Columns, task: TaskName | None = None) -> Guess:
    """Raises `NoGuessError` if no column can be what the task needs. The unit is left to the caller."""
    if not table.rows:
        raise InputError(advice.summarise(table, table.malformed) if table.malformed else advice.no_rows(table))
    taken = {loose(name) for name in named_columns(given)}
    # A template cannot name a column with a brace in its name.
    free = [each for each in found if each.values and loose(each.name) not in taken and not set(each.name) & set("{}")]
    free = [each for each in worth_reading(table, free) if not each.is_identifier and is_valid(each.name)]
    known = _known_outcome(table, found) if not _task_of(given) else {}
    if known and task in (None, outcome_task := _task_of(Columns(**{key: each[0] for key, each in known.items()}))):
        task, keys = outcome_task, ({} if given.text else _text(free, _TEXTS)) | known
    else:
        task = task or _task_of(given) or _likely_task(free, given)
        keys = _for_generation(free, given) if traits_of(task).generates else _for_a_head(free, given, traits_of(task))
    assert task is not None
    if CONLL in table.notes and not given.file_format:
        keys["file_format"] = "conll", "each line holds a word and its tag"
    columns = Columns(**{key: value for key, (value, _) in keys.items()}).over(given)
    if missing := _missing(columns, task):
        example = {"label": "COLUMN", "spans": "COLUMN", "labels": '["COLUMN"]'}.get(missing, "{COLUMN}")
        raise NoGuessError(
            f"{table.source}: cannot tell which column holds the {missing}. Its columns are "
            f"{listed(each.name for each in found)}. Name it, as in --set '{missing}={example}'."
        )
    return Guess(task, columns, {key: reason for key, (_, reason) in keys.items()})


def worth_reading(table: Table, free: Sequence[Profile]) -> list[Profile]:
    """The fields of a FHIR resource or an OMOP note describe the document, and none is an outcome. Where outcomes are
    joined, they are in that file."""
    if fhir.FHIR in table.notes:
        notes = [each for each in free if each.name == "text" and not each.is_structured]
        own = notes or [each for each in free if each.words >= 8 and each.is_prose and each.key != "div"]
        if not own:
            raise NoGuessError(
                f"{table.source} holds no notes. Give the export's folder, or its DocumentReference or "
                "DiagnosticReport file."
            )
    elif {each.key for each in free} >= _OMOP_NOTE:
        own = [each for each in free if each.key == "notetext" or not _is_omops(each.key)]
    else:
        own = list(free)
    if not table.joined:
        return own
    texts = [each for each in own if not is_joined(each.name) and (each.is_prose or each.key in _TEXTS)]
    return texts + [each for each in free if each.name.startswith(f"{JOINED}.")]


def _is_omops(key: str) -> bool:
    return key.startswith("note") or key.endswith("id")


def _known_outcome(table: Table, found: Sequence[Profile]) -> dict[str, tuple[Any, str]]:
    """For a joined file of Conditions, of OMOP's concepts, or of nothing but the patients who are cases."""
    if not table.joined:
        return {}
    theirs = [each for each in found if is_joined(each.name)]
    if any(each.name == f"{JOINED}.resourceType" for each in theirs):
        return {"codes": (f"{JOINED}.{fhir.CODES}", "these are the codes of the joined Conditions")}
    if concepts := _named(theirs, _CONCEPTS, lambda each: len(each.values) > 1):
        return {"codes": (concepts.name, "a patient can have several of these")}
    dated = (each.is_identifier or all(map(DATE.match, each.values)) for each in theirs if each.name != JOINED)
    if table.joined.unmatched and all(dated):
        return {"label": (JOINED, "the joined file has no outcome, so those who are in it count as the cases")}
    return {}


def _task_of(given: Columns) -> TaskName | None:
    if given.prompt or given.response or given.messages:
        return "generation"
    if given.spans:
        return "entities"
    return (
        "multi-label" if given.labels or given.codes else "classification" if given.label or given.text_pair else None
    )


def passed_over(found: Sequence[Profile]) -> list[str]:
    """The columns that could be the label, and were not guessed to be, since their values could be names or ids."""
    unsure = [each for each in found if not each.is_personal and each.key not in _ABOUT_THE_PATIENT + _TEXTS]
    return [each.name for each in unsure if (each.is_class and not each.may_label) or each.is_measured]


def has_label(found: Sequence[Profile]) -> bool:
    return any(names_classes(each.name) and (each.is_class or each.is_list) for each in found)


def _likely_task(free: Sequence[Profile], given: Columns) -> TaskName:
    if not given.text and any(each.is_chat for each in free):
        return "generation"
    if _spans(free):
        return "entities"
    if not given.text and _write_up(free) and not _named(free, _LABELS, _may_be_label):
        return "generation"
    if _named(free, _CODES + _LABELS, lambda each: each.is_list):
        return "multi-label"
    if _named(free, _LABELS, lambda each: each.is_measured):
        return "regression"
    if _named(free, _LABELS, _may_be_label):
        return "classification"
    if _named(free, _VALUES, lambda each: each.is_measured):
        return "regression"
    answer = _named(free, _RESPONSES)
    if answer and not given.text and _named(free, _PROMPTS) and not any(is_joined(each.name) for each in free):
        keys = {each.key for each in free}
        return "generation" if not answer.is_class or keys & {"prompt", "instruction"} else "classification"
    if len(_flags(free)) > 1:
        return "multi-label"
    if (label := _label(free)) and not label.is_list:
        return "classification"
    if any(each.is_list and each.may_label for each in free):
        return "multi-label"
    return "regression" if any(map(_is_amount, _numbers(free))) else "generation"


def _missing(columns: Columns, task: TaskName) -> str | None:
    traits = traits_of(task)
    if traits.generates:
        if columns.prompt or columns.response:
            return "prompt" if not columns.prompt else None if columns.response else "response"
        return None if columns.messages or columns.text else "text"
    return "text" if not columns.text else None if columns.maps(task) else traits.targets[0]


def _for_a_head(free: Sequence[Profile], given: Columns, traits: Traits) -> dict[str, tuple[Any, str]]:
    keys: dict[str, tuple[Any, str]] = {}
    if any(getattr(given, key) for key in traits.targets):
        pass
    elif traits.per_token and (spans := _spans(free)):
        keys["spans"], free = (spans.name, "it lists spans"), [each for each in free if each is not spans]
    elif traits.numeric and (number := _number(free)):
        keys["label"] = number.name, "it holds numbers"
    elif traits.independent and (codes := _codes(free)):
        keys["codes"], free = (codes.name, "it lists codes"), [each for each in free if each is not codes]
    elif traits.independent and (flags := _flags(free)):
        keys["labels"] = {each.name.removeprefix(f"{JOINED}."): each.name for each in flags}, "they hold yes or no"
        if foreign := {each.name: _as_flags(each) for each in flags if not each.values.keys() <= FLAG_VALUES}:
            keys["map"] = foreign | given.map, "these columns say yes and no in another way"
        free = [each for each in free if each not in flags]
    elif traits.exclusive and (label := _label(free)):
        rivals = [each.name for each in _classes(free) if each is not label]
        few = "it has only a few values" + (f", but so has {listed(rivals, 5)}" if rivals else "")
        keys["label"] = label.name, "by its name" if label.key in _LABELS + _WEAK_LABELS else few
        free = [each for each in free if each is not label]
    if given.text:
        return keys
    if traits.numeric and len(prose := [each for each in free if each.is_prose]) == 2 and not given.text_pair:
        return {"text": _slot(prose[0], "the first of two texts"), "text_pair": _slot(prose[1], "the second")} | keys
    for names in () if traits.per_token else _PAIRS:
        first, second = (_named(free, [name]) for name in names)
        if first and second and not given.text_pair:
            return {"text": _slot(first, "by its name"), "text_pair": _slot(second, "by its name")} | keys
    return _text(free, _TEXTS + _PROMPTS) | keys


def _for_generation(free: Sequence[Profile], given: Columns) -> dict[str, tuple[Any, str]]:
    if given.maps("generation") or given.text:
        return {}
    half_given = given.prompt or given.response
    if not half_given and (chat := next((each for each in free if each.is_chat), None)):
        return {"messages": (chat.name, "it holds conversations")}
    if not half_given and (pair := _write_up(free)):
        return {
            "prompt": _slot(pair[0], "the other text is written from it"),
            "response": _slot(pair[1], "by its name"),
        }
    prompt, response = _named(free, _PROMPTS), _named(free, _RESPONSES)
    prose = [each for each in free if each.is_prose and each not in (prompt, response)]
    keys: dict[str, tuple[Any, str]] = {}
    if not given.prompt and prompt:
        keys["prompt"] = _slot(prompt, "by its name")
        if prompt.key == "instruction" and (context := _named(free, ["input", "context"])):
            keys["prompt"] = f"{{{prompt.name}}}\n\n{{{context.name}}}", "the layout is Alpaca's"
    elif not given.prompt and prose and (response or given.response):
        keys["prompt"] = _slot(max(prose, key=lambda each: each.words), "it has the longest texts")
    if not given.response and response:
        keys["response"] = _slot(response, "by its name")
    elif not given.response and prose and (prompt or given.prompt):
        keys["response"] = _slot(prose[-1], "the last column of sentences")
    return keys if half_given or len(keys) == 2 else _text(free, _TEXTS)


def _write_up(free: Sequence[Profile]) -> tuple[Profile, Profile] | None:
    """A dialogue and its note, or findings and their impression."""
    source, note = (_named(free, names, lambda each: each.is_prose) for names in (_SOURCES, _WRITTEN_UP))
    return (source, note) if source and note else None


def _text(free: Sequence[Profile], names: Sequence[str]) -> dict[str, tuple[Any, str]]:
    longest = max((each for each in free if each.has_words), key=lambda each: each.words, default=None)
    named = _named(free, names)
    if named and (named.is_prose or not (longest and longest.is_prose)):
        return {"text": _slot(named, "by its name")}
    return {"text": _slot(longest, "it has the longest texts")} if longest else {}


def _label(free: Sequence[Profile]) -> Profile | None:
    classes = _classes(free)
    named = _named(free, _LABELS, _may_be_label) or _named(classes, _WEAK_LABELS)
    return named or max(reversed(classes), key=lambda each: each.values.total(), default=None)


def _spans(free: Sequence[Profile]) -> Profile | None:
    return next((each for each in free if each.is_spans), None)


def _codes(free: Sequence[Profile]) -> Profile | None:
    named = _named(free, _CODES + _LABELS, lambda each: each.is_list)
    lists = (each for each in free if each.is_list and each.may_label)
    return named or (None if _flags(free) else _named(free, _CODES) or next(lists, None))


def _numbers(free: Sequence[Profile]) -> list[Profile]:
    return [each for each in free if each.is_number and not each.is_personal and each.key not in _ABOUT_THE_PATIENT]


def _is_amount(column: Profile) -> bool:
    """Whole numbers under another name may be case numbers, or dates as a spreadsheet stores them."""
    return column.is_measured and (names_amounts(column.name) or not all(map(str.isdecimal, column.values)))


def _number(free: Sequence[Profile]) -> Profile | None:
    numbers = [*filter(_is_amount, _numbers(free))] or _numbers(free)
    return _named(_numbers(free), _LABELS + _VALUES) or next(reversed(numbers), None)


def _as_flags(column: Profile) -> dict[str, str]:
    return {value: yes_or_no(value) or value for value in sorted(column.values)}


def _classes(free: Sequence[Profile]) -> list[Profile]:
    """The only column of words is the text, however few its values."""
    worded = [each for each in free if each.has_words]
    classes = [
        each for each in free if each.is_class and each.may_label and each.key not in _ABOUT_THE_PATIENT + _TEXTS
    ]
    return [each for each in classes if worded and worded != [each]]


def _may_be_label(column: Profile) -> bool:
    return column.is_class or (column.key == "label" and not (column.is_prose or column.is_structured))


def _flags(free: Sequence[Profile]) -> list[Profile]:
    return [each for each in free if each.is_flag and each.key not in _ABOUT_THE_PATIENT]


def _named(
    free: Sequence[Profile], names: Sequence[str], suits: Callable[[Profile], bool] = lambda _: True
) -> Profile | None:
    return next((each for name in names for each in free if each.key == name and suits(each)), None)


def _slot(column: Profile, reason: str) -> tuple[str, str]:
    return f"{{{column.name}}}", reason
