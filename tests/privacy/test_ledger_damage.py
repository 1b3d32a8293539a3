"""A ledger that is damaged says so, and one that merely cannot be written does not."""

import random
import sqlite3
from contextlib import closing, contextmanager
from typing import get_args

import pytest

from silotune.errors import FullDiskError, RefusalError
from silotune.privacy import ledger_checksums
from silotune.privacy.budget import Budget
from silotune.privacy.ledger import Job, Ledger, LedgerError, spending
from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.outbound_log import OutboundLog
from silotune.schema.settings import MechanismName
from tests.privacy.test_ledger import RUN, site, spec


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger.create(tmp_path / "ledger.sqlite")
    for number in (1, 2):
        Budget(ledger, site(), spec(), RUN).charge(number, 1.0)
    ledger.store_reply(RUN, "train", "request", b"the reply")
    return ledger


def copied(ledger, content, name="copy"):
    (path := ledger.path.with_name(name)).write_bytes(content)
    return Ledger(path)


def test_no_flipped_bit_changes_what_was_spent(ledger):
    def read(ledger):
        return ledger.events("ward"), ledger.schedule_of(RUN), ledger.lifetime("ward", site().populations["ward"])

    expected, content, chance, refused = read(ledger), ledger.path.read_bytes(), random.Random(0), 0
    # The checksums' own digits and the tables' definitions are most of the file, so the charges get as many again.
    charges = content.index(b"dp-sgd", content.index(b"ward" + RUN.encode()) - 1)
    used = [at for at, byte in enumerate(content) if byte]
    for number, at in enumerate([*chance.sample(used, 150), *range(charges - 75, charges + 75)]):
        damaged = copied(
            ledger, content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :], f"{number}"
        )
        try:
            assert read(damaged) == expected
            assert damaged.stored_reply(RUN, "train", "request") in (b"the reply", None)
        except LedgerError:
            refused += 1
    assert refused > 150


def test_a_charge_that_was_edited_is_found_at_once(ledger):
    with closing(sqlite3.connect(ledger.path)) as db, db:
        db.execute("UPDATE events SET steps = 0 WHERE round = 2")
    with pytest.raises(LedgerError, match="table of events does not match its checksum"):
        copied(ledger, ledger.path.read_bytes()).events("ward")


def test_a_damaged_reply_is_never_sent(ledger):
    damaged = copied(ledger, ledger.path.read_bytes().replace(b"the reply", b"the replx"))
    assert (damaged.stored_reply(RUN, "train", "request"), damaged.events("ward")) == (None, ledger.events("ward"))


def test_a_ledger_without_checksums_opens_and_gets_them(ledger):
    with closing(sqlite3.connect(ledger.path)) as db, db:
        db.execute("DROP TABLE checksums")
    older = copied(ledger, ledger.path.read_bytes())
    assert (older.events("ward")[0].steps, older.stored_reply(RUN, "train", "request")) == (8, b"the reply")
    with pytest.raises(LedgerError, match="checksum"):
        copied(ledger, older.path.read_bytes().replace(b"patient", b"patiens"), "changed").events("ward")


def test_the_last_two_training_replies_are_kept(ledger):
    for request in ("second", "third", "fourth"):
        ledger.store_reply(RUN, "train", request, request.encode())
    kept = [ledger.stored_reply(RUN, "train", request) for request in ("request", "second", "third", "fourth")]
    assert kept == [None, None, b"third", b"fourth"]


def test_a_round_with_no_guarantee_counts_once_for_each_reply_that_can_leave(ledger):
    job = Job("b" * 32, spec(None, privacy={"mechanism": "none"}), "ward")

    def attempt():
        (own := Ledger(ledger.path)).note_unbounded(job, 1)
        return own

    def counted():
        with ledger.transaction() as db:
            return spending(db, job.run).unbounded["none"]

    first, second = attempt(), attempt()
    second.store_reply(job.run, "train", "b", b"b")
    with pytest.raises(RefusalError, match="Ask again"):
        first.store_reply(job.run, "train", "a", b"a")
    assert counted() == 4
    attempt()
    assert counted() == 8
    # That rests on every such reply being stored before it leaves.
    assert all(each.accounted or each.resends_replies for each in map(mechanism_named, get_args(MechanismName)))


def test_a_full_disk_is_not_damage(ledger):
    def overfill():
        with ledger.transaction() as db:
            db.execute("PRAGMA max_page_count = 1")
            db.execute("INSERT INTO replies VALUES ('', '', '', zeroblob(100000))")

    with pytest.raises(FullDiskError, match="Free some space") as caught:
        overfill()
    assert (isinstance(caught.value, LedgerError), ledger.events("ward")[0].steps) == (False, 8)


def test_commits_that_fail_again_and_again_do_not_make_the_ledger_look_older_than_its_log(ledger, monkeypatch):
    outbound, checked = OutboundLog(ledger, ledger.path.with_name("log")), ledger_checksums.checked_transaction

    @contextmanager
    def with_no_room_to_commit(db, path, afresh):
        with checked(db, path, afresh):
            yield
            if db.total_changes:
                raise FullDiskError(path)

    with monkeypatch.context() as patch:
        patch.setattr(ledger_checksums, "checked_transaction", with_no_room_to_commit)
        for _ in range(3):
            with pytest.raises(FullDiskError):
                outbound.record(None, "failed", {})
    assert len(outbound.verify()[0]) == 1


def test_another_process_may_add_charges_but_an_edit_in_place_is_found(ledger, monkeypatch):
    with monkeypatch.context() as other_process:
        other_process.setattr(ledger_checksums, "_known", {})
        Budget(ledger, site(), spec(), RUN).charge(3, 1.0)
    Budget(ledger, site(), spec(), RUN).charge(4, 1.0)
    assert copied(ledger, ledger.path.read_bytes()).events("ward")[0].steps == 16
    with closing(sqlite3.connect(ledger.path)) as db, db:
        db.execute("UPDATE events SET steps = 0 WHERE round = 1")
    with pytest.raises(LedgerError, match="table of events does not match its checksum"):
        ledger.events("ward")


def test_a_charge_does_not_rely_on_an_earlier_verification(ledger, monkeypatch):
    with monkeypatch.context() as other_process:
        other_process.setattr(ledger_checksums, "_known", {})
        Budget(ledger, site(), spec(), RUN).charge(3, 1.0)
    with closing(sqlite3.connect(ledger.path)) as db, db:
        db.execute("UPDATE events SET steps = 1 WHERE round = 1")
    with pytest.raises(LedgerError, match="table of events does not match its checksum"):
        Budget(ledger, site(), spec(), RUN).charge(4, 1.0)


def test_a_statement_that_changes_nothing_does_not_bless_a_damaged_row(ledger, monkeypatch):
    monkeypatch.setattr(ledger_checksums, "_stamp", lambda _: (1,))
    ledger.check()
    with closing(sqlite3.connect(ledger.path)) as db, db:
        db.execute("UPDATE populations SET renyi_order = renyi_order + 1")
    ledger.lifetime("ward", site().populations["ward"])
    with pytest.raises(LedgerError, match="table of populations does not match its checksum"):
        ledger.check()
