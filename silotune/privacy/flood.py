"""A limit on what an operator's requests can make a site write. Every reply is logged, even a refusal."""

import shutil
import sqlite3
from datetime import UTC, datetime

from silotune.privacy.ledger import count_charges
from silotune.privacy.outbound_log import OutboundLog

FLOOD = "flood"
NOTICE = "This site takes no more requests for now: it has had too many today, or its disk is nearly full. Tell it."

BYTES_A_DAY = 2**25
"""Some 50,000 replies, which is five jobs of the greatest default length."""
AUTOMATIC_RUN = BYTES_A_DAY // 200
"""The least that a run counts for if no person approved it, since each one stores replies and an adapter."""
_RESERVE, _RESERVED_SHARE = 2**30, 0.05


def is_flooded(outbound: OutboundLog) -> bool:
    """Whether a request gets only the fixed notice, which is logged once when that begins and not each time."""
    today = datetime.now(UTC).date().isoformat()
    with outbound.appending() as db:
        head = outbound.settled(db)
        # A new log is shorter than the one that it replaces.
        db.execute(
            "UPDATE site SET day = :day, day_start = :end WHERE day IS NOT :day OR day_start > :end",
            {"day": today, "end": head.end},
        )
        start, before = db.execute("SELECT day_start, flooded FROM site").fetchone()
        cause = "requests" if head.end - start >= BYTES_A_DAY else "disk" if is_nearly_full(outbound) else None
        if cause and not before:
            outbound.append(db, head, kind=FLOOD, rule=cause, charges=count_charges(db))
        if bool(cause) != bool(before):
            db.execute("UPDATE site SET flooded = ?", (bool(cause),))
    return cause is not None


def count_written(db: sqlite3.Connection, size: int) -> None:
    """Count bytes that a request has had stored outside the log, at no charge, against the day's limit."""
    db.execute("UPDATE site SET day_start = day_start - ?", (size,))


def was_flooded(outbound: OutboundLog) -> bool:
    """Whether the latest request got the notice."""
    with outbound.ledger.transaction() as db:
        return bool(db.execute("SELECT flooded FROM site").fetchone()[0])


def is_nearly_full(outbound: OutboundLog) -> bool:
    disks = (shutil.disk_usage(path.parent) for path in (outbound.ledger.path, outbound.path))
    return any(disk.free < min(_RESERVE, _RESERVED_SHARE * disk.total) for disk in disks)
