"""A trusted server's own account of a PowerDP job, beside the one that each site keeps."""

from collections.abc import Iterable

from silotune.privacy.calibration import NoiseCalibration, job_calibration
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.server_plan import ServerPlan
from silotune.schema.messages import Account, Event
from silotune.schema.spec import JobSpec


def server_calibration(spec: JobSpec) -> NoiseCalibration:
    epsilon = min(epsilon for epsilon in spec.budgets.values() if epsilon)
    return job_calibration(epsilon, spec.privacy.delta, spec.privacy.powerdp.rate, spec.rounds)


def server_plan(spec: JobSpec, accounts: Iterable[Account | None]) -> ServerPlan:
    """Each site has charged its own ledger for some noise, so the server adds the most that any of them asks for."""
    asked = [account.noise_multiplier for account in accounts if account]
    noise = max([server_calibration(spec).noise_multiplier, *asked])
    return ServerPlan(spec.privacy.powerdp, len(spec.budgets), noise, has_head=spec.task != "generation")


class ServerBudget:
    """The server knows no site's patients, so in its ledger each run is a population of its own."""

    def __init__(self, ledger: Ledger, spec: JobSpec, run: str) -> None:
        self._ledger, self._job = ledger, Job(run, spec, run)
        self._calibration = ledger.calibration(self._job) or server_calibration(spec)
        limit = self._calibration.filter
        ledger.lifetime(run, spec.privacy.powerdp.level, limit.epsilon, limit.delta, limit.order)

    def charge(self, round_: int, accounts: Iterable[Account | None]) -> ServerPlan | None:
        """Pay for a round's releases. None if nothing is left."""
        plan = server_plan(self._job.spec, accounts)
        return plan if self._ledger.charge(self._job, self._calibration, round_, plan.event) else None

    def events(self) -> list[Event]:
        return self._ledger.events(self._job.population)
