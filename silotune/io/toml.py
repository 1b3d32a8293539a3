"""TOML as people type and paste it, with the likely cause of each syntax error."""

import re
import tomllib
from typing import Any

from silotune.errors import InputError
from silotune.io.decoding import unfenced, unix_lines

MAX_NESTING = 32

# Strings and comments are matched first, and so kept. Their ends are optional, so that no match is ever retried.
_ODD_SPACE = re.compile(
    r'''("""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|\'\'\'(?:[^']|'(?!''))*+'{0,5}|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*'?|#[^\n]*)'''
    r"|[\u00a0\u2000-\u200b\u202f\u3000\ufeff]",
    re.DOTALL,
)
_CAUSES = {
    r"[\u2018\u2019\u201c-\u201e]": 'Text needs straight quotes: "like this".',
    r'=.*"[^"]*\\': "A path with backslashes needs single quotes, or forward slashes.",
    r"=\s*[-+]?\d+,\d": "A decimal needs a point, and a large number no commas.",
    r"=\s*(\.\d|\d+\.(\s|$))": "A decimal needs a digit on both sides of its point, as in 0.5.",
    r"=\s*(?i:true|false|yes|no)\s*(#|$)": "Write true or false, in small letters.",
    r"=\s*(#|$)": "Give the key a value, or delete the line.",
    r"=\s*\[?\s*([^\s\d\"'\[{+-]|0\d)": "Put text in double quotes.",
    r"^\s*(//|;)": "A comment starts with #.",
    r"^\s*[\w-]+\s*:": "Write key = value, with no colon.",
    r"^\s*\[[^\]\"']*\w\s+\w": "A table's name cannot hold a space. Use a dash.",
}


def parse_toml(text: str, source: str) -> dict[str, Any]:
    text = _ODD_SPACE.sub(lambda found: found[1] or " ", unfenced(unix_lines(text)))
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}. {_fix(str(error), text)}") from None
    except RecursionError:
        raise _too_deep(source) from None
    except ValueError:
        raise InputError(f"{source} holds a number with thousands of digits. Correct it.") from None
    check_depth(document, source)
    return document


def check_depth(document: dict[str, Any], source: str) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING + 1):
        inner = (item for holder in level for item in (holder.values() if isinstance(holder, dict) else holder))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise _too_deep(source)


def _too_deep(source: str) -> InputError:
    return InputError(f"{source} is nested past the limit of {MAX_NESTING} levels. Check its brackets.")


def _fix(error: str, text: str) -> str:
    if error.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return "The key or table occurs twice. Keep one."
    where = re.search(r"at line (\d+)", error)
    line = (text.split("\n")[int(where[1]) - 1] if where else text.rstrip().rpartition("\n")[2]).strip()[:200]
    causes = (fix for pattern, fix in _CAUSES.items() if re.search(pattern, line))
    return f"The line is {line!r}. {next(causes, 'Check the quotes, commas and brackets up to there.')}"
