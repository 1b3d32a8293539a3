"""Which settings a resumed run has: those that it began with, whatever the defaults have since become."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

log = logging.getLogger(__name__)

Document = dict[str, Any]


def changed_keys(began: Document, now: Document, given: Document, always: Collection[str] = ()) -> list[str]:
    """The top-level keys in which the user has changed a run's job.

    `began` and `now` have their defaults spelt out, and `given` holds only what the user wrote. A value that differs
    but is not in `given` comes from a new default, and counts as a change only under one of the keys in `always`.
    """
    changed = []
    for path, value in _differences(began, now):
        key = ".".join(path)
        if _has(given, path) or key in always or path[0] in always:
            changed.append(path[0])
        elif value is not None:
            log.warning("The run goes on as it began, with `%s` at %s.", key, value)
    return changed


def _differences(began: Document, now: Document) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key in began | now:
        before, after = began.get(key), now.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (((key, *path), value) for path, value in _differences(before, after))
        elif before != after:
            yield (key,), before


def _has(document: Any, path: tuple[str, ...]) -> bool:
    return not path or not isinstance(document, dict) or (path[0] in document and _has(document[path[0]], path[1:]))
