"""What a job would cost, before anything is spent."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from silotune.api.model_lock import model_lock
from silotune.data.records import supervised
from silotune.errors import InputError
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.policy import score_policy
from silotune.privacy.secure_sum import WORD, not_hidden
from silotune.privacy.server_budget import server_plan
from silotune.privacy.statement import server_noise
from silotune.schema.base import Strict
from silotune.schema.run import ServerNoise, SharedRecords
from silotune.server_app.jobs import load_job
from silotune.server_app.setup import Setup, prepare
from silotune.training.architecture import Architecture
from silotune.training.weights import shapes_of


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
    server_noise: ServerNoise | None = None


@model_lock()
def plan(job: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()) -> JobPlan:
    """Check a job and its files as `run` would, without loading the model's weights or writing anything."""
    setup = prepare(load_job(job, data_root, overrides))
    if not setup.simulation.sites:
        raise InputError("No site has a `train` file, so their sizes are unknown. Use `silotune federation ask`.")
    size = Architecture.of(setup.job).size
    trained = sum(map(math.prod, shapes_of(Architecture.of(setup.job), setup.spec.trains_a).values()))
    down = trained if setup.job.strategy == "ffa-lora" and not setup.job.start_from else size
    server = setup.job.server
    traffic = 4 * down + (WORD if server.secure_sum else np.dtype(server.wire_dtype)).itemsize * trained
    sites = {name: _site_plan(setup, name, traffic) for name in setup.simulation.sites}
    warnings = [
        f"Site '{name}' has {site.size:,} units, too many for so large a delta. Lower `privacy.delta`."
        for name, site in sites.items()
        if site.delta and site.delta * site.size >= 1
    ]
    if server.secure_sum:
        warnings += _not_hidden(setup)
    noise = None
    if mechanism_of(setup.job).trusts_server:
        noise = server_noise(server_plan(setup.spec, setup.accounts.values()), size)
        warnings += _drowned(noise, setup.job.rounds)
    return JobPlan(
        model=setup.job.model,
        rounds=setup.job.rounds,
        trainable_weights=trained,
        sites=sites,
        shared_records=setup.simulation.shared,
        warnings=warnings,
        server_noise=noise,
    )


def _not_hidden(setup: Setup) -> list[str]:
    spec, sites = setup.spec, setup.simulation.sites
    datasets = {name: site.datasets[spec.dataset] for name, site in sites.items()}
    labels = {name: supervised(each, spec.labels) for name, each in datasets.items() if spec.task == "multi-label"}
    scoring = [name for name, site in sites.items() if score_policy(spec, site) != "none"]
    return not_hidden({name: each.size for name, each in datasets.items()}, labels, scoring)


def _drowned(noise: ServerNoise, rounds: int) -> list[str]:
    """Over a run, the signal adds up at best with the rounds, and the noise with their root."""
    excess = noise.noise_norm / (noise.signal_norm * math.sqrt(rounds))
    if excess <= 1:
        return []
    cause = f"Over the run, the noise is {excess:,.1f} times the most that the sites can move the model"
    if noise.settings.noise in ("paper", "output"):
        return [
            f'{cause}, and more sites do not lessen it. Expect the adapters to learn nothing. Use noise = "products".'
        ]
    return [
        f"{cause}. {noise.sites} sites are too few to expect that anything is learned; it would take about "
        f"{math.ceil(noise.sites * excess):,}. Train fewer weights, or use the mechanism dp-sgd."
    ]


def _site_plan(setup: Setup, name: str, traffic: int) -> SitePlan:
    job, spec, account = setup.job, setup.spec, setup.accounts[name]
    dataset = setup.simulation.sites[name].datasets[job.dataset]
    return SitePlan(
        size=dataset.size,
        size_declared=job.site(name).size is not None,
        batch_size=spec.batch_size(dataset.size),
        steps=spec.site_rounds * job.training.local_steps,
        guarantee=mechanism_of(job).guarantee(job.privacy, dataset.unit_name, job.budget(name), account).statement,
        bytes_per_round=traffic,
        **{
            key: getattr(account, key, None)
            for key in ("epsilon", "delta", "sample_rate", "noise_multiplier", "score_noise", "order", "lifetime_share")
        },
    )
