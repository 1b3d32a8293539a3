"""A lower bound on epsilon from one training run of its own (Steinke, Nasr and Jagielski, arXiv 2305.08846).

The canaries are gradients, far too long and each along its own axis. They are put in where a model's would be, and pass
through the trainer's own sampling, clipping and noise. No records join them, since those could only hide them.

Under shared noise the auditor is the server, and sees the secure sum of a cohort like the run's. It also controls as
many sites as the claim allows to be dishonest, and so they add no noise.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from silotune.data.record import Example, Record
from silotune.eval.attacks import epsilon_lower_bound
from silotune.privacy.mechanisms.base import RELEASE
from silotune.privacy.plan import GRID, Plan
from silotune.privacy.secure_sum import Masks, public_key
from silotune.privacy.stream import SecureStream
from silotune.protocol.masked import mask_release, unmask_releases
from silotune.schema.audit import EpsilonBound
from silotune.studies.audits.subject import Claim
from silotune.training.learner import Unit
from silotune.training.trainer import batch_total

CANARIES, GUESSES = 1000, 300
_LENGTH = 100.0
"""In clipping norms."""


class _GradientCanaries:
    def __init__(self, length: float, isolated: bool) -> None:
        self.isolated = isolated
        self._gradients = length * torch.eye(CANARIES)

    def of(self, units: Sequence[Unit]) -> torch.Tensor:
        return self._gradients[[unit[0].record.row for unit in units]]

    def unit_gradients(self, flat: torch.Tensor, units: Sequence[Unit]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if units:
            yield self.of(units), torch.ones(len(units))

    def use_less_memory(self) -> bool:
        return False


def audit_claim(claim: Claim, sites: list[str], clip_norm: float, stream: SecureStream | None = None) -> EpsilonBound:
    """Replays the events that were charged. `stream` is for tests."""
    stream = stream or SecureStream()
    right, weakened = (_right_guesses(claim, clip_norm, share, stream) for share in (1.0, 0.1))
    return EpsilonBound(
        sites=sites,
        claimed=claim.epsilon,
        delta=claim.delta,
        lower=epsilon_lower_bound(CANARIES, GUESSES, right, claim.delta),
        control=epsilon_lower_bound(CANARIES, GUESSES, weakened, claim.delta),
        canaries=CANARIES,
        guesses=GUESSES,
        right=right,
    )


def _right_guesses(claim: Claim, clip_norm: float, noise_share: float, stream: SecureStream) -> int:
    inside = (stream.uniform(CANARIES) <= 0.5).numpy()
    units = [[Example(Record(row, str(row)), ())] for row in np.flatnonzero(inside).tolist()]
    source, flat, scores = (
        _GradientCanaries(_LENGTH * clip_norm, claim.isolated),
        torch.zeros(CANARIES),
        np.zeros(CANARIES),
    )
    for event in claim.events:
        rate, noise = event.sample_rate, event.noise_multiplier * noise_share
        honest = round((event.noise_multiplier / event.if_all_collude.noise_multiplier) ** 2)
        plan = Plan(CANARIES // 2, rate, noise, clip_norm, 1, event.steps, stream, honest, event.dishonest_sites)
        for _ in range(plan.steps):
            sample = plan.sample(units)
            if claim.staged and rate == 1:
                # The centre and the head clip the factors of a product.
                ones = torch.ones(len(sample))
                total = plan.clip_and_sum_products(ones[:, None, None], source.of(sample)[:, None], ones)[0]
            else:
                total = batch_total(source, flat, sample, plan)
            if plan.dishonest_sites:
                seen = _secure_sum(plan, total) * noise / honest**0.5
            else:
                seen = plan.add_noise(total).double().numpy() * plan.expected_batch / clip_norm
            # The log-likelihood ratio of a canary that is sampled at this rate, against noise alone.
            sampled = np.log(rate) + (seen - 0.5) / noise**2
            scores += np.logaddexp(np.log1p(-rate), sampled) if rate < 1 else sampled
    order = np.argsort(scores)
    return int((~inside[order[: GUESSES // 2]]).sum() + inside[order[-GUESSES // 2 :]].sum())


def _secure_sum(plan: Plan, total: torch.Tensor) -> np.ndarray:
    """In deviations of one share. The first site holds the canaries, and the other honest ones no data."""
    totals = [total, *[torch.zeros_like(total)] * (plan.honest_sites - 1)]
    vectors = [*(plan.on_grid(each).numpy() for each in totals), *[np.zeros(CANARIES)] * (plan.dishonest_sites or 0)]
    keys = {str(at): X25519PrivateKey.generate() for at in range(len(vectors))}
    cohort = {name: public_key(key) for name, key in keys.items()}
    sent = [
        mask_release({RELEASE: vector}, Masks(name, key, cohort, "audit"))[RELEASE]
        for vector, (name, key) in zip(vectors, keys.items(), strict=True)
    ]
    return unmask_releases(sent) / GRID
