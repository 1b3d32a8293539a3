"""A cell of chat messages, in OpenAI's or ShareGPT's layout, as turns."""

import json
from typing import Any

from silotune.data.cells import UnusableRowError, as_text, cell_of, fold, has, shown
from silotune.data.readers.limits import check_nesting
from silotune.data.record import Turn

_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_KEYS = (("role", "content"), ("from", "value"))
_LAYOUT = 'Write a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'


def read_turns(cell: Any, *, labelled: bool) -> tuple[Turn, ...]:
    """For training there must be an answer to learn. For prediction the turns end with the user's."""
    turns = [_turn(message) for message in _messages(cell)]
    if labelled:
        if not any(turn.role == "assistant" and turn.content for turn in turns):
            raise UnusableRowError("the messages hold no answer by the assistant", "Add one, or delete the row.")
        return tuple(turns)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    return tuple(turns) if turns and turns[-1].role == "user" else (*turns, Turn("user", ""))


def is_conversation(value: Any) -> bool:
    """Whether this is a list that begins with a message, usable or not."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(has(first, role) and has(first, content) for role, content in _KEYS)


def _messages(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        try:
            cell = json.loads(cell, strict=False) if cell.strip() else None
        except ValueError:
            raise UnusableRowError("the messages are not valid JSON", _LAYOUT) from None
    if cell is not None and not isinstance(cell, list):
        raise UnusableRowError("the messages are not a list", _LAYOUT)
    check_nesting(cell)
    return cell or []


def _turn(message: Any) -> Turn:
    if isinstance(message, dict):
        for role_key, content_key in _KEYS:
            role, content = as_text(cell_of(message, role_key)), cell_of(message, content_key)
            if role and fold(role) not in _ROLES:
                raise UnusableRowError(f"a message has the role {shown(role)}", "Use system, user or assistant.")
            if role and content is not None:
                return Turn(_ROLES[fold(role)], _content(content))
    raise UnusableRowError("a message lacks its role or its content", _LAYOUT)


def _content(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if None in parts:
        raise UnusableRowError("a message holds something other than text", "Keep only the text.")
    return as_text(parts)
