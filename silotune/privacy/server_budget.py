"""A trusted server's own account of a PowerDP job, beside the one that each site keeps."""

from collections.abc import Iterable
from dataclasses import replace

from silotune.privacy.calibration import Demand, calibrate
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.schedule import Schedule
from silotune.privacy.server_plan import ServerPlan
from silotune.schema.messages import Account, Event
from silotune.schema.site import Population
from silotune.schema.spec import JobSpec


def server_schedule(spec: JobSpec) -> Schedule:
    epsilon = min(epsilon for epsilon in spec.budgets.values() if epsilon)
    return calibrate(epsilon, spec.privacy.delta, (Demand("local", spec.privacy.powerdp.rate, spec.rounds, 1.0),))


def server_plan(spec: JobSpec, accounts: Iterable[Account | None]) -> ServerPlan:
    """Each site has charged its own ledger for some noise, so the server adds the most that any of them asks for."""
    asked = [account.noise_multiplier for account in accounts if account]
    noise = max([server_schedule(spec).planned["local"].noise_multiplier, *asked])
    return ServerPlan(spec.privacy.powerdp, len(spec.budgets), noise, has_head=not spec.traits.generates)


class ServerBudget:
    """The server knows no site's patients, so in its ledger each run is a population of its own."""

    def __init__(self, ledger: Ledger, spec: JobSpec, run: str) -> None:
        self._ledger, self._job = ledger, Job(run, spec, run)
        held = ledger.schedule(self._job)
        self._schedule = held or server_schedule(spec)
        if held is None:
            ledger.lifetime(run, Population(epsilon="unlimited", unit=spec.privacy.powerdp.level))

    def charge(self, round_: int, accounts: Iterable[Account | None]) -> ServerPlan | None:
        """Pay for a round's releases. None if nothing is left."""
        plan = server_plan(self._job.spec, accounts)
        noise = max(plan.noise_multiplier, self._schedule.planned["local"].noise_multiplier)
        plan = replace(plan, noise_multiplier=noise)
        return plan if self._ledger.charge(self._job, self._schedule, round_, "local", plan.event) else None

    def events(self) -> list[Event]:
        return self._ledger.events(self._job.population)
