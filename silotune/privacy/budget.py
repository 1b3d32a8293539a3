"""One job's claim on a site's budget: where the site file, the calibration and the ledger meet."""

from dataclasses import replace
from functools import partial
from typing import get_args

from silotune.errors import RefusalError
from silotune.privacy import exact
from silotune.privacy.accounting import Lifetime
from silotune.privacy.calibration import Demand, calibrate, within_lifetime
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.plan import Plan
from silotune.privacy.policy import score_policy
from silotune.privacy.schedule import Kind, Schedule
from silotune.privacy.stages import stage_plans
from silotune.privacy.statement import rounded_up
from silotune.schema.messages import Account, Event
from silotune.schema.settings import Stage
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec


def propose_schedule(
    spec: JobSpec,
    site: Site,
    lifetime: Lifetime,
    spent: list[Event],
    adapter_share: float | None = None,
    renyi: bool = False,
) -> Schedule:
    size, epsilon = site.datasets[spec.dataset].size, spec.budgets[site.name]
    releases = mechanism_of(spec).releases(spec, size)
    assert epsilon is not None
    assert releases is not None
    scores = spec.evaluation.budget_share if score_policy(spec, site) == "noisy" else 0.0
    if spec.stages:
        demands = [
            Demand(
                stage,
                releases.sample_rate if stage == "adapters" else 1.0,
                plan.rounds,
                plan.budget_share * (1 - scores),
            )
            for stage, plan in stage_plans(spec, adapter_share).items()
        ]
    else:
        demands = [Demand("local", releases.sample_rate, spec.site_rounds * releases.per_round, 1 - scores)]
    if scores:
        demands.append(Demand("scores", 1.0, spec.evaluations, scores))
    schedule = calibrate(epsilon, spec.privacy.delta, tuple(demands), spec.noise_floor, renyi)
    return within_lifetime(schedule, lifetime, spent, spec.noise_floor, partial(_in_the_widest_cohort, spec))


def account(spec: JobSpec, schedule: Schedule, lifetime: Lifetime, events: list[Event]) -> Account:
    planned, scores = schedule.planned, schedule.planned.get("scores")
    training = planned[_last_kind(schedule)]
    return Account(
        epsilon=schedule.epsilon,
        delta=schedule.delta,
        order=schedule.order,
        sample_rate=training.sample_rate,
        noise_multiplier=training.noise_multiplier,
        score_noise=scores.noise_multiplier if scores else None,
        events=events,
        budget_used=schedule.used(events),
        lifetime_share=lifetime.used([_in_the_widest_cohort(spec, *each) for each in planned.items()]),
        stages={stage: planned[stage] for stage in get_args(Stage) if stage in planned},
        epsilon_if_all_collude=epsilon_if_all_collude(spec, schedule),
    )


def most_of_lifetime(spec: JobSpec, schedule: Schedule, lifetime: Lifetime) -> float:
    """A bound on the share that a job can take, however feedback lowers the noise."""
    return min(1.0, lifetime.used(_at_most(spec, schedule)))


def lifetime_of(ledger: Ledger, site: Site, name: str) -> Lifetime:
    """A population's filters. Renaming the population in the site file must not make fresh ones."""
    if ledger.populations() - site.populations.keys():
        raise RefusalError("population", "The site file lacks a population of its ledger. The site must list it again.")
    return ledger.lifetime(name, site.populations[name])


class Budget:
    """Takes a job that `policy.admit` has passed. It never sees the site's data, and is the only source of plans."""

    def __init__(self, ledger: Ledger, site: Site, spec: JobSpec, run: str, adapter_share: float | None = None) -> None:
        self._ledger, self._spec = ledger, spec
        self._dataset = dataset = site.datasets[spec.dataset]
        self._job = Job(run, spec, dataset.population)
        self._lifetime = lifetime_of(ledger, site, dataset.population)
        self._schedule = ledger.schedule(self._job) or propose_schedule(
            spec,
            site,
            self._lifetime,
            ledger.events(dataset.population),
            adapter_share,
            ledger.approved_with_more_noise(spec),
        )

    def charge(
        self, round_: int, noise_factor: float, kind: Kind = "local", clip_norm: float | None = None, cohort: int = 1
    ) -> Plan | None:
        """Pay for a round, or for as much of it as is left. None if nothing is left."""
        if kind not in self._schedule.planned:
            raise RefusalError("stages", "This run began with another division of its budget. Keep to that one.")
        plan = self._plan(kind, noise_factor, clip_norm or self._spec.privacy.clip_norm, cohort)
        steps = self._ledger.charge(self._job, self._schedule, round_, kind, plan.event)
        return replace(plan, steps=steps) if steps else None

    def charge_scores(self, round_: int, norm: float) -> Plan:
        """Pay for one noisy sum over all held-out units, each of which adds a vector no longer than `norm`."""
        if planned := self._schedule.planned.get("scores"):
            plan = Plan(1, 1.0, planned.noise_multiplier, norm, self._spec.privacy.max_rows_per_unit, 1)
            if self._ledger.charge(self._job, self._schedule, round_, "scores", plan.event):
                return plan
        raise RefusalError("evaluation", "The budget for this job's scores is spent. Go on without them.")

    def is_spent(self, noise_factor: float) -> bool:
        kind: Kind = "calibration" if "calibration" in self._schedule.planned else _last_kind(self._schedule)
        wanted = self._plan(kind, noise_factor, 1.0, len(self._spec.budgets)).event
        return not self._ledger.steps_left(self._job, self._schedule, kind, wanted)

    def account(self) -> Account:
        events = self._ledger.events(self._job.population, self._job.run)
        return account(self._spec, self._schedule, self._lifetime, events)

    def _plan(self, kind: Kind, noise_factor: float, clip_norm: float, cohort: int) -> Plan:
        spec, planned, mechanism = self._spec, self._schedule.planned[kind], mechanism_of(self._spec)
        factor = 1.0 if mechanism.trusts_server else noise_factor
        if factor < spec.noise_floor:
            raise RefusalError("noise", "The request asks for less noise than the job's floor. Keep to the floor.")
        return Plan(
            self._dataset.size,
            planned.sample_rate,
            planned.noise_multiplier * factor,
            clip_norm,
            spec.privacy.max_rows_per_unit,
            planned.steps // spec.site_rounds if kind == "local" else 1,
            honest_sites=mechanism.honest_sites(spec.privacy, cohort),
            dishonest_sites=spec.privacy.dishonest_sites,
        )


def _last_kind(schedule: Schedule) -> Kind:
    """Of those that train."""
    return [kind for kind in schedule.planned if kind not in ("calibration", "scores")][-1]


def _in_the_widest_cohort(spec: JobSpec, kind: Kind, event: Event) -> Event:
    """A site's own share is least when all the job's sites take part. Scores are never summed over sites."""
    honest = 1 if kind == "scores" else mechanism_of(spec).honest_sites(spec.privacy, len(spec.budgets))
    return event.shared(honest, spec.privacy.dishonest_sites)


def _at_most(spec: JobSpec, schedule: Schedule) -> list[Event]:
    return [_in_the_widest_cohort(spec, *each) for each in schedule.at_most(spec.noise_floor).items()]


def epsilon_if_all_collude(spec: JobSpec, schedule: Schedule) -> float | None:
    """None where the other sites' honesty does not matter."""
    if not mechanism_of(spec).shares_noise:
        return None
    events = _at_most(spec, schedule)
    if not any(event.dishonest_sites for event in events):
        return schedule.epsilon
    return max(schedule.epsilon, rounded_up(exact.epsilon_of([e.if_all_collude for e in events], schedule.delta)))
