"""What a job would cost, before anything is spent."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from silotune.privacy.budget import batch_size
from silotune.privacy.statement import guarantee
from silotune.schema.base import Strict
from silotune.schema.errors import InputError
from silotune.schema.run import SharedRecords
from silotune.server_app.jobs import load_job
from silotune.server_app.setup import Setup, prepare
from silotune.training.architecture import Architecture


class SitePlan(Strict):
    size: int
    size_declared: bool
    batch_size: int
    steps: int
    guarantee: str
    epsilon: float | None
    delta: float | None
    sample_rate: float | None
    noise_multiplier: float | None
    score_noise: float | None
    """The noise multiplier of each evaluation, at a site that adds noise to its scores."""
    order: int | None
    lifetime_share: float | None
    bytes_per_round: int
    """The weights to the site and its update back. An evaluation sends the weights once more."""


class JobPlan(Strict):
    format: Literal[1] = 1
    model: str
    rounds: int
    trainable_weights: int
    sites: dict[str, SitePlan]
    shared_records: list[SharedRecords]
    warnings: list[str]


def plan(job: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()) -> JobPlan:
    """Check a job and its files as `run` would, without loading the model's weights or writing anything."""
    setup = prepare(load_job(job, data_root, overrides))
    if not setup.simulation.sites:
        raise InputError("No site has a `train` file, so their sizes are unknown. Give each site its files.")
    size = Architecture.of(setup.job).size
    sites = {name: _site_plan(setup, name, size) for name in setup.simulation.sites}
    return JobPlan(
        model=setup.job.model,
        rounds=setup.job.rounds,
        trainable_weights=size,
        sites=sites,
        shared_records=setup.simulation.shared,
        warnings=[
            f"Site '{name}' has {site.size:,} units, too many for so large a delta. Lower `privacy.delta`."
            for name, site in sites.items()
            if site.delta and site.delta * site.size >= 1
        ],
    )


def _site_plan(setup: Setup, name: str, weights: int) -> SitePlan:
    job, spec, account = setup.job, setup.spec, setup.accounts[name]
    dataset = setup.simulation.sites[name].datasets[job.dataset]
    return SitePlan(
        size=dataset.size,
        size_declared=job.site(name).size is not None,
        batch_size=batch_size(spec, dataset.size),
        steps=spec.site_rounds * job.training.local_steps,
        guarantee=guarantee(job.privacy.mechanism, dataset.unit_name, job.budget(name), account).statement,
        bytes_per_round=weights * (4 + np.dtype(job.server.wire_dtype).itemsize),
        **{
            key: getattr(account, key, None)
            for key in ("epsilon", "delta", "sample_rate", "noise_multiplier", "score_noise", "order", "lifetime_share")
        },
    )
