"""Turning a job's files into simulated sites, each with a site file and a policy like a real one.

Whoever runs a simulation holds the data, so here every unusable row is an error, with its text.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

from silotune.data.cells import fold
from silotune.data.overlap import shared_records
from silotune.data.partition import hold_out, partition, take_units
from silotune.data.record import Record
from silotune.data.records import supervised, to_records
from silotune.data.table import read_table
from silotune.schema.columns import Columns
from silotune.schema.errors import InputError, nearest
from silotune.schema.job import Job, JobSite
from silotune.schema.run import SharedRecords
from silotune.schema.site import Dataset, Policy, Population, RowSelection, Site

log = logging.getLogger(__name__)

POPULATION, ROWS_FILE = "simulated", "rows.json"


@dataclass(frozen=True)
class Share:
    """One site's records, and where they come from."""

    columns: Columns
    train_file: str
    test_file: str | None
    train: list[Record]
    test: list[Record]


@dataclass
class Simulation:
    sites: dict[str, Site] = field(default_factory=dict)
    rows: dict[str, RowSelection] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    headers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    shared: list[SharedRecords] = field(default_factory=list)


def is_simulated(job: Job) -> bool:
    return job.split is not None or any(site.train for site in job.sites.values())


def simulate(job: Job) -> Simulation:
    simulation = Simulation()
    shares = _split(job, simulation) if job.split else {name: _own_files(job, name, simulation) for name in job.sites}
    shares = {name: _narrow(job, name, share) for name, share in shares.items()}
    if job.task == "multi-label":
        _check_labels(job, shares)
    for name, share in shares.items():
        simulation.sites[name] = _site(job, name, _spelt_out(job, share, simulation.headers[share.train_file]))
        simulation.rows[name] = RowSelection(train=[r.row for r in share.train], test=[r.row for r in share.test])
        if share.columns.unit and (both := {r.unit for r in share.train} & {r.unit for r in share.test}):
            log.warning(
                "Site '%s' has %d units in both its files. Its scores are flattered, and expose them.", name, len(both)
            )
    derived = [name for name, share in shares.items() if share.columns.unit_pattern]
    for names, count in shared_records({name: share.train for name, share in shares.items()}, derived).items():
        proved = job.privacy.mechanism == "dp-sgd"
        epsilon = math.fsum(job.budget(name) or 0.0 for name in names) if proved else None
        delta = len(names) * job.privacy.delta if proved else None
        simulation.shared.append(SharedRecords(sites=list(names), count=count, epsilon=epsilon, delta=delta))
    return simulation


def _read(job: Job, source: str | None, columns: Columns, simulation: Simulation) -> tuple[list[Record], list[str]]:
    """The records, and for each its value in the column that the job splits by."""
    if source is None:
        return [], []
    table = read_table(source, columns)
    simulation.digests[source], simulation.headers[source] = table.digest(), table.columns
    records = to_records(table, columns, job.task, job.labels, strict=True).records
    if not (job.split and job.split.method == "column" and job.split.column):
        return records, []
    as_text = Columns(text=f"{{{job.split.column}}}", map=columns.map)
    values = to_records(table, as_text, "classification", [], strict=False, labelled=False).records
    by_row = {record.row: record.text for record in values}
    return records, [by_row.get(record.row, "") for record in records]


def _own_files(job: Job, name: str, simulation: Simulation) -> Share:
    site = job.sites[name]
    if site.train is None:
        raise InputError(f"[sites.{name}] has no `train` file. A simulation needs one for each site.")
    columns, test_file = site.over(job.data), None if job.holdout else site.test
    train, test = (_read(job, source, columns, simulation)[0] for source in (site.train, test_file))
    return Share(columns, site.train, test_file, train, test)


def _split(job: Job, simulation: Simulation) -> dict[str, Share]:
    split = job.split
    assert split is not None
    columns, test_file = job.data.over(Columns()), None if job.holdout else split.test
    train, train_values = _read(job, split.train, columns, simulation)
    test, test_values = _read(job, test_file, columns, simulation)
    dealt = partition(train, test, split, job.seed, train_values=train_values, test_values=test_values)
    for name in job.sites.keys() - dealt.keys():
        fix = f"Did you mean '{guess}'?" if (guess := nearest(name, dealt)) else f"It makes {list(dealt)[:10]}."
        raise InputError(f"[sites.{name}] is not one of the sites that [split] makes. {fix}")
    train_rows, test_rows = ({record.row: record for record in records} for records in (train, test))
    return {
        name: Share(columns, split.train, test_file, [train_rows[r] for r in rows], [test_rows[r] for r in held])
        for name, (rows, held) in dealt.items()
    }


def _narrow(job: Job, name: str, share: Share) -> Share:
    site, train, test = job.site(name), share.train, share.test
    if job.holdout:
        train, test = hold_out(train, job.holdout, job.seed)
    train = take_units(train, site.max_train_units, job.seed) if site.max_train_units else train
    test = take_units(test, site.max_test_units, job.seed) if site.max_test_units else test
    if not train:
        raise InputError(f"Site '{name}' has no rows to train on. Check its file, the filters and `holdout`.")
    test_file = share.train_file if job.holdout else share.test_file
    return replace(share, train=train, test=test, test_file=test_file if test else None)


def _check_labels(job: Job, shares: dict[str, Share]) -> None:
    held = {name: supervised(share.columns, job.labels) for name, share in shares.items()}
    for label in job.labels:
        if not any(label in labels for labels in held.values()):
            raise InputError(f"No site supervises the label '{label}'. Add it to a site's `labels`, or remove it.")


def _spelt_out(job: Job, share: Share, header: tuple[str, ...]) -> Share:
    """A site reads only the columns that its file names, so the reader's defaults are written down for it."""
    columns, present = share.columns, {fold(name) for name in header}
    given: dict[str, Any] = {"text": "{text}"}
    if job.task != "generation":
        given |= {"label": "label"} if job.task == "classification" else {"labels": job.labels}
    elif columns.messages or (not (columns.text or columns.prompt or columns.response) and "messages" in present):
        given = {"messages": "messages"}
    elif columns.prompt or columns.response or (not columns.text and {"prompt", "response"} <= present):
        given = {"prompt": "{prompt}", "response": "{response}"}
    unused = {"label", "labels"} if job.task == "generation" else None
    return replace(share, columns=Columns(**given | columns.model_dump(exclude=unused, exclude_unset=True)))


def _site(job: Job, name: str, share: Share) -> Site:
    """The policy is the strictest that admits the job, except where the operator's holding the data makes
    strictness pointless: scores may leave, and the server is trusted not to craft its weights."""
    given: JobSite = job.site(name)
    lifetime = given.lifetime_epsilon or job.budget(name) or 1.0
    unit = "patient" if share.columns.unit else "row"
    dataset = Dataset(
        **share.columns.model_dump(exclude_unset=True),
        train=share.train_file,
        test=share.test_file,
        population=POPULATION,
        size=given.size or len({record.unit for record in share.train}),
        rows=ROWS_FILE,
    )
    policy = Policy(
        models=[job.model],
        max_delta=job.privacy.delta,
        mechanisms=[job.privacy.mechanism],
        evaluation="releasable",
        arithmetic="batched",
        max_rank=job.lora.rank,
        max_steps=job.rounds * job.training.local_steps,
        max_length=job.training.max_length,
    )
    return Site(
        format=1,
        name=name,
        policy=policy,
        populations={POPULATION: Population(epsilon=lifetime, delta=job.privacy.delta, unit=unit)},
        datasets={job.dataset: dataset},
        compute=job.compute,
    )
