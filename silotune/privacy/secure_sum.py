"""Pairwise masks that cancel in a sum (Bonawitz et al., 2017), over fixed-point numbers modulo 2**64.

Two sites share a secret by X25519, from keys that each has pinned. HKDF turns it and a label into a key for AES-CTR,
whose stream one of them adds and the other subtracts. Only the epsilon of `shared-noise` depends on this.
"""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from silotune.errors import RefusalError
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.messages import Attempt, Request
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

RESOLUTION = 2.0**-24
"""Each site rounds its update, times its declared size, to a multiple of this."""
WORD = np.dtype("<u8")

_DOMINANT = 0.8


def public_key(key: X25519PrivateKey) -> str:
    return base64.b64encode(key.public_key().public_bytes_raw()).decode()


def encode(values: np.ndarray, cohort: int) -> np.ndarray:
    """Raises `OverflowError` unless a sum of `cohort` such vectors is sure to fit."""
    scaled = np.rint(values.astype(np.float64) / RESOLUTION)
    if not (np.abs(scaled) < 2.0**62 / cohort).all():
        raise OverflowError("A value is too large for the secure sum, or not finite.")
    return scaled.astype(np.int64).view(WORD)


def whole_sum(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """Modulo 2**64, as signed integers."""
    first, *others = vectors
    total = first.copy()
    for vector in others:
        total += vector
    return total.view(np.int64)


def decode_sum(vectors: Iterable[np.ndarray]) -> np.ndarray:
    return whole_sum(vectors) * RESOLUTION


def pinned(site: Site, key: X25519PrivateKey, names: Iterable[str]) -> dict[str, str]:
    """The keys that this site has pinned for these sites."""
    roster = {site.name: public_key(key)} | site.roster
    if roster[site.name] != public_key(key) or len(set(roster.values())) < len(roster):
        raise RefusalError("roster", "The site's roster has a key twice, or not its own. The site must correct it.")
    if missing := [name for name in names if name not in roster]:
        raise RefusalError("roster", f"The site's roster lacks '{missing[0]}'. The two must exchange their keys.")
    return {name: roster[name] for name in names}


@dataclass(frozen=True)
class Masks:
    name: str
    key: X25519PrivateKey
    cohort: Mapping[str, str]
    label: str

    @staticmethod
    def of(request: Request, weights_digest: str, site: Site, key: X25519PrivateKey, terms: object = None) -> "Masks":
        """Raises `RefusalError` for a cohort that the site will not hide in.

        The masks cancel only between sites that agree on the whole label, which includes any further `terms`.
        """
        attempt = request.attempt or Attempt(number=1, cohort={})
        cohort, least = attempt.cohort, site.policy.min_cohort
        if site.name not in cohort or cohort.keys() - request.spec.budgets.keys():
            raise RefusalError("cohort", "The cohort must hold this site, and only the job's sites. Correct it.")
        if len(cohort) < least:
            raise RefusalError("min_cohort", f"The cohort has {len(cohort)} sites, and this one needs {least}.")
        if swapped := [name for name, held in pinned(site, key, cohort).items() if cohort[name] != held]:
            raise RefusalError("roster", f"The key for '{swapped[0]}' is not the pinned one. Ask both sites why.")
        bound = [
            request.spec.digest,
            weights_digest,
            request.run,
            request.round,
            attempt.number,
            sorted(cohort.items()),
            terms,
        ]
        return Masks(site.name, key, cohort, hashlib.sha256(json.dumps(bound).encode()).hexdigest())

    def hide(self, values: np.ndarray) -> np.ndarray:
        return self.hide_whole(encode(values, len(self.cohort)))

    def hide_whole(self, integers: np.ndarray) -> np.ndarray:
        """Any 64-bit integers. Nothing is checked, so nothing here depends on their values."""
        masked = integers.view(WORD).copy()
        for name, key in self.cohort.items():
            if name < self.name:
                masked += self._stream(key, len(masked))
            elif name > self.name:
                masked -= self._stream(key, len(masked))
        return masked

    def _stream(self, other: str, words: int) -> np.ndarray:
        secret = self.key.exchange(X25519PublicKey.from_public_bytes(base64.b64decode(other)))
        key = HKDF(hashes.SHA256(), 32, None, f"silotune secure sum 1 {self.label}".encode()).derive(secret)
        cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(cipher.update(bytes(words * WORD.itemsize)), WORD)


def not_hidden(
    spec: JobSpec, sizes: Mapping[str, int], labels: Mapping[str, Sequence[str]], scoring: Sequence[str]
) -> list[str]:
    """What the server learns of single sites despite the sum. The arguments are public, and by site."""
    found = []
    # Under shared noise every site adds noise to every row, so no row is one site's own.
    for label in spec.labels if spec.traits.independent and not mechanism_of(spec).shares_noise else ():
        holders = [name for name, held in labels.items() if label in held]
        if len(holders) == 1:
            found.append(f"The secure sum does not hide the head's row for {label!r}, which only {holders[0]} trains.")
        elif len(holders) == 2 < len(labels):
            found.append(f"Only {' and '.join(holders)} train the head's row for {label!r}, so each sees the other's.")
    largest = max(sizes, key=sizes.__getitem__)
    if (share := sizes[largest] / sum(sizes.values())) >= _DOMINANT:
        found.append(f"{largest} has {share:.0%} of the weight, so the secure sum is close to its own update.")
    if scoring:
        found.append("The secure sum does not hide scores: each site that releases them sends its own.")
    return found
