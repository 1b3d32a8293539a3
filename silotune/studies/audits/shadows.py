"""An attacker's imitation of a run, on records of their choosing. It stays in memory, and is charged to no ledger."""

from collections.abc import Sequence

import numpy as np

from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import Plan, StepPlan
from silotune.privacy.stages import adapter_shares
from silotune.protocol.update import Update
from silotune.strategies.averaging import ServerOptimizer, mean_update
from silotune.strategies.noisy_sum import Contributor, Strength
from silotune.strategies.stages import StagedTraining
from silotune.studies.audits.subject import Holder, Subject
from silotune.training.architecture import Weights
from silotune.training.fitted_a import fitted_a, needs_fitting
from silotune.training.head_basis import Centre
from silotune.training.learner import Learner, Unit
from silotune.training.stage_sums import CENTRE, clip_norm, origin, stage_total, supervised
from silotune.training.trainer import train
from silotune.training.weights import initial_weights


def train_shadow(subject: Subject, shares: Sequence[Sequence[Unit]], number: int) -> Weights:
    """The sites' own training and defences, under plain averaging. `shares` are the units at each holder."""
    recipe, architecture = subject.recipe, subject.architecture
    if recipe.stages:
        return _in_stages(subject, shares)
    weights, server = initial_weights(architecture, recipe.seed), ServerOptimizer(recipe.server)
    for round_ in range(1, recipe.rounds + 1):
        updates = []
        for holder, units in zip(subject.holders, shares, strict=True):
            if units:
                plan, labels = _plan(subject, holder, len(units), number, round_), subject.labels(holder)
                change = train(subject.learner, weights, units, plan, round_, labels)
                updates.append(Update(change, len(units), [label in labels for label in recipe.outputs]))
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


def _in_stages(subject: Subject, shares: Sequence[Sequence[Unit]]) -> Weights:
    """The sites' own sums under the noise that they planned, and the server's own steps."""
    spec, architecture, learner = subject.recipe, subject.architecture, subject.learner
    held = [
        (holder, holder.schedule.planned, units)
        for holder, units in zip(subject.holders, shares, strict=True)
        if holder.schedule and units
    ]
    training, weights = StagedTraining(spec, architecture), initial_weights(architecture, spec.seed)
    training.adapter_share = adapter_shares(spec)[-1 if any("adapters" in planned for _, planned, _ in held) else 0]
    if architecture.head:
        training.state |= origin(learner)
    if needs_fitting(spec, architecture, weights):
        weights |= fitted_a(learner, weights)
    mechanism = mechanism_of(spec)
    honest = mechanism.honest_sites(spec.privacy, len(held))
    for round_ in range(1, spec.rounds + 1):
        stage, sent = training.stage(round_), training.to_train(round_, weights)
        centre = Centre.from_array(sent[CENTRE]) if CENTRE in sent else None
        learner = Learner(learner.backbone, spec, learner.cache, False, spec.trains_a, centre)
        total, cohort = np.zeros(training.length(round_)), {}
        for holder, planned, units in held:
            event, labels = planned[stage], subject.labels(holder)
            limits = (clip_norm(spec, stage), spec.privacy.max_rows_per_unit)
            plan = Plan(len(units), event.sample_rate, event.noise_multiplier, *limits, 1, honest_sites=honest)
            release = plan.on_grid(stage_total(learner, spec, stage, sent, units, plan))
            total += (
                release if mechanism.shares_noise else release * supervised(architecture, spec, stage, labels)
            ).numpy()
            cohort[holder.name] = Contributor(len(units), labels, event)
        strength = Strength.of(spec, cohort)
        if change := training.change(round_, weights, total, strength, strength):
            weights = {name: value + change[name] for name, value in weights.items()}
    return weights
