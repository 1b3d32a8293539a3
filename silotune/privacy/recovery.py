"""Bringing an older ledger up to date. It only ever adds charges."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from silotune.privacy.ledger import RECOVERED, Ledger, add_event, count_charges, mark_exact_scores, spending
from silotune.privacy.lifetime import unrecorded_exact_scores
from silotune.privacy.outbound_log import Head, OutboundLog, adopt
from silotune.schema.evidence import Sent, Spending
from silotune.schema.messages import Event
from silotune.schema.site import Site


def catch_up_with_log(outbound: OutboundLog) -> int:
    """Returns how many charges the ledger had lost."""
    with outbound.ledger.transaction() as db:
        ahead = outbound.ahead(db)
        for entry, head in ahead:
            adopt(db, entry, head)
        return _recover_from(db, [entry for entry, _ in ahead])


def catch_up_with_record(ledger: Ledger, runs: Mapping[str, Spending], charges: int) -> int:
    with ledger.transaction() as db:
        return _recover(db, runs, charges)


def start_new_log(site: Site, outbound: OutboundLog, aside: Path) -> int:
    """The first line says that there was a break, and holds the hash at which the lost log should have ended.

    Any line of the old log that can still be read counts, chained or not. Returns how many charges those added.
    """
    lines = list(_legible(outbound.path))
    scored = unrecorded_exact_scores(site, outbound.ledger, lines)
    with outbound.ledger.transaction() as db:
        added = _recover_from(db, lines)
        for population, run in scored:
            mark_exact_scores(db, population, run)
        _end_runs(db, ())
    with outbound.ledger.transaction() as db:
        (lost,) = db.execute("SELECT log_hash FROM site").fetchone()
        if outbound.path.exists():
            outbound.path.rename(aside)
        outbound.append(db, Head(), kind="break", digest=lost, charges=count_charges(db))
    return added


def end_runs(ledger: Ledger) -> None:
    with ledger.transaction() as db:
        _end_runs(db, ())


def _legible(log: Path) -> Iterator[Sent]:
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with suppress(ValueError):
            yield Sent.model_validate_json(line)


def _recover_from(db: sqlite3.Connection, lines: Sequence[Sent]) -> int:
    lines = sorted(lines, key=lambda entry: entry.charges)
    runs = {entry.run: entry.spent for entry in lines if entry.run and entry.spent}
    return _recover(db, runs, lines[-1].charges if lines else 0)


def _recover(db: sqlite3.Connection, runs: Mapping[str, Spending], charges: int) -> int:
    before = count_charges(db)
    for run, spent in runs.items():
        held = spending(db, run)
        mechanism = spent.mechanism or (held and held.mechanism) or RECOVERED
        for release, steps in (_steps(spent.events) - _steps(held.events if held else ())).items():
            add_event(db, spent.population, run, 0, mechanism, steps, release)
        for name, steps in (Counter(spent.unbounded) - Counter(held.unbounded if held else {})).items():
            add_event(db, spent.population, run, 0, name, steps)
        if spent.exact_scores:
            mark_exact_scores(db, spent.population, run)
    if count_charges(db) == before >= charges:
        return 0
    if count_charges(db) < charges:
        # Equal charges come back as one row, so this one only brings the count level.
        db.execute(
            "INSERT INTO events (id, population, run, round, mechanism, steps) VALUES (?, '', '', 0, ?, 0)",
            (charges, RECOVERED),
        )
    _end_runs(db, runs)
    return count_charges(db) - before


def _end_runs(db: sqlite3.Connection, others: Iterable[str]) -> None:
    """Their calibration, stored replies and mask labels may be lost, so none can safely go on."""
    db.executemany("INSERT OR IGNORE INTO runs (run, digest) VALUES (?, '')", [(run,) for run in others])
    db.execute("UPDATE runs SET ended = 'restored' WHERE ended IS NULL")
    db.execute("UPDATE approvals SET state = 'waiting' WHERE state = 'approved'")


def _steps(events: Iterable[Event]) -> Counter[Event]:
    """How many there are of each release."""
    steps: Counter[Event] = Counter()
    for event in events:
        steps[event.model_copy(update={"steps": 1})] += event.steps
    return steps
