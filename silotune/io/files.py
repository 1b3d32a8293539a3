"""Reading and writing the files that the schemas describe."""

import csv
import io
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import BaseModel, TypeAdapter, ValidationError

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.decoding import decode
from silotune.io.mistakes import describe as describe
from silotune.io.toml import check_depth, parse_toml

Model = TypeVar("Model", bound=BaseModel)

MAX_SETTINGS_BYTES = 20_000_000

_SIGN = r"[-=+@\uff0b\uff0d\uff1d\uff20]"
_FORMULA = re.compile(rf"[\t\r]|[\s\0-\x1f\u200b\ufeff]*{_SIGN}")
# A spreadsheet that expects another separator than the comma starts new cells here, and may ignore our quotes.
_INNER_FORMULA = re.compile(rf'(?<=[;\t\r\n])(?="*{_SIGN})')


def full_path(path: str | Path, root: Path = Path()) -> Path:
    # Unlike Path.expanduser, this leaves a name such as "~notes.csv" alone instead of raising.
    return (root / os.path.expanduser(path)).absolute()  # noqa: PTH111


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(raw) > MAX_SETTINGS_BYTES:
        raise InputError(
            f"{path} is above the limit of {MAX_SETTINGS_BYTES / 1e6:g} MB for settings. Is it a data file?"
        )
    return parse_toml(decode(raw, str(path)), str(path))


def load_toml(path: Path, schema: type[Model], overrides: Iterable[str] = ()) -> Model:
    """Read a TOML file, apply `key.path=value` overrides, and validate it."""
    document = read_toml(path)
    try:
        return schema.model_validate(apply_overrides(document, overrides))
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error, schema)}") from None


def load_json(path: Path, schema: type[Model]) -> Model:
    return _parse(_read(path), path, schema)


def load_json_lines(path: Path, schema: type[Model]) -> list[Model]:
    return [_parse(line, path, schema) for line in _read(path).splitlines()]


def _parse(content: bytes, path: Path, schema: type[Model]) -> Model:
    try:
        return schema.model_validate_json(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged, or was written by a newer Silotune: {describe(error)}") from None


def save_toml(path: Path, model: BaseModel) -> None:
    write_atomically(path, tomli_w.dumps(model.model_dump(exclude_none=True, exclude_unset=True)).encode())


def save_json(path: Path, model: BaseModel) -> None:
    write_atomically(path, json_bytes(model))


def json_bytes(model: BaseModel) -> bytes:
    return model.model_dump_json(indent=2).encode() + b"\n"


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe marks it as text."""

    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return ("'" if _FORMULA.match(cell) else "") + _INNER_FORMULA.sub("'", cell)

    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path.")


def apply_overrides(document: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        _apply(document, override)
    check_depth(document, "An override")
    return document


def _apply(document: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise InputError(f"The override '{override}' is not of the form key=value, such as lora.rank=4.")
    *tables, last = key.split(".")
    for name in tables:
        if name == "validation" and isinstance(document.get(name), str):
            document[name] = {"file": document[name]}
        document = document.setdefault(name, {})
        if not isinstance(document, dict):
            raise InputError(f"Cannot set {key}, because `{name}` is not a table. Check the key.")
    if not text:
        document.pop(last, None)
        return
    try:
        document[last] = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell strips quotes, so a bare word is text.
        document[last] = text


def split_overrides(text: str) -> list[str]:
    """Overrides from one string, since Flower's run config holds no lists: `a=1; b=2`, or a JSON array."""
    if text.lstrip().startswith("["):
        try:
            return TypeAdapter(list[str]).validate_json(text)
        except ValidationError:
            raise InputError(f"Cannot read the overrides {text}. Write them as 'a=1; b=2'.") from None
    return [part for part in text.split(";") if part.strip()]
