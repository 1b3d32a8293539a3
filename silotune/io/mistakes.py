"""A failed validation in words, with the likeliest fix."""

import re
from collections.abc import Collection, Iterator
from typing import get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from silotune.errors import nearest

NAME_PATTERN = r"^[^\W_][\w.-]{0,63}$"
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
_FORMS = {
    DEVICE_PATTERN: "Write auto, cpu, cuda or cuda:N. Silotune uses one GPU at a time, so name one, as in cuda:0.",
    r"^https?://\S+$": "Write an address with no spaces, such as http://proxy:3128.",
}
_UNQUOTED = re.compile(r"\s*([-+]?[\d.,]+(e[-+]?\d+)?|true|false)\s*", re.IGNORECASE)


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        guess = nearest(key, known)
        fix = f"Did you mean '{guess}'?" if guess else f"The keys here are {', '.join(known)}."
        super().__init__(f"unknown key {key!r:.80}. {fix}")
        self.key = key


def describe(error: ValidationError, schema: type[BaseModel] | None = None) -> str:
    """The first problem; later ones often follow from it. With the file's `schema`, a stray key is shown its place."""
    first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"] if part != "[key]")
    problem = _misplaced(first, schema) or _problem(first)
    return f"`{key}`: {problem}" if key else problem


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is required. Add it."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["loc"][-1:] == ("[key]",) or error.get("ctx", {}).get("pattern") == NAME_PATTERN:
        return "a name takes up to 64 letters, digits, dots, dashes and underscores, and starts with a letter or digit."
    if error["type"] == "string_pattern_mismatch":
        fix = _FORMS.get(error["ctx"]["pattern"], "Copy the value again, whole.")
        return f"{error['input']!r:.80} has the wrong form. {fix}"
    if error["type"] == "too_long":
        return f"has {len(error['input']):,} entries, above the limit of {error['ctx']['max_length']:,}. Use fewer."
    wants_table = error["type"] in ("model_type", "dict_type")
    wanted = "should be a table" if wants_table else error["msg"].removeprefix("Input ")
    return f"{wanted}, but is {error['input']!r:.80}.{_fix(error)}"


def _fix(error: ErrorDetails) -> str:
    kind, given = error["type"], error["input"]
    if kind in ("int_type", "float_type", "bool_type") and isinstance(given, str) and _UNQUOTED.fullmatch(given):
        return " Write it without quotes."
    if kind == "int_type" and isinstance(given, float):
        return " Write a whole number, with no point or exponent."
    if kind == "string_type" and isinstance(given, int | float):
        return " Put it in quotes."
    if kind == "list_type" and isinstance(given, str):
        return ' Write a list, such as ["one", "two"].'
    if kind == "literal_error" and isinstance(given, str):
        guess = nearest(given, re.findall("'(.*?)'", error["ctx"]["expected"]))
        return f" Did you mean '{guess}'?" if guess else ""
    return ""


def _misplaced(error: ErrorDetails, schema: type[BaseModel] | None) -> str | None:
    """A key that is added at the end of a file lands in the last table."""
    cause = error.get("ctx", {}).get("error")
    if schema is None or not isinstance(cause, UnknownKeyError):
        return None
    homes = [path for path, model in _tables(schema) if cause.key in model.model_fields]
    places = [f"under [{path}]" if path else "at the top of the file, above the first [table]" for path in homes[:3]]
    return f"unknown key '{cause.key}'. It belongs {', or '.join(places)}." if places else None


def _tables(model: type[BaseModel], path: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    yield path, model
    for name, field in model.model_fields.items():
        named = ".NAME" if get_origin(field.annotation) is dict else ""
        for part in (field.annotation, *get_args(field.annotation)):
            if isinstance(part, type) and issubclass(part, BaseModel):
                yield from _tables(part, f"{path}.{name}{named}".lstrip("."))
