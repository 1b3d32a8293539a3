"""Sites in the server's own process share its disk and its memory, and have one owner.

There a full disk is no dropout to train around, at the other sites' expense. It stops the run, with its own message.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from silotune.errors import FullDiskError
from silotune.io.memory import is_out_of_memory
from silotune.privacy.ledger import LedgerAccessError, LedgerError

_embedded: ContextVar[bool] = ContextVar("embedded", default=False)

STORAGE_ERRORS = (FullDiskError, LedgerError, LedgerAccessError)


@contextmanager
def embedded_sites() -> Iterator[None]:
    token = _embedded.set(True)
    try:
        yield
    finally:
        _embedded.reset(token)


def stops_the_run(error: Exception) -> bool:
    """Never at a real site, from which no exception may escape."""
    return _embedded.get() and (isinstance(error, STORAGE_ERRORS) or is_out_of_memory(error))
