"""One job's claim on a site's budget: where the site file, the calibration and the ledger meet."""

from silotune.errors import RefusalError
from silotune.privacy.accounting import Filter
from silotune.privacy.calibration import NoiseCalibration, calibrate
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.plan import Plan
from silotune.privacy.policy import score_policy
from silotune.schema.messages import Account, Event
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec


def propose_calibration(spec: JobSpec, site: Site, lifetime: Filter, spent: list[Event]) -> NoiseCalibration:
    size, epsilon = site.datasets[spec.dataset].size, spec.budgets[site.name]
    assert epsilon is not None
    releases = mechanism_of(spec).releases(spec, size)
    assert releases is not None
    rate, steps, share = releases.sample_rate, spec.site_rounds * releases.per_round, spec.evaluation.budget_share
    evaluations = spec.evaluations if score_policy(spec, site) == "noisy" else 0
    return calibrate(epsilon, spec.privacy.delta, rate, steps, spec.noise_floor, lifetime, spent, evaluations, share)


def account(calibration: NoiseCalibration, lifetime: Filter, events: list[Event]) -> Account:
    return Account(
        epsilon=calibration.filter.epsilon,
        delta=calibration.filter.delta,
        order=calibration.filter.order,
        sample_rate=calibration.sample_rate,
        noise_multiplier=calibration.noise_multiplier,
        score_noise=calibration.score_noise,
        events=events,
        budget_used=calibration.filter.used(events),
        lifetime_share=lifetime.used(calibration.events),
    )


def lifetime_of(ledger: Ledger, site: Site, name: str) -> Filter:
    """A population's filter. Renaming the population in the site file must not make a fresh one."""
    if ledger.populations() - site.populations.keys():
        raise RefusalError("population", "The site file lacks a population of its ledger. The site must list it again.")
    population = site.populations[name]
    return ledger.lifetime(name, population.unit, population.epsilon, population.delta)


class Budget:
    """Takes a job that `policy.admit` has passed. It never sees the site's data, and is the only source of plans."""

    def __init__(self, ledger: Ledger, site: Site, spec: JobSpec, run: str) -> None:
        self._ledger, self._spec = ledger, spec
        self._dataset = dataset = site.datasets[spec.dataset]
        self._job = Job(run, spec, dataset.population)
        self._lifetime = lifetime_of(ledger, site, dataset.population)
        self._calibration = ledger.calibration(self._job) or propose_calibration(
            spec, site, self._lifetime, ledger.events(dataset.population)
        )

    def charge(self, round_: int, noise_factor: float) -> Plan | None:
        """Pay for a round, or for as much of it as is left. None if nothing is left."""
        calibration, privacy = self._calibration, self._spec.privacy
        noise = self._noise(noise_factor)
        releases = calibration.steps // self._spec.site_rounds
        wanted = Event(sample_rate=calibration.sample_rate, noise_multiplier=noise, steps=releases)
        steps = self._ledger.charge(self._job, calibration, round_, wanted)
        if not steps:
            return None
        return Plan(
            self._dataset.size, calibration.sample_rate, noise, privacy.clip_norm, privacy.max_rows_per_unit, steps
        )

    def charge_scores(self, round_: int, norm: float) -> Plan:
        """Pay for one noisy sum over all held-out units, each of which adds a vector no longer than `norm`."""
        noise = self._calibration.score_noise
        if noise is None or not self._ledger.charge_scores(self._job, self._calibration, round_):
            raise RefusalError("evaluation", "The budget for this job's scores is spent. Go on without them.")
        return Plan(1, 1.0, noise, norm, self._spec.privacy.max_rows_per_unit, 1)

    def is_spent(self, noise_factor: float) -> bool:
        return not self._ledger.steps_left(self._job, self._calibration, self._noise(noise_factor))

    def account(self) -> Account:
        return account(self._calibration, self._lifetime, self._ledger.events(self._job.population, self._job.run))

    def most_of_lifetime(self) -> float:
        """A bound on the share that the job can take, however feedback lowers the noise."""
        calibration, lifetime = self._calibration, self._lifetime
        lowest = Event(
            sample_rate=calibration.sample_rate,
            noise_multiplier=calibration.noise_multiplier * self._spec.noise_floor,
            steps=calibration.steps,
        )
        return min(1.0, lifetime.used([lowest, *calibration.scoring(calibration.evaluations)]))

    def _noise(self, factor: float) -> float:
        if mechanism_of(self._spec).trusts_server:
            return self._calibration.noise_multiplier
        if factor < self._spec.noise_floor:
            raise RefusalError("noise", "The request asks for less noise than the job's floor. Keep to the floor.")
        return self._calibration.noise_multiplier * factor
