"""One job's claim on a site's budget: where the site file, the calibration and the ledger meet."""

from silotune.privacy.accounting import Filter
from silotune.privacy.calibration import Terms, calibrate
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.plan import Plan
from silotune.schema.errors import RefusalError
from silotune.schema.messages import Account, Event
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

_DEFAULT_BATCH_SHARE = 0.2
_DEFAULT_BATCH_LIMIT = 512


def batch_size(spec: JobSpec, size: int) -> int:
    """Expected units a step, from the declared size."""
    default = min(max(1, round(_DEFAULT_BATCH_SHARE * size)), _DEFAULT_BATCH_LIMIT)
    return min(spec.training.batch_size or default, size)


def propose_terms(spec: JobSpec, site: Site, lifetime: Filter, spent: list[Event]) -> Terms:
    size, epsilon = site.datasets[spec.dataset].size, spec.budgets[site.name]
    assert epsilon is not None
    steps = spec.site_rounds * spec.training.local_steps
    return calibrate(
        epsilon, spec.privacy.delta, batch_size(spec, size) / size, steps, spec.noise_floor, lifetime, spent
    )


def account(terms: Terms, lifetime: Filter, events: list[Event]) -> Account:
    return Account(
        epsilon=terms.filter.epsilon,
        delta=terms.filter.delta,
        order=terms.filter.order,
        sample_rate=terms.sample_rate,
        noise_multiplier=terms.noise_multiplier,
        events=events,
        budget_used=terms.filter.used(events),
        lifetime_share=lifetime.used([terms.event]),
    )


class Budget:
    """Takes a job that `policy.admit` has passed. It never sees the site's data."""

    def __init__(self, ledger: Ledger, site: Site, spec: JobSpec, run: str) -> None:
        self._ledger, self._spec = ledger, spec
        self._dataset = dataset = site.datasets[spec.dataset]
        self._job = Job(run, spec, dataset.population)
        population = site.populations[dataset.population]
        self._lifetime = ledger.lifetime(dataset.population, population.unit, population.epsilon, population.delta)
        self._terms = ledger.terms(self._job) or propose_terms(
            spec, site, self._lifetime, ledger.events(dataset.population)
        )

    def charge(self, round_: int, noise_factor: float) -> Plan | None:
        """Pay for a round, or for as much of it as is left. The only way to get a plan; None if nothing is left."""
        terms, privacy = self._terms, self._spec.privacy
        noise = self._noise(noise_factor)
        wanted = Event(sample_rate=terms.sample_rate, noise_multiplier=noise, steps=self._spec.training.local_steps)
        steps = self._ledger.charge(self._job, terms, round_, wanted)
        if not steps:
            return None
        return Plan(self._dataset.size, terms.sample_rate, noise, privacy.clip_norm, privacy.max_rows_per_unit, steps)

    def is_spent(self, noise_factor: float) -> bool:
        return not self._ledger.steps_left(self._job, self._terms, self._noise(noise_factor))

    def account(self) -> Account:
        return account(self._terms, self._lifetime, self._ledger.events(self._job.population, self._job.run))

    def _noise(self, factor: float) -> float:
        if factor < self._spec.noise_floor:
            raise RefusalError("noise", "The request asks for less noise than the job's floor. Keep to the floor.")
        return self._terms.noise_multiplier * factor
