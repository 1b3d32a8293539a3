"""A site's durable record of what it has spent: one SQLite file of events, which are only ever added."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from silotune.errors import InputError, RefusalError
from silotune.privacy.accounting import Filter, lifetime_filter, merged
from silotune.privacy.calibration import NoiseCalibration
from silotune.schema.evidence import Spending
from silotune.schema.messages import Event
from silotune.schema.site import Participation
from silotune.schema.spec import JobSpec

FORMAT = 2

_TABLES = """
BEGIN IMMEDIATE;
CREATE TABLE populations (
    name TEXT PRIMARY KEY, unit TEXT NOT NULL,
    epsilon REAL NOT NULL, delta REAL NOT NULL, renyi_order INTEGER NOT NULL);
CREATE TABLE jobs (
    run TEXT PRIMARY KEY, spec TEXT NOT NULL, population TEXT NOT NULL REFERENCES populations,
    epsilon REAL NOT NULL, delta REAL NOT NULL, renyi_order INTEGER NOT NULL,
    sample_rate REAL NOT NULL, noise_multiplier REAL NOT NULL, steps INTEGER NOT NULL,
    score_noise REAL, evaluations INTEGER NOT NULL);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    population TEXT NOT NULL REFERENCES populations, run TEXT NOT NULL, round INTEGER NOT NULL,
    mechanism TEXT NOT NULL, sample_rate REAL, noise_multiplier REAL, steps INTEGER NOT NULL);
CREATE TABLE replies (
    run TEXT NOT NULL, kind TEXT NOT NULL, request TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (run, kind));
PRAGMA user_version = 1;
COMMIT;
"""

_FROM_1_TO_2 = (
    "CREATE TABLE approvals (digest TEXT PRIMARY KEY, spec TEXT NOT NULL, state TEXT NOT NULL, "
    "at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)",
    "CREATE TABLE runs (run TEXT PRIMARY KEY, digest TEXT NOT NULL, ended TEXT)",
    "CREATE TABLE labels (label TEXT PRIMARY KEY, run TEXT NOT NULL, round INTEGER NOT NULL, digest TEXT NOT NULL)",
    "CREATE TABLE site (paused INTEGER, log_lines INTEGER, log_hash TEXT, log_start INTEGER, log_end INTEGER)",
    "INSERT INTO site VALUES (0, 0, '', 0, 0)",
    "PRAGMA user_version = 2",
)


class LedgerError(InputError):
    """The ledger or the log is missing, damaged or out of date, which stops the site."""


@dataclass(frozen=True)
class Job:
    run: str
    spec: JobSpec
    population: str


class Ledger:
    """Safe under concurrent processes: every decision is made and written inside one exclusive transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, path: Path) -> "Ledger":
        """Only an explicit call makes a ledger. Making one on demand would turn a lost file into a fresh budget."""
        path.touch(mode=0o600, exist_ok=False)
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript(_TABLES)
        return cls(path)

    def lifetime(self, population: str, unit: str, epsilon: float, delta: float, order: int | None = None) -> Filter:
        """A population's filter, fixed by its first charge. Give `order` only if the jobs are known."""
        with self.transaction() as db:
            db.execute(
                "DELETE FROM populations WHERE name = ? AND (unit, epsilon, delta) != (?, ?, ?) "
                "AND name NOT IN (SELECT population FROM events UNION SELECT population FROM jobs)",
                (population, unit, epsilon, delta),
            )
            row = (population, unit, epsilon, delta, order or lifetime_filter(epsilon, delta).order)
            db.execute("INSERT OR IGNORE INTO populations VALUES (?, ?, ?, ?, ?)", row)
            (held_unit,) = db.execute("SELECT unit FROM populations WHERE name = ?", (population,)).fetchone()
            held = _lifetime(db, population)
        if (held_unit, held.epsilon, held.delta) != (unit, epsilon, delta):
            raise RefusalError(
                "population",
                f"The ledger holds the population '{population}' at epsilon {held.epsilon:g} and delta {held.delta:g} "
                f"for each {held_unit}, and that cannot change. The site must restore these values in its site file.",
            )
        return held

    def populations(self) -> set[str]:
        """Those on which anything has been spent."""
        with self.transaction() as db:
            return {name for (name,) in db.execute("SELECT DISTINCT population FROM events WHERE steps > 0")}

    def calibration(self, job: Job) -> NoiseCalibration | None:
        """The calibration of a job that has been charged before."""
        with self.transaction() as db:
            return _calibration(db, job)

    def job_filter(self, run: str) -> Filter | None:
        with self.transaction() as db:
            row = db.execute("SELECT epsilon, delta, renyi_order FROM jobs WHERE run = ?", (run,)).fetchone()
        return Filter(*row) if row else None

    def events(self, population: str, run: str | None = None) -> list[Event]:
        """What a population has been charged, in all or by one job."""
        with self.transaction() as db:
            return merged(_events(db, population, run))

    def steps_left(self, job: Job, calibration: NoiseCalibration, noise_multiplier: float) -> int:
        with self.transaction() as db:
            return _steps_left(db, job, calibration, noise_multiplier)

    def charge(self, job: Job, calibration: NoiseCalibration, round_: int, wanted: Event) -> int:
        """Charge as many of the wanted steps as are left, and return their number once it is on disk."""
        with self.transaction() as db:
            _hold(db, job, calibration)
            if wanted.sample_rate != calibration.sample_rate:
                raise ValueError("A job is charged at the sample rate of its calibration.")
            steps = min(wanted.steps, _steps_left(db, job, calibration, wanted.noise_multiplier))
            if steps:
                _add_event(
                    db, job, round_, job.spec.privacy.mechanism, wanted.sample_rate, wanted.noise_multiplier, steps
                )
        return steps

    def charge_scores(self, job: Job, calibration: NoiseCalibration, round_: int) -> bool:
        """Charge one noisy evaluation, if the calibration and both filters allow it."""
        with self.transaction() as db:
            _hold(db, job, calibration)
            noise = calibration.score_noise
            if (
                noise is None
                or _taken(db, job, "scores") >= calibration.evaluations
                or not _admitted(db, job, calibration, 1.0, noise)
            ):
                return False
            _add_event(db, job, round_, "scores", 1.0, noise, 1)
        return True

    def note_unbounded(self, job: Job, round_: int) -> None:
        """Record a round that has no guarantee. No filter bounds such a job, so only its number of rounds does."""
        mechanism, steps = job.spec.privacy.mechanism, job.spec.training.local_steps
        with self.transaction() as db:
            if _taken(db, job, mechanism) >= job.spec.site_rounds * steps:
                raise RefusalError("max_steps", "This run has had all of its rounds here. Start a new one.")
            _add_event(db, job, round_, mechanism, None, None, steps)

    def note_exact_scores(self, job: Job, request: str) -> None:
        """Count a request for exact scores against the job's number. The same one again tells nothing new."""
        with self.transaction() as db:
            row = db.execute("SELECT content FROM replies WHERE run = ? AND kind = 'exact'", (job.run,)).fetchone()
            asked = {request, *(row[0].split() if row else ())}
            if len(asked) > job.spec.evaluations:
                raise RefusalError("evaluation", "This run has had all of its scores here. Go on without them.")
            db.execute("INSERT OR REPLACE INTO replies VALUES (?, 'exact', '', ?)", (job.run, " ".join(asked)))

    def store_reply(self, run: str, kind: str, request: str, content: bytes) -> None:
        """Keep a job's latest reply of a kind, so that the same request can be answered again at no cost."""
        with self.transaction() as db:
            db.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", (run, kind, request, content))

    def stored_reply(self, run: str, kind: str, request: str) -> bytes | None:
        with self.transaction() as db:
            query = "SELECT content FROM replies WHERE run = ? AND kind = ? AND request = ?"
            row = db.execute(query, (run, kind, request)).fetchone()
        return row[0] if row else None

    def note_participation(self, run: str, participation: Participation) -> None:
        self.store_reply(run, "participation", "", participation.model_dump_json().encode())

    def participation(self, run: str) -> Participation | None:
        stored = self.stored_reply(run, "participation", "")
        return Participation.model_validate_json(stored) if stored else None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            uri = f"{self.path.resolve().as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as db:
                # EXTRA also syncs the folder, without which a power cut can bring the journal back and undo a commit.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version == 1:
                    for statement in _FROM_1_TO_2:
                        db.execute(statement)
                elif version != FORMAT:
                    raise sqlite3.DatabaseError(f"its format is {version}, and this version reads {FORMAT}")
                yield db
                db.execute("COMMIT")
        except sqlite3.Error as error:
            raise LedgerError(
                f"The ledger {self.path} cannot be used ({error}). Nothing is trained without it. "
                "Restore the file with `silotune site restore`; a new one would forget what was spent."
            ) from None


def count_charges(db: sqlite3.Connection) -> int:
    """It never falls, so a higher count elsewhere shows that the ledger has been replaced by an older one."""
    return db.execute("SELECT COALESCE(MAX(id), 0) FROM events").fetchone()[0]


def spending(db: sqlite3.Connection, run: str) -> Spending | None:
    row = db.execute("SELECT population FROM events WHERE run = ? LIMIT 1", (run,)).fetchone()
    if row is None:
        return None
    query = "SELECT mechanism, SUM(steps) FROM events WHERE run = ? AND noise_multiplier IS NULL GROUP BY mechanism"
    unbounded = dict(db.execute(query, (run,)).fetchall())
    return Spending(population=row[0], events=merged(_events(db, row[0], run)), unbounded=unbounded)


def _lifetime(db: sqlite3.Connection, population: str) -> Filter:
    query = "SELECT epsilon, delta, renyi_order FROM populations WHERE name = ?"
    return Filter(*db.execute(query, (population,)).fetchone())


def _calibration(db: sqlite3.Connection, job: Job) -> NoiseCalibration | None:
    row = db.execute("SELECT * FROM jobs WHERE run = ?", (job.run,)).fetchone()
    if row is None:
        return None
    if Job(row[0], JobSpec.model_validate_json(row[1]), row[2]) != job:
        raise RefusalError("job", "This run began with other settings, and a run cannot change. Start a new one.")
    return NoiseCalibration(Filter(*row[3:6]), *row[6:])


def _events(db: sqlite3.Connection, population: str, run: str | None) -> list[Event]:
    rows = db.execute(
        "SELECT sample_rate, noise_multiplier, steps FROM events "
        "WHERE noise_multiplier IS NOT NULL AND population = :population AND (:run IS NULL OR run = :run) "
        "ORDER BY id",
        {"population": population, "run": run},
    )
    return [Event(sample_rate=rate, noise_multiplier=noise, steps=steps) for rate, noise, steps in rows]


def _hold(db: sqlite3.Connection, job: Job, calibration: NoiseCalibration) -> None:
    """Fix a job's calibration at its first charge."""
    held = _calibration(db, job)
    if held is None:
        limit, *planned = astuple(calibration)
        row = (job.run, job.spec.model_dump_json(), job.population, *limit, *planned)
        db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    elif held != calibration:
        raise RefusalError("job", "The job's calibration changed while it was running. Send the round again.")


def _taken(db: sqlite3.Connection, job: Job, mechanism: str) -> int:
    query = "SELECT COALESCE(SUM(steps), 0) FROM events WHERE run = ? AND mechanism = ?"
    return db.execute(query, (job.run, mechanism)).fetchone()[0]


def _steps_left(db: sqlite3.Connection, job: Job, calibration: NoiseCalibration, noise_multiplier: float) -> int:
    """Training leaves room for the evaluations that are still to come."""
    reserved = calibration.scoring(calibration.evaluations - _taken(db, job, "scores"))
    admitted = _admitted(db, job, calibration, calibration.sample_rate, noise_multiplier, reserved)
    return min(calibration.steps - _taken(db, job, job.spec.privacy.mechanism), admitted)


def _admitted(
    db: sqlite3.Connection,
    job: Job,
    calibration: NoiseCalibration,
    rate: float,
    noise: float,
    reserved: Sequence[Event] = (),
) -> int:
    """How many more such releases both filters admit."""
    filters = ((calibration.filter, job.run), (_lifetime(db, job.population), None))
    return min(limit.steps_left([*_events(db, job.population, run), *reserved], rate, noise) for limit, run in filters)


def _add_event(
    db: sqlite3.Connection, job: Job, round_: int, mechanism: str, rate: float | None, noise: float | None, steps: int
) -> None:
    db.execute(
        "INSERT INTO events (population, run, round, mechanism, sample_rate, noise_multiplier, steps) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        (job.population, job.run, round_, mechanism, rate, noise, steps),
    )
