"""The ledger's tables. A new ledger starts at format 1 and is migrated like any other, so there is one path."""

import sqlite3

FORMAT = 4

FIRST_TABLES = """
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
_FROM_2_TO_3 = (
    "CREATE TABLE planned (run TEXT NOT NULL, kind TEXT NOT NULL, sample_rate REAL NOT NULL, "
    "noise_multiplier REAL NOT NULL, steps INTEGER NOT NULL, PRIMARY KEY (run, kind))",
    "INSERT INTO planned SELECT run, 'local', sample_rate, noise_multiplier, steps FROM jobs",
    "INSERT INTO planned SELECT run, 'scores', 1.0, score_noise, evaluations FROM jobs "
    "WHERE score_noise AND evaluations",
    "ALTER TABLE jobs RENAME TO jobs_2",
    "CREATE TABLE jobs (run TEXT PRIMARY KEY, spec TEXT NOT NULL, population TEXT NOT NULL REFERENCES populations, "
    "epsilon REAL NOT NULL, delta REAL NOT NULL, renyi_order INTEGER)",
    "INSERT INTO jobs SELECT run, spec, population, epsilon, delta, renyi_order FROM jobs_2",
    "DROP TABLE jobs_2",
    "ALTER TABLE events ADD COLUMN kind TEXT",
    "UPDATE events SET kind = CASE mechanism WHEN 'scores' THEN 'scores' ELSE 'local' END",
    "ALTER TABLE events ADD COLUMN dishonest_sites INTEGER",
    "ALTER TABLE events ADD COLUMN own_noise_multiplier REAL",
    "ALTER TABLE populations ADD COLUMN dishonest_sites INTEGER",
    "ALTER TABLE populations ADD COLUMN epsilon_if_all_collude REAL",
    "ALTER TABLE populations ADD COLUMN order_if_all_collude INTEGER",
    "ALTER TABLE approvals ADD COLUMN renyi INTEGER",
    "UPDATE approvals SET renyi = state IN ('approved', 'used')",
    "PRAGMA user_version = 3",
)
_FROM_3_TO_4 = (
    "CREATE TABLE decisions (line INTEGER NOT NULL, at TEXT NOT NULL, job TEXT, action TEXT NOT NULL, "
    "signature TEXT NOT NULL, shown TEXT)",
    "ALTER TABLE runs ADD COLUMN approved_by_rule TEXT",
    "ALTER TABLE site ADD COLUMN day TEXT",
    "ALTER TABLE site ADD COLUMN day_start INTEGER",
    "ALTER TABLE site ADD COLUMN flooded INTEGER",
    "CREATE INDEX decisions_by_job ON decisions (job)",
    "CREATE INDEX runs_by_job ON runs (digest)",
    "CREATE INDEX events_by_run ON events (run)",
    "CREATE INDEX labels_by_run ON labels (run, round)",
    "PRAGMA user_version = 4",
)


def migrate(db: sqlite3.Connection) -> None:
    """Inside the caller's transaction, so that a crash leaves the older format whole."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not 1 <= version <= FORMAT:
        raise sqlite3.DatabaseError(f"its format is {version}, and this version reads {FORMAT}")
    for statements in (_FROM_1_TO_2, _FROM_2_TO_3, _FROM_3_TO_4)[version - 1 :]:
        for statement in statements:
            db.execute(statement)
