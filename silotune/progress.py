"""Progress within one process, for whoever is showing it. Nothing here crosses the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from silotune.schema.run import Round
from silotune.schema.spec import JobSpec


class Watcher:
    """Receives a run's progress. Subclass it, and override the methods for the events that you want."""

    def comparing(self, run: str) -> None:
        """A comparison or an audit has come to the work that these words describe."""

    def waiting(self, what: str) -> None:
        """The run cannot start yet, for the reason in this sentence."""

    def started(self, spec: JobSpec, history: list[Round]) -> None:
        """The sites have accepted the job. `history` holds the rounds that a resumed run already has."""

    def stepped(self, site: str) -> None:
        """A site in this process took a step."""

    def finished_round(self, result: Round) -> None:
        """A round is in the checkpoint."""


_current: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def watcher() -> Watcher:
    return _current.get() or Watcher()


@contextmanager
def watching(listener: Watcher | None) -> Iterator[None]:
    token = _current.set(listener)
    try:
        yield
    finally:
        _current.reset(token)
