"""The errors that Silotune raises on purpose."""

import difflib
import errno
import os
from collections.abc import Iterable


class SilotuneError(Exception):
    """A failure whose message is written for the user, and needs no traceback."""


class InputError(SilotuneError):
    """Something that the user gave is wrong. The message names the cause and the fix."""


class RunError(SilotuneError):
    """A run started and could not go on."""


class FullDiskError(RunError, OSError):
    """A write found no room. What was stored before is as it was."""

    def __init__(self, path: object, number: int = errno.ENOSPC) -> None:
        RunError.__init__(self, path, number)
        self.errno, self.strerror, self.filename = number, os.strerror(number), str(path)

    def __str__(self) -> str:
        return f"Cannot write to {self.filename}: {self.strerror}. Free some space, and try again."

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args


class RefusalError(InputError):
    """A site declines a request.

    This is the only exception whose text leaves a site, so the text may be built from the request, the policy and
    the ledger, and from nothing else.
    """

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.rule = rule


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of, if any."""
    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None
