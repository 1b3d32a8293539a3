"""Simulated sites, each with a site file and a policy like a real one."""

import logging
import zlib
from dataclasses import dataclass, field

from silotune.data.canaries import planted_records
from silotune.data.overlap import shared_records, unseen
from silotune.data.record import Record
from silotune.errors import InputError
from silotune.schema.audit import Canaries
from silotune.schema.job import POOLED, Job
from silotune.schema.site import Dataset, Policy, Population, RowSelection, Site
from silotune.server_app.partitions import Partition, read_partitions
from silotune.tasks import HeadTask, task_of

log = logging.getLogger(__name__)

POPULATION = "simulated"


@dataclass
class Simulation:
    sites: dict[str, Site] = field(default_factory=dict)
    rows: dict[str, dict[str, RowSelection]] = field(default_factory=dict)
    """By site, and then by the name of the file in which the site expects them."""
    digests: dict[str, str] = field(default_factory=dict)
    shared: dict[tuple[str, ...], int] = field(default_factory=dict)
    """How many training records each set of sites has in common."""
    held_out: dict[str, list[Record]] = field(default_factory=dict)
    """By the job's own sites, also where they are pooled. A run never reads these; an evaluation does."""
    unseen: dict[str, list[Record]] = field(default_factory=dict)
    """The same, without the units that some site is known to train on. Only a `unit_pattern` shows that: with plain
    ids, two sites may each have a patient 1."""
    records: list[Record] = field(default_factory=list)
    """All that the sites train on."""


def is_simulated(job: Job) -> bool:
    return job.split is not None or any(site.train for site in job.sites.values())


def simulate(job: Job) -> Simulation:
    """Empty where the sites are real."""
    if not is_simulated(job):
        return Simulation()
    partitions, digests = read_partitions(job)
    if job.only_site:
        if job.only_site not in partitions:
            raise InputError(
                f"`only_site` is '{job.only_site}', which is no site. Choose from {list(partitions)[:10]}."
            )
        partitions = {job.only_site: partitions[job.only_site]}
    _check(job, partitions)
    simulation = Simulation(digests=digests, records=[each for part in partitions.values() for each in part.train])
    derived = [name for name, part in partitions.items() if part.columns.unit_pattern]
    if not job.pooled:
        simulation.shared = shared_records({name: part.train for name, part in partitions.items()}, derived)
    simulation.held_out = {name: part.test for name, part in partitions.items() if part.test}
    trained = [record for name in derived for record in partitions[name].train]
    for name, records in simulation.held_out.items():
        simulation.unseen[name] = unseen(records, trained) if name in derived else records
    held = {POOLED: partitions} if job.pooled else {name: {name: part} for name, part in partitions.items()}
    for name, parts in held.items():
        simulation.sites[name] = _site(job, name, parts)
        simulation.rows[name] = {
            f"rows{_suffix(at)}.json": RowSelection(train=[r.row for r in part.train], test=[r.row for r in part.test])
            for at, part in enumerate(parts.values())
        }
    return simulation


def _check(job: Job, partitions: dict[str, Partition]) -> None:
    feedback = job.feedback
    grouped = any(part.columns.group for part in partitions.values())
    if feedback and (feedback.source, feedback.over) == ("sites", "groups") and not grouped:
        raise InputError("[feedback] over groups needs a column of them. Set `group` under [data].")
    if isinstance(task := task_of(job), HeadTask):
        for warning in task.warnings([record for part in partitions.values() for record in part.train]):
            log.warning("%s", warning)
    for name, part in partitions.items():
        if part.columns.unit and (both := {r.unit for r in part.train} & {r.unit for r in part.test}):
            log.warning(
                "Site '%s' has %d units in both its files. Its scores are flattered, and expose them.", name, len(both)
            )


def _suffix(part: int) -> str:
    return f"-{part + 1}" if part else ""


def _canaries(job: Job, name: str) -> Canaries | None:
    """Each site has its own, which it keeps when the sites are pooled."""
    if job.canaries is None:
        return None
    return Canaries(**job.canaries.model_dump() | {"seed": zlib.crc32(f"{job.canaries.seed}:{name}".encode())})


def _site(job: Job, name: str, parts: dict[str, Partition]) -> Site:
    """The policy is the strictest that admits the job, except where the operator's holding the data makes
    strictness pointless: scores may leave, and the server is trusted not to craft its weights.

    Only a pooled site has several parts.
    """
    given = job.site(name)
    planted = len(planted_records(job.canaries)) if job.canaries else 0
    size = given.size or sum(len({record.unit for record in part.train}) + planted for part in parts.values())
    names = [job.dataset, *(f"pooled-part{_suffix(at)}" for at in range(1, len(parts)))]
    datasets, populations = {}, {}
    for at, (origin, part) in enumerate(parts.items()):
        population, unit = POPULATION + _suffix(at), "patient" if part.columns.unit else "row"
        populations[population] = Population(
            epsilon=given.lifetime_epsilon or "unlimited",
            delta=job.privacy.delta,
            unit=unit,
            dishonest_sites=job.privacy.dishonest_sites,
        )
        datasets[names[at]] = Dataset(
            **part.columns.model_dump(exclude_unset=True),
            train=part.train_file,
            test=part.test_file or (part.train_file if len(parts) > 1 else None),
            population=population,
            size=size,
            rows=f"rows{_suffix(at)}.json",
            pooled_with=[] if at else names[1:],
            canaries=_canaries(job, origin),
        )
    scoring = job.evaluation.also(job.feedback.metric if job.feedback else None)
    policy = Policy(
        models=[job.model],
        max_delta=job.privacy.delta,
        mechanisms=[job.privacy.mechanism],
        evaluation=given.release,
        scorers=list(scoring.scorers().values()),
        full_fine_tuning=job.training.mode == "full",
        approval="automatic",
        max_rank=job.lora.rank,
        max_steps=job.rounds * job.training.local_steps,
        max_length=max(job.training.max_length, scoring.max_new_tokens),
    )
    return Site(
        format=1,
        name=name,
        log_causes=True,
        scorer_paths=job.scorer_paths,
        policy=policy,
        populations=populations,
        datasets=datasets,
        compute=job.compute,
    )
