"""Guessing the task and its columns from a file. For whoever holds the file: a site never guesses."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from silotune.data import advice
from silotune.data.cells import UnusableRowError, fold, listed, text_of
from silotune.data.inspect.profile import Profile
from silotune.data.readers.conll import CONLL
from silotune.data.readers.table import ONE_ROW_A_LINE, Table, read_table
from silotune.data.records import to_records
from silotune.data.rules import rules_of
from silotune.data.template import named_columns
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.io.mistakes import describe
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName, Traits, traits_of

_TEXTS = ("text", "note", "notes", "notetext", "clinicalnote", "report", "narrative", "sentence", "content", "body")
_LABELS = ("label", "goldlabel", "outcome", "class", "target", "triage", "finaldecision", "decision", "diagnosis", "y")
_WEAK_LABELS = ("category", "sentiment", "result", "status", "priority", "folder")
_CODES = ("codes", "labels", "icd", "icdcodes", "icd9codes", "icd10codes", "icd9", "icd10", "diagnoses", "tags")
_VALUES = ("score", "value", "similarity", "rating")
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


def settings_of(keys: Mapping[str, Any] | None) -> Columns:
    try:
        return Columns.model_validate(dict(keys or {})).over(Columns())
    except ValidationError as error:
        raise InputError(describe(error)) from None


def open_table(source: str, given: Columns) -> tuple[Table, Columns]:
    """The table, and the settings that read it. With no column named, a table in a .txt file would pass for lines."""
    table = read_table(source, given)
    if ONE_ROW_A_LINE not in table.notes or given.file_format or given.text:
        return table, given
    delimited = Columns(file_format="csv").over(given)
    with suppress(InputError):
        other = read_table(source, delimited)
        tabbed = all("\t" in row["text"].strip() for row in table.rows[:100])
        headed = all(len(name.split()) <= 3 and not name.startswith("column_") for name in other.columns)
        regular = other.rows and 10 * len(other.malformed) <= len(other.rows)
        if len(other.columns) > 1 and regular and (tabbed or headed):
            return other, delimited
    return table, given


def guess(table: Table, found: Sequence[Profile], given: Columns, task: TaskName | None = None) -> Guess:
    """Raises `NoGuessError` if no column can be what the task needs. The unit is left to the caller."""
    if not table.rows:
        raise InputError(advice.summarise(table, table.malformed) if table.malformed else advice.no_rows(table))
    taken = {fold(name) for name in named_columns(given)}
    # A template cannot name a column with a brace in its name.
    free = [each for each in found if each.values and fold(each.name) not in taken and not set(each.name) & set("{}")]
    free = [each for each in free if not each.is_identifier and is_valid(each.name)]
    task = task or _task_of(given) or _likely_task(free, given)
    keys = _for_generation(free, given) if traits_of(task).generates else _for_a_head(free, given, traits_of(task))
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


def label_counts(table: Table, guessed: Guess) -> Counter[str]:
    """The labels that the cells name, after the rules, each in its commonest spelling."""
    columns, traits = guessed.columns, traits_of(guessed.task)
    if traits.per_token or (traits.independent and columns.codes):
        records = to_records(table, columns, guessed.task, [], strict=False).records
        return merge_spellings(Counter(name for record in records for name in record.ignored))
    if not traits.exclusive:
        return Counter()
    rules, spellings = rules_of(columns), Counter[str]()
    for row in table.rows:
        with suppress(UnusableRowError, RecursionError):
            if rules.passes(row):
                spellings[text_of(rules.mapped(row), columns.label or "label")] += 1
    return merge_spellings(spellings)


def merge_spellings(spellings: Counter[str]) -> Counter[str]:
    usual: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for value, count in spellings.most_common():
        if value and is_valid(value):
            counts[usual.setdefault(fold(value), fold(value) if _is_whole(value) else value)] += count
    return counts


def in_order(labels: Counter[str]) -> list[str]:
    return sorted(labels, key=lambda label: (0, float(label), label) if _is_whole(label) else (1, 0, fold(label)))


def _is_whole(value: str) -> bool:
    return fold(value).removeprefix("-").isdecimal()


def _task_of(given: Columns) -> TaskName | None:
    if given.prompt or given.response or given.messages:
        return "generation"
    if given.spans:
        return "entities"
    return (
        "multi-label" if given.labels or given.codes else "classification" if given.label or given.text_pair else None
    )


def _likely_task(free: Sequence[Profile], given: Columns) -> TaskName:
    if not given.text and any(each.is_chat for each in free):
        return "generation"
    if _spans(free):
        return "entities"
    if _named(free, _CODES + _LABELS, lambda each: each.is_list):
        return "multi-label"
    if _named(free, _LABELS + _VALUES, _is_measured):
        return "regression"
    if _named(free, _LABELS, _may_be_label):
        return "classification"
    answer = _named(free, _RESPONSES)
    if answer and not given.text and _named(free, _PROMPTS):
        keys = {each.key for each in free}
        return "generation" if not answer.is_class or keys & {"prompt", "instruction"} else "classification"
    if len(_flags(free)) > 1:
        return "multi-label"
    return "classification" if _label(free) else "generation"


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
        keys["labels"] = [each.name for each in flags], "these columns hold only yes or no"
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
    return named or (None if _flags(free) else _named(free, _CODES) or next((e for e in free if e.is_list), None))


def _number(free: Sequence[Profile]) -> Profile | None:
    numbers = [each for each in free if each.is_number]
    return _named(numbers, _LABELS + _VALUES) or next(reversed(numbers), None)


def _is_measured(column: Profile) -> bool:
    """Whole numbers could be classes, and a number for a diagnosis is a code."""
    fractions = any(not _is_whole(value) for value in column.values)
    return column.is_number and fractions and len(column.values) > 10 and column.key != "diagnosis"


def _classes(free: Sequence[Profile]) -> list[Profile]:
    """The only column of words is the text, however few its values."""
    worded = [each for each in free if each.has_words]
    classes = [each for each in free if each.is_class and each.key not in _ABOUT_THE_PATIENT + _TEXTS]
    return [each for each in classes if worded and worded != [each]]


def _may_be_label(column: Profile) -> bool:
    return column.is_class or (column.key == "label" and not column.is_prose)


def _flags(free: Sequence[Profile]) -> list[Profile]:
    return [each for each in free if each.is_flag and each.key not in _ABOUT_THE_PATIENT]


def _named(
    free: Sequence[Profile], names: Sequence[str], suits: Callable[[Profile], bool] = lambda _: True
) -> Profile | None:
    return next((each for name in names for each in free if each.key == name and suits(each)), None)


def _slot(column: Profile, reason: str) -> tuple[str, str]:
    return f"{{{column.name}}}", reason
