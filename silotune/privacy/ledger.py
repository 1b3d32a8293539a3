"""A site's durable record of what it has spent: one SQLite file of events, which are only ever added."""

import logging
import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from silotune.errors import FullDiskError, InputError, RefusalError
from silotune.io.disk import require_room, writing
from silotune.io.logs import printable
from silotune.privacy import ledger_checksums as checksums
from silotune.privacy.accounting import Filter, Lifetime, lifetime_filter, merged
from silotune.privacy.ledger_format import FIRST_TABLES
from silotune.privacy.schedule import Charges, Kind, Schedule
from silotune.schema.evidence import Spending
from silotune.schema.messages import Event
from silotune.schema.site import Participation, Population
from silotune.schema.spec import JobSpec

log = logging.getLogger(__name__)

SCORES, EXACT_SCORES, RECOVERED = "scores", "exact scores", "recovered"
"""What an event has in place of a mechanism. The last is a restored charge whose mechanism is not known."""
_BOUNDED = "noise_multiplier IS NOT NULL AND population = ?"

# A server that goes back to its checkpoint before the last asks for two rounds again.
_SLOTS = {"train": ("train", "train, second")}
_ROOM_FOR_A_JOURNAL = 2**18
_UNREADABLE = (sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_CORRUPTFS)


class LedgerError(InputError):
    """The ledger or the log is missing, damaged or out of date, which stops the site."""


class LedgerAccessError(InputError):
    """The ledger is locked, or its disk refuses. That says nothing against the file, so nothing may replace it."""


@dataclass(frozen=True)
class Job:
    run: str
    spec: JobSpec
    population: str


class Ledger:
    """Safe under concurrent processes: every decision is made and written inside one exclusive transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsent: str | None = None

    @classmethod
    def create(cls, path: Path) -> "Ledger":
        """Only an explicit call makes a ledger. Making one on demand would turn a lost file into a fresh budget."""
        with writing(path):
            path.touch(mode=0o600, exist_ok=False)
        try:
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                db.executescript(FIRST_TABLES)
        except sqlite3.Error as error:
            failure = _failure(path, error)
            path.unlink()
            raise failure from None
        return cls(path)

    def check(self) -> None:
        """Look at every page. A transaction leaves out those of the stored replies."""
        with self.transaction(afresh=True) as db:
            checksums.check_structure(db)

    def lifetime(self, name: str, population: Population) -> Lifetime:
        """A population's filters. Each is fixed by the first charge that rests on it."""
        unit, epsilon, delta = population.unit, population.lifetime_epsilon, population.delta
        with self.transaction() as db:
            db.execute(
                "DELETE FROM populations WHERE name = ? AND (unit, epsilon, delta) != (?, ?, ?) "
                "AND name NOT IN (SELECT population FROM events UNION SELECT population FROM jobs)",
                (name, unit, epsilon, delta),
            )
            db.execute(
                "INSERT OR IGNORE INTO populations (name, unit, epsilon, delta, renyi_order) VALUES (?, ?, ?, ?, ?)",
                (name, unit, epsilon, delta, lifetime_filter(epsilon, delta).order),
            )
            second = population.epsilon_if_all_collude
            db.execute(
                "UPDATE populations SET epsilon_if_all_collude = :epsilon, order_if_all_collude = :order "
                "WHERE name = :name AND epsilon_if_all_collude IS NOT :epsilon "
                "AND name NOT IN (SELECT population FROM events WHERE dishonest_sites)",
                {"name": name, "epsilon": second, "order": second and lifetime_filter(second, delta).order},
            )
            (held_unit,) = db.execute("SELECT unit FROM populations WHERE name = ?", (name,)).fetchone()
            held = _lifetime(db, name)
            if held.if_all_collude and held.if_all_collude.used([e.if_all_collude for e in _events(db, name)]) > 1:
                raise RefusalError(
                    "population", f"'{name}' has already spent more than its `epsilon_if_all_collude`. Raise that."
                )
        first, held_second = held.filter, held.if_all_collude and held.if_all_collude.epsilon
        if (held_unit, first.epsilon, first.delta, held_second) != (unit, epsilon, delta, second):
            also = f", with `epsilon_if_all_collude` at {held_second:g}" if held_second else ""
            also = also or (", with no `epsilon_if_all_collude`" if second else "")
            raise RefusalError(
                "population",
                f"The ledger holds the population '{name}' at epsilon {first.epsilon:g} and delta {first.delta:g} for "
                f"each {held_unit}{also}, and that cannot change. The site must restore these values in its site file.",
            )
        return held

    def populations(self) -> set[str]:
        """Those on which anything has been spent."""
        with self.transaction() as db:
            return {name for (name,) in db.execute("SELECT DISTINCT population FROM events WHERE steps > 0")}

    def schedule(self, job: Job) -> Schedule | None:
        """That of a job which has been charged before."""
        with self.transaction() as db:
            return _held_schedule(db, job)

    def schedule_of(self, run: str) -> Schedule | None:
        with self.transaction() as db:
            return _schedule(db, run)

    def approved_with_more_noise(self, spec: JobSpec) -> bool:
        """Whether the job was approved under format 2, at the lower cost to the lifetime of a Rényi calibration."""
        with self.transaction() as db:
            return bool(db.execute("SELECT 1 FROM approvals WHERE digest = ? AND renyi", (spec.digest,)).fetchone())

    def events(self, population: str, run: str | None = None) -> list[Event]:
        """What a population has been charged, in all or by one job."""
        with self.transaction() as db:
            return merged(_events(db, population, run))

    def steps_left(self, job: Job, schedule: Schedule, kind: Kind, wanted: Event) -> int:
        with self.transaction() as db:
            return _steps_left(db, job, schedule, kind, wanted)

    def charge(self, job: Job, schedule: Schedule, round_: int, kind: Kind, wanted: Event) -> int:
        """Charge as many of the wanted steps as are left, and return their number once it is on disk."""
        with self.transaction(afresh=True) as db:
            _hold(db, job, schedule)
            if steps := min(wanted.steps, _steps_left(db, job, schedule, kind, wanted)):
                mechanism = SCORES if kind == "scores" else job.spec.privacy.mechanism
                add_event(db, job.population, job.run, round_, mechanism, steps, wanted, kind)
        return steps

    def note_unbounded(self, job: Job, round_: int) -> None:
        """Record a round that has no guarantee. No filter bounds such a job, so only its number of rounds does.

        A round whose reply was never stored has not left, so training it again is not counted twice. Of two attempts
        that share one record, only the later can store its reply.
        """
        mechanism, steps = job.spec.privacy.mechanism, job.spec.training.local_steps
        self._unsent = uuid.uuid4().hex
        with self.transaction(afresh=True) as db:
            query = "SELECT 1 FROM replies WHERE run = ? AND kind = 'unsent' AND content = ?"
            recorded = db.execute(query, (job.run, round_)).fetchone()
            db.execute("INSERT OR REPLACE INTO replies VALUES (?, 'unsent', ?, ?)", (job.run, self._unsent, round_))
            if recorded:
                return
            query = "SELECT COALESCE(SUM(steps), 0) FROM events WHERE run = ? AND mechanism = ?"
            if db.execute(query, (job.run, mechanism)).fetchone()[0] >= job.spec.site_rounds * steps:
                raise RefusalError("max_steps", "This run has had all of its rounds here. Start a new one.")
            add_event(db, job.population, job.run, round_, mechanism, steps)

    def note_exact_scores(self, job: Job, request: str, *, limited: bool) -> None:
        """Record that exact scores leave. If they are `limited`, count a new request against the job's number."""
        with self.transaction(afresh=True) as db:
            mark_exact_scores(db, job.population, job.run)
            if not limited:
                return
            # No checksum covers this table's index, and a damaged one would hide the count.
            rows = db.execute("SELECT content FROM replies NOT INDEXED WHERE run = ? AND kind = 'exact'", (job.run,))
            asked = {request, *(each for (content,) in rows for each in content.split())}
            if len(asked) > job.spec.evaluations:
                raise RefusalError("evaluation", "This run has had all of its scores here. Go on without them.")
            db.execute("INSERT OR REPLACE INTO replies VALUES (?, 'exact', '', ?)", (job.run, " ".join(asked)))

    def store_reply(self, run: str, kind: str, request: str, content: bytes) -> None:
        """Keep a job's latest replies of a kind, so that the same request can be answered again at no cost."""
        with self.transaction() as db:
            unsent, self._unsent = self._unsent, None
            query = "DELETE FROM replies WHERE run = ? AND kind = 'unsent' AND request = ?"
            if unsent and not db.execute(query, (run, unsent)).rowcount:
                raise RefusalError("round", "This site has been asked for another round meanwhile. Ask again.")
            ages = dict(db.execute("SELECT kind, rowid FROM replies WHERE run = ?", (run,)).fetchall())
            slot = min(_SLOTS.get(kind, [kind]), key=lambda slot: ages.get(slot, 0))
            db.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", (run, slot, request, content))
            checksums.record_reply(db, run, slot, request, content)

    def stored_reply(self, run: str, kind: str, request: str) -> bytes | None:
        with self.transaction() as db:
            for slot in _SLOTS.get(kind, [kind]):
                query = "SELECT CAST(content AS BLOB) FROM replies WHERE run = ? AND kind = ? AND request = ?"
                for (content,) in db.execute(query, (run, slot, request)).fetchall():
                    if checksums.reply_is_sound(db, run, slot, request, content or b""):
                        return content
                    log.warning("A reply that is stored in %s is damaged, and is not used.", self.path)
        return None

    def note_participation(self, run: str, participation: Participation) -> None:
        self.store_reply(run, "participation", "", participation.model_dump_json().encode())

    def participation(self, run: str) -> Participation | None:
        stored = self.stored_reply(run, "participation", "")
        return Participation.model_validate_json(stored) if stored else None

    @contextmanager
    def transaction(self, *, afresh: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            uri = f"{self.path.resolve().as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as db:
                # EXTRA also syncs the folder, without which a power cut can bring the journal back and undo a commit.
                db.execute("PRAGMA synchronous = EXTRA")
                with checksums.checked_transaction(db, self.path, afresh):
                    yield db
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise _failure(self.path, error) from None


def _failure(path: Path, error: Exception) -> Exception:
    code, said = getattr(error, "sqlite_errorcode", 0) & 0xFF, printable(str(error))[:100]
    if code == sqlite3.SQLITE_FULL:
        return FullDiskError(path)
    if code == sqlite3.SQLITE_BUSY:
        return LedgerAccessError(f"Another process has held the ledger {path} for a minute. Wait for it, or stop it.")
    if _refused_by_disk(path, getattr(error, "sqlite_errorcode", 0)):
        # This is all that SQLite says of a quota, or of a disk with no room for one more file.
        try:
            require_room(path.parent, _ROOM_FOR_A_JOURNAL)
        except FullDiskError as full:
            return FullDiskError(path, full.args[1])
        except OSError:
            pass
        return LedgerAccessError(
            f"The ledger {path} cannot be written ({said}). Check the disk, and that this user may write to the file "
            "and its folder."
        )
    return LedgerError(
        f"The ledger {path} cannot be used ({said}). Nothing is trained without it. "
        "Restore the file with `silotune site restore`; a new one would forget what was spent."
    )


def _refused_by_disk(path: Path, code: int) -> bool:
    """A file that is missing or cannot be read back is lost, and so is one whose own header says it is read-only."""
    with suppress(PermissionError):
        if code & 0xFF == sqlite3.SQLITE_READONLY:
            return not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))
        failed = code & 0xFF in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
        return failed and code not in _UNREADABLE and path.is_file()
    return True


def count_charges(db: sqlite3.Connection) -> int:
    """It never falls, so a higher count elsewhere shows that the ledger has been replaced by an older one."""
    return db.execute("SELECT COALESCE(MAX(id), 0) FROM events").fetchone()[0]


def spending(db: sqlite3.Connection, run: str) -> Spending | None:
    rows = db.execute(
        "SELECT population, mechanism, SUM(steps * (noise_multiplier IS NULL)) FROM events WHERE run = ? "
        "GROUP BY mechanism",
        (run,),
    ).fetchall()
    if not rows:
        return None
    unbounded = {mechanism: steps for _, mechanism, steps in rows}
    return Spending(
        population=rows[0][0],
        events=merged(_events(db, rows[0][0], run)),
        unbounded={mechanism: steps for mechanism, steps in unbounded.items() if steps},
        mechanism=next(iter(unbounded.keys() - {SCORES, EXACT_SCORES, RECOVERED}), None),
        exact_scores=EXACT_SCORES in unbounded,
    )


def add_event(
    db: sqlite3.Connection,
    population: str,
    run: str,
    round_: int,
    mechanism: str,
    steps: int,
    release: Event | None = None,
    kind: Kind | None = None,
) -> None:
    """`steps` releases like `release`, or with none, steps that no budget bounds."""
    row = {key: getattr(release, key, None) for key in Event.model_fields}
    row |= {"population": population, "run": run, "round": round_, "mechanism": mechanism, "kind": kind, "steps": steps}
    db.execute(f"INSERT INTO events ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])


def mark_exact_scores(db: sqlite3.Connection, population: str, run: str) -> None:
    if not db.execute("SELECT 1 FROM events WHERE run = ? AND mechanism = ?", (run, EXACT_SCORES)).fetchone():
        add_event(db, population, run, 0, EXACT_SCORES, 0)


def _lifetime(db: sqlite3.Connection, population: str) -> Lifetime:
    epsilon, delta, order, second, second_order = db.execute(
        "SELECT epsilon, delta, renyi_order, epsilon_if_all_collude, order_if_all_collude FROM populations "
        "WHERE name = ?",
        (population,),
    ).fetchone()
    return Lifetime(Filter(epsilon, delta, order), Filter(second, delta, second_order) if second else None)


def _schedule(db: sqlite3.Connection, run: str) -> Schedule | None:
    row = db.execute("SELECT epsilon, delta, renyi_order FROM jobs WHERE run = ?", (run,)).fetchone()
    if row is None:
        return None
    query = "SELECT kind, sample_rate, noise_multiplier, steps FROM planned WHERE run = ? ORDER BY rowid"
    planned = {kind: _event(*values) for kind, *values in db.execute(query, (run,))}
    return Schedule(row[0], row[1], row[2], planned)


def _held_schedule(db: sqlite3.Connection, job: Job) -> Schedule | None:
    row = db.execute("SELECT spec, population FROM jobs WHERE run = ?", (job.run,)).fetchone()
    if row and not (job.spec.continues(JobSpec.model_validate_json(row[0])) and row[1] == job.population):
        raise RefusalError("job", "This run began with other settings, and a run cannot change. Start a new one.")
    return _schedule(db, job.run)


def _hold(db: sqlite3.Connection, job: Job, schedule: Schedule) -> None:
    """Fix a job's schedule at its first charge."""
    held = _held_schedule(db, job)
    if held is None:
        row = (job.run, job.spec.model_dump_json(), job.population, schedule.epsilon, schedule.delta, schedule.order)
        db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)
        planned = [(job.run, kind, e.sample_rate, e.noise_multiplier, e.steps) for kind, e in schedule.planned.items()]
        db.executemany("INSERT INTO planned VALUES (?, ?, ?, ?, ?)", planned)
    elif held != schedule:
        raise RefusalError("job", "The job's calibration changed while it was running. Send the round again.")


def _event(*values: float | None) -> Event:
    return Event.model_validate(dict(zip(Event.model_fields, values, strict=False)))


def _charges(db: sqlite3.Connection, population: str, run: str) -> Charges:
    query = f"SELECT kind, {', '.join(Event.model_fields)} FROM events WHERE {_BOUNDED} AND run = ? ORDER BY id"
    return [(kind, _event(*values)) for kind, *values in db.execute(query, (population, run))]


def _events(db: sqlite3.Connection, population: str, run: str | None = None) -> list[Event]:
    """A run's are in order. A population's may be years of rounds, so its equal releases come as one event."""
    if run is not None:
        return [event for _, event in _charges(db, population, run)]
    release = ", ".join(key for key in Event.model_fields if key != "steps")
    summed = ", ".join("SUM(steps)" if key == "steps" else key for key in Event.model_fields)
    query = f"SELECT {summed} FROM events WHERE {_BOUNDED} GROUP BY {release} ORDER BY MIN(id)"
    return [_event(*values) for values in db.execute(query, (population,))]


def _steps_left(db: sqlite3.Connection, job: Job, schedule: Schedule, kind: Kind, wanted: Event) -> int:
    """How many more such releases both the job and the lifetime admit."""
    charged = _charges(db, job.population, job.run)
    ever = [*_events(db, job.population), *schedule.reserved(charged, kind)]
    return min(schedule.steps_left(charged, kind, wanted), _lifetime(db, job.population).steps_left(ever, wanted))
