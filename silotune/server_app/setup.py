"""Everything that can be checked before a run exists. Nothing here writes a file or spends a budget."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.numpy

from silotune.data.canaries import in_tokens, make_canaries
from silotune.data.inspect.lengths import Ruler
from silotune.errors import InputError, RefusalError
from silotune.eval.scorers import load_scorers
from silotune.privacy.accounting import Lifetime, lifetime_filter
from silotune.privacy.budget import account, propose_schedule
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.policy import admit, score_policy
from silotune.privacy.schedule import Schedule
from silotune.schema.job import Job
from silotune.schema.messages import Account
from silotune.schema.run import EarlierRun, SharedRecords
from silotune.schema.spec import JobSpec
from silotune.server_app.adapters import open_adapter
from silotune.server_app.earlier import earlier_runs, earlier_weights
from silotune.server_app.simulation import POPULATION, Simulation, is_simulated, simulate
from silotune.server_app.tensorboard import check_tensorboard
from silotune.server_app.validation import Validator
from silotune.strategies.stages import choose_adapter_share
from silotune.training.architecture import Architecture, Weights
from silotune.training.assembly import check_checkpoint
from silotune.training.backbone import load_backbone
from silotune.training.hardware import choose_device
from silotune.training.streaming import check_streaming, streamed_layers
from silotune.training.weights import initial_weights


@dataclass(frozen=True)
class Setup:
    job: Job
    spec: JobSpec
    simulation: Simulation
    """Empty where the sites are real."""
    accounts: dict[str, Account | None]
    validator: Validator | None
    weights: Weights
    adapter_share: float | None
    """What the server will choose for simulated sites, in a job with stages."""
    shared_records: list[SharedRecords]
    earlier: list[EarlierRun]

    @cached_property
    def cut(self) -> list[str]:
        """What goes unread of the training texts. Only whoever holds them can count that."""
        job = self.job
        ruler = Ruler(job.training.max_length, job.model, job.cuts_texts)
        if self.simulation.sites or not job.cuts_texts:
            said = ruler.said(self.simulation.records)
        else:
            said = f"Any text over {ruler.limit:,} tokens is cut. Each site's trial says whether it has such texts."
        whole = job.traits.pools and not job.label_words
        fix = 'Set training.keep = "all" to read them whole.' if whole else "Raise `training.max_length` to read more."
        return [f"{said} {fix}"] if said else []

    @property
    def digests(self) -> dict[str, str]:
        """Of all that the job reads, apart from the base model."""
        digests = dict(self.simulation.digests)
        if self.job.validation and self.validator:
            digests[self.job.validation.file] = self.validator.digest
        if self.job.start_from:
            digests[self.job.start_from] = hashlib.sha256(safetensors.numpy.save(self.weights)).hexdigest()
        return digests

    def load_scorers(self, *, for_sites: bool) -> None:
        """A scorer that cannot load should say so before there is a run."""
        if self.validator:
            self.validator.scorers()
        if for_sites and any(score_policy(self.spec, site) != "none" for site in self.simulation.sites.values()):
            load_scorers(self.spec.evaluation, True, self.job.scorer_paths, choose_device(self.job.compute))


def prepare(job: Job) -> Setup:
    if job.tensorboard:
        check_tensorboard()
    if job.pooled and not is_simulated(job):
        raise InputError("`pooled` needs every site's files in one place. Give each site its files, or remove it.")
    simulation = simulate(job)
    spec = job.spec(list(simulation.sites))
    share, (schedules, accounts) = None, _rehearse(spec, simulation, None)
    if spec.stages and simulation.sites:
        sizes = {name: site.datasets[spec.dataset].size for name, site in simulation.sites.items()}
        share = choose_adapter_share(spec, sizes, accounts)
        schedules, accounts = _rehearse(spec, simulation, share)
    if job.validation and job.validation.file in simulation.digests:
        raise InputError(f"{job.validation.file} is both a site's file and the public validation file. Use another.")
    architecture = Architecture.of(job)
    architecture.encoder(job.training)
    if simulation.sites:
        check_streaming(job, architecture, job.compute)
    elif job.validation:
        streamed_layers(architecture, job.compute)
    if job.label_words:
        _check_language_model(job, simulation, architecture)
    if job.canaries:
        _check_canaries(job, simulation, architecture)
    weights, earlier = initial_weights(architecture, job.seed), []
    if job.start_from:
        adapter = open_adapter(Path(job.start_from))
        weights, earlier = earlier_weights(job, adapter, weights), earlier_runs(adapter)
    validator = Validator(job, job.validation) if job.validation else None
    shared = _shared(spec, simulation, schedules)
    return Setup(job, spec, simulation, accounts, validator, weights, share, shared, earlier)


def _check_language_model(job: Job, simulation: Simulation, architecture: Architecture) -> None:
    """Simulated sites will share this backbone. A coordinator has no use for one, and checks only the checkpoint."""
    if simulation.sites:
        load_backbone(architecture, job.compute)
    else:
        check_checkpoint(architecture, job.compute)


def _check_canaries(job: Job, simulation: Simulation, architecture: Architecture) -> None:
    if not simulation.sites:
        raise InputError("A real site plants its own canaries, in its site file. Remove [canaries] from the job.")
    encoder = architecture.encoder(job.training)
    for site in simulation.sites.values():
        for dataset in site.datasets.values():
            assert dataset.canaries is not None
            in_tokens(make_canaries(dataset.canaries), encoder)


def _rehearse(
    spec: JobSpec, simulation: Simulation, adapter_share: float | None
) -> tuple[dict[str, Schedule], dict[str, Account | None]]:
    """What each site will plan and answer, with a fresh ledger."""
    schedules, accounts = {}, dict[str, Account | None].fromkeys(simulation.sites)
    for name, site in simulation.sites.items():
        try:
            admit(spec, site)
            if mechanism_of(spec).accounted:
                population = site.populations[POPULATION]
                lifetime = Lifetime(lifetime_filter(population.lifetime_epsilon, population.delta))
                schedules[name] = propose_schedule(spec, site, lifetime, [], adapter_share)
                accounts[name] = account(spec, schedules[name], lifetime, [])
        except RefusalError as refusal:
            raise InputError(f"Site '{name}': {refusal}") from None
    return schedules, accounts


def _shared(spec: JobSpec, simulation: Simulation, schedules: dict[str, Schedule]) -> list[SharedRecords]:
    found = []
    for names, count in simulation.shared.items():
        bound = mechanism_of(spec).at_several_sites([schedules[n] for n in names if n in schedules], spec.noise_floor)
        epsilon, delta = bound if bound and bound[1] < 1 else (None, None)
        assumed = spec.privacy.dishonest_sites
        found.append(
            SharedRecords(sites=list(names), count=count, epsilon=epsilon, delta=delta, dishonest_sites=assumed)
        )
    return found
