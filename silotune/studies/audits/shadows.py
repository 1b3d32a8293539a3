"""An attacker's imitation of a run, on records of their choosing. It stays in memory, and is charged to no ledger."""

from collections.abc import Sequence

from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import Plan, StepPlan
from silotune.protocol.update import Update
from silotune.strategies.averaging import ServerOptimizer, mean_update
from silotune.studies.audits.subject import Holder, Subject
from silotune.training.architecture import Weights
from silotune.training.learner import Unit
from silotune.training.trainer import train
from silotune.training.weights import initial_weights


def train_shadow(subject: Subject, shares: Sequence[Sequence[Unit]], number: int) -> Weights:
    """The sites' own training and defences, under plain averaging. `shares` are the units at each holder."""
    recipe, architecture = subject.recipe, subject.architecture
    weights, server = initial_weights(architecture, recipe.seed), ServerOptimizer(recipe.server)
    for round_ in range(1, recipe.rounds + 1):
        updates = []
        for holder, units in zip(subject.holders, shares, strict=True):
            if units:
                plan, labels = _plan(subject, holder, len(units), number, round_), subject.labels(holder)
                change = train(subject.learner, weights, units, plan, round_, labels)
                updates.append(Update(change, len(units), [label in labels for label in recipe.labels]))
        weights = server.apply(weights, mean_update(updates, architecture.head_tensors))
    return weights


def _plan(subject: Subject, holder: Holder, size: int, number: int, round_: int) -> StepPlan:
    """A unit is used as often as it was in the run, and under the same noise."""
    recipe, declared = subject.recipe, holder.dataset.size
    rate, steps, privacy = recipe.batch_size(declared) / declared, recipe.training.local_steps, recipe.privacy
    if not mechanism_of(recipe).clips_units:
        batch = max(1, round(rate * size))
        return PlainPlan(batch, steps, (recipe.seed, number), (round_ - 1) * steps, privacy.max_rows_per_unit)
    events = holder.claim.events if holder.claim else ()
    noise = next((event.noise_multiplier for event in events if event.sample_rate == rate), 1.0)
    return Plan(size, rate, noise, privacy.clip_norm, privacy.max_rows_per_unit, steps)
