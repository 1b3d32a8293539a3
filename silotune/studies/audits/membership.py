"""Membership inference: can a unit that was trained on be told from one that was not?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silotune.errors import RunError
from silotune.eval.attacks import inference
from silotune.eval.evaluator import Evaluator
from silotune.progress import watcher
from silotune.schema.audit import Attack, Auditing, Inference, SiteMembership
from silotune.studies.audits.shadows import train_shadow
from silotune.studies.audits.subject import Subject
from silotune.training.architecture import Weights
from silotune.training.learner import Unit, group_units
from silotune.training.weights import initial_weights

LEAST_UNITS = 100
"""In each group. With fewer, an AUC's interval is wider than 0.16."""


@dataclass(frozen=True)
class Pool:
    """As many members as non-members from each site, so that the site says nothing. In random order."""

    units: list[Unit]
    member: np.ndarray
    holder: np.ndarray
    overlap: int
    """Held-out units that were left out, because they are in the training file too."""


def draw_pool(subject: Subject, settings: Auditing) -> Pool:
    generator, drawn, overlap = np.random.default_rng(settings.seed), [], 0
    for at, holder in enumerate(subject.holders):
        members, others = map(group_units, subject.examples(holder))
        names = {unit[0].record.unit for unit in members if holder.dataset.unit}
        texts, held_out = {example.ids for unit in members for example in unit}, len(others)
        others = [u for u in others if u[0].record.unit not in names and not all(e.ids in texts for e in u)]
        overlap += held_out - len(others)
        count = min(len(members), len(others), settings.units)
        for units, trained in ((members, True), (others, False)):
            drawn += [(units[index], trained, at) for index in generator.permutation(len(units))[:count]]
    drawn = [drawn[index] for index in generator.permutation(len(drawn))]
    member, holders = (np.array([each[side] for each in drawn]) for side in (1, 2))
    return Pool([each[0] for each in drawn], member, holders, overlap)


def attack(subject: Subject, pool: Pool, settings: Auditing) -> dict[str | None, SiteMembership]:
    """By site, and under None for all. A new classifier knows nothing, so only shadows can calibrate for it."""
    raw = _confidence(subject, subject.weights, pool.units)
    own = _standardised(raw, pool.holder)
    scores: dict[Attack, np.ndarray] = {"loss": own}
    blind = None
    if subject.recipe.traits.generates:
        blind = _confidence(subject, initial_weights(subject.architecture, 0), pool.units)
        scores["calibrated"], blind = _standardised(raw - blind, pool.holder), _standardised(blind, pool.holder)
    if settings.shadows:
        inside, confidences = _shadows(subject, pool, settings)
        seen, unseen = (np.mean(confidences, 0, where=side) for side in (inside, ~inside))
        scores.setdefault("calibrated", own - unseen)
        # The likelihood ratio of Carlini et al. (2022), with one variance for all. A few shadows say little about one
        # unit's gain from being trained on, so that is drawn towards the mean gain by as much as it is noise.
        gain = seen - unseen
        scatter = np.mean((confidences - np.where(inside, seen, unseen)) ** 2) * len(inside) / max(1, len(inside) - 2)
        trusted = max(0.0, 1 - 4 * scatter / len(inside) / max(gain.var(), 1e-12))
        gain = np.maximum(gain.mean() + trusted * (gain - gain.mean()), 1e-6)
        scores["shadow"] = gain * (own - confidences.mean(0))
        blind = unseen if blind is None else blind

    def among(chosen: np.ndarray) -> SiteMembership:
        def judged(values: np.ndarray) -> Inference:
            return inference(values[chosen & pool.member], values[chosen & ~pool.member])

        attacks = {name: judged(values) for name, values in scores.items()}
        return SiteMembership(
            members=int(chosen.sum()) // 2, attacks=attacks, blind=None if blind is None else judged(blind)
        )

    groups: dict[str | None, np.ndarray] = {None: np.ones(len(own), bool)}
    groups |= {holder.name: pool.holder == at for at, holder in enumerate(subject.holders)}
    return {name: among(chosen) for name, chosen in groups.items() if chosen.sum() >= 2 * LEAST_UNITS}


def _shadows(subject: Subject, pool: Pool, settings: Auditing) -> tuple[np.ndarray, np.ndarray]:
    """Each is trained on half of the pool, and the next on the other half. None knows who the members are."""
    generator, confidences = np.random.default_rng([settings.seed, 1]), []
    halves: list[np.ndarray] = []
    for number in range(settings.shadows):
        watcher().comparing(f"shadow model {number + 1} of {settings.shadows}")
        half = ~halves[-1] if number % 2 else generator.random(len(pool.units)) < 0.5
        shares = [
            [pool.units[i] for i in np.flatnonzero(half & (pool.holder == at))] for at in range(len(subject.holders))
        ]
        weights = train_shadow(subject, shares, number)
        halves.append(half)
        confidences.append(_standardised(_confidence(subject, weights, pool.units), pool.holder))
    return np.array(halves), np.array(confidences)


def _confidence(subject: Subject, weights: Weights, units: Sequence[Unit]) -> np.ndarray:
    """A unit's mean loss, negated; for a classifier as the log-odds of the right answer, which are nearer normal."""
    rows = [example for unit in units for example in unit]
    tallies = Evaluator(subject.learner, {}).measure(weights, rows).tallies["loss"]
    total, count = np.add.reduceat(tallies, np.cumsum([0, *map(len, units)])[:-1]).T
    if not np.isfinite(total).all():
        raise RunError("The losses of the model, or of a shadow, are not finite. Train it at a lower rate.")
    loss = np.maximum(total / np.maximum(count, 1), 1e-12)
    if subject.recipe.traits.numeric:
        return -np.log(loss)
    return -loss if subject.recipe.traits.generates else -loss - np.log(-np.expm1(-loss))


def _standardised(values: np.ndarray, holder: np.ndarray) -> np.ndarray:
    """Within each site. Sites differ in how hard their records are, and a shadow in how sure it is of itself."""
    result = np.empty_like(values)
    for at in np.unique(holder):
        own = values[holder == at]
        result[holder == at] = (own - own.mean()) / max(own.std(), 1e-12)
    return result
