"""Who may use the console: accounts, their sessions, and a limit on guessing passwords."""

import hashlib
import os
import re
import secrets
import threading
import time
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from silotune.console.store import Store
from silotune.errors import InputError

Role = Literal["view", "decide"]

IDLE, LONGEST = 30 * 60, 8 * 3600
"""Seconds after which a session ends: with no use, and in any case."""
GUESSES_FOR_A_NAME, GUESSES_FROM_AN_ADDRESS, GUESSES_COUNT_FOR = 5, 30, 15 * 60
_SHORTEST_PASSWORD = 12
_NAME = re.compile(r"\w[\w.@'-]{0,63}")
# Each hash takes 64 MB, so they take turns.
_hashing = threading.Lock()


class TooManyGuessesError(InputError):
    pass


@dataclass(frozen=True)
class Session:
    name: str
    role: Role
    csrf: str


class Accounts:
    def __init__(self, store: Store) -> None:
        self._store = store

    def roles(self) -> dict[str, Role]:
        with self._store.transaction() as db:
            return dict(db.execute("SELECT name, role FROM accounts ORDER BY name"))

    def add(self, name: str, role: Role, password: str) -> None:
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is no account name. Use up to 64 letters and digits, with . @ ' - or _ inside.")
        row = (name, role, _checked_hash(password))
        with self._store.transaction() as db:
            if not db.execute("INSERT OR IGNORE INTO accounts VALUES (?, ?, ?)", row).rowcount:
                raise InputError(f"'{name}' has an account. Change it with `silotune site account password`.")

    def set_password(self, name: str, password: str) -> None:
        """Also signs the account out, and lifts the limits on guesses."""
        self._change(name, "UPDATE accounts SET password = ? WHERE name = ?", _checked_hash(password))

    def remove(self, name: str) -> None:
        self._change(name, "DELETE FROM accounts WHERE name = ?")

    def sign_in(self, name: str, password: str, address: str) -> str | None:
        """The new session's token, if the password is right. A name with no account is treated just like one with."""
        now, guessed = time.time(), _sha256(name.casefold())
        with self._store.transaction() as db:
            db.execute("DELETE FROM guesses WHERE at < ?", (now - GUESSES_COUNT_FOR,))
            counts = "SELECT TOTAL(name = ?), TOTAL(address = ?) FROM guesses"
            for_name, from_address = db.execute(counts, (guessed, address)).fetchone()
            if for_name >= GUESSES_FOR_A_NAME or from_address >= GUESSES_FROM_AN_ADDRESS:
                raise TooManyGuessesError(
                    f"There have been too many wrong passwords. Try again in {GUESSES_COUNT_FOR // 60} minutes."
                )
            # It counts before it is checked, so that guesses made at once cannot pass the limit.
            db.execute("INSERT INTO guesses VALUES (?, ?, ?)", (guessed, address, now))
            (held,) = db.execute("SELECT password FROM accounts WHERE name = ?", (name,)).fetchone() or (None,)
        if not (_matches(password, held or _decoy()) and held):
            return None
        token = secrets.token_urlsafe(32)
        with self._store.transaction() as db:
            db.execute("DELETE FROM guesses WHERE name = ?", (guessed,))
            db.execute("DELETE FROM sessions WHERE seen < ?", (now - IDLE,))
            made = db.execute(
                "INSERT INTO sessions SELECT ?, name, ?, ?, ? FROM accounts WHERE name = ? AND password = ?",
                (_sha256(token), secrets.token_urlsafe(32), now, now, name, held),
            ).rowcount
        return token if made else None

    def session(self, token: str, *, used: bool) -> Session | None:
        """`used` is false where a page refreshes itself, which must not keep a session alive."""
        now = time.time()
        with self._store.transaction() as db:
            row = db.execute(
                "SELECT accounts.name, role, csrf FROM sessions JOIN accounts USING (name) "
                "WHERE hash = ? AND seen > ? AND began > ?",
                (_sha256(token), now - IDLE, now - LONGEST),
            ).fetchone()
            if row and used:
                db.execute("UPDATE sessions SET seen = ? WHERE hash = ? AND seen < ?", (now, _sha256(token), now - 30))
        return Session(*row) if row else None

    def sign_out(self, token: str) -> None:
        with self._store.transaction() as db:
            db.execute("DELETE FROM sessions WHERE hash = ?", (_sha256(token),))

    def _change(self, name: str, statement: str, *values: str) -> None:
        with self._store.transaction() as db:
            if not db.execute(statement, (*values, name)).rowcount:
                raise InputError(f"{name!r} has no account. `silotune site account list` shows those that exist.")
            db.execute("DELETE FROM sessions WHERE name = ?", (name,))
            db.execute("DELETE FROM guesses")


def _checked_hash(password: str) -> str:
    if len(password) < _SHORTEST_PASSWORD:
        raise InputError(f"A password has at least {_SHORTEST_PASSWORD} characters. Choose a longer one.")
    # The second of RFC 9106's recommended settings.
    argon2 = Argon2id(salt=os.urandom(16), length=32, iterations=3, lanes=4, memory_cost=2**16)
    with _hashing:
        return argon2.derive_phc_encoded(_encoded(password))


def _matches(password: str, held: str) -> bool:
    try:
        with _hashing:
            Argon2id.verify_phc_encoded(_encoded(password), held)
    except InvalidKey:
        return False
    return True


@cache
def _decoy() -> str:
    return _checked_hash(secrets.token_hex(16))


def _encoded(password: str) -> bytes:
    """A terminal and a browser may compose an accent differently."""
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
