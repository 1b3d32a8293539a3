"""Progress bars in a terminal, and a line a round anywhere else."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from silotune.errors import RunError
from silotune.progress import Watcher
from silotune.schema.run import Round, SiteRound
from silotune.schema.spec import JobSpec

_MOST_BARS = 12


class _Bars(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._rounds = progress.add_task("loading", total=None, state="")
        self._sites: dict[str, TaskID] = {}
        self._latest: dict[str, SiteRound] = {}

    def comparing(self, run: str) -> None:
        self._progress.console.print(run, markup=False, highlight=False)

    def waiting(self, what: str) -> None:
        self.comparing(what)

    def started(self, spec: JobSpec, history: list[Round]) -> None:
        for task in self._sites.values():
            self._progress.remove_task(task)
        self._sites, self._latest = {}, {}
        self._progress.reset(self._rounds, description="rounds", total=spec.rounds, state="")
        steps = spec.site_rounds * spec.training.local_steps
        for name in list(spec.budgets)[:_MOST_BARS]:
            done = sum(result.sites[name].steps for result in history if name in result.sites)
            self._sites[name] = self._progress.add_task(name, total=steps, completed=done, state="")
        for result in history:
            self.finished_round(result)

    def stepped(self, site: str) -> None:
        if site in self._sites:
            self._progress.advance(self._sites[site])

    def finished_round(self, result: Round) -> None:
        from silotune.server_app.lines import headline, site_state

        state = f"validation {headline(result.validation)}" if result.validation else ""
        self._progress.update(self._rounds, completed=result.round, state=state)
        for name in self._sites.keys() & result.sites.keys():
            site, before = result.sites[name], self._latest.get(name, SiteRound())
            kept = {"metrics": site.metrics or before.metrics, "budget_used": site.budget_used or before.budget_used}
            self._latest[name] = site.model_copy(update=kept)
            self._progress.update(self._sites[name], state=site_state(self._latest[name]))


class _Warnings(logging.Handler):
    """Looks up standard error for each message, since the bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.capitalize()}: {self.format(record)}", file=sys.stderr)


@contextmanager
def shown(to_go_on: str | None = "repeat the command with --resume") -> Iterator[Watcher]:
    logger, handler = logging.getLogger("silotune"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        console = Console()
        if console.is_terminal:
            name, state = (
                TextColumn("{task.description}", markup=False),
                TextColumn("{task.fields[state]}", markup=False),
            )
            with Progress(
                name, BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), state, console=console
            ) as bars:
                yield _Bars(bars)
        else:
            from silotune.server_app.lines import LineWatcher

            yield LineWatcher()
    except KeyboardInterrupt:
        advice = f" To go on from the last finished round, {to_go_on}." if to_go_on else ""
        raise RunError(f"Interrupted.{advice}") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
        logger.removeHandler(handler)
        logger.propagate = True
