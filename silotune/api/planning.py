"""What a job would cost, before anything is spent."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from silotune.api.model_lock import model_lock
from silotune.data.cells import listed
from silotune.errors import InputError
from silotune.privacy.mechanisms import mechanism_of, weakest_meaning
from silotune.privacy.policy import score_policy
from silotune.privacy.secure_sum import WORD, not_hidden
from silotune.privacy.server_budget import server_plan
from silotune.privacy.stages import adapter_shares, stage_plans
from silotune.privacy.statement import server_noise, stages_in_words
from silotune.schema.base import Strict
from silotune.schema.messages import Event
from silotune.schema.run import Guarantee, ServerNoise, SharedRecords, StagePlan
from silotune.schema.settings import Stage
from silotune.server_app.jobs import load_job
from silotune.server_app.prospects import Prospects, in_words, prospects
from silotune.server_app.setup import Setup, prepare
from silotune.tasks import task_of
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
    epsilon_if_all_collude: float | None = None
    """Under shared noise: what holds even if every other site is dishonest."""
    events: list[Event] = []
    """In stages: the releases that each plans."""


class JobPlan(Strict):
    """What a job would do at each site: its noise, steps, epsilon and traffic."""

    format: Literal[1] = 1
    model: str
    rounds: int
    trainable_weights: int
    sites: dict[str, SitePlan]
    shared_records: list[SharedRecords]
    warnings: list[str]
    server_noise: ServerNoise | None = None
    stages: dict[Stage, StagePlan] = {}
    notes: list[str] = []
    """What was chosen, and whom the guarantee trusts."""
    prospects: Prospects | None = None


@model_lock()
def plan(job: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()) -> JobPlan:
    """Check a job and its files as `run` would, without loading the model's weights or writing anything."""
    setup = prepare(load_job(job, data_root, overrides))
    if not setup.simulation.sites:
        raise InputError("No site has a `train` file, so their sizes are unknown. Use `silotune federation ask`.")
    architecture, spec, server = Architecture.of(setup.job), setup.spec, setup.job.server
    size, stages = architecture.size, stage_plans(spec, setup.adapter_share) if spec.stages else {}
    shapes = shapes_of(architecture, spec.trains_a)
    if head_alone := bool(stages) and "adapters" not in stages:
        shapes = {name: shapes[name] for name in architecture.head_tensors}
    trained = sum(map(math.prod, shapes.values()))
    seeded_a = not (spec.trains_a or setup.job.strategy == "fedsvd" or (spec.stages and spec.stages.fit_a))
    down = trained if (head_alone or seeded_a) and not setup.job.start_from else size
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
    expected = prospects(setup)
    said, doubts = in_words(expected, setup)
    return JobPlan(
        model=setup.job.model,
        rounds=setup.job.rounds,
        trainable_weights=trained,
        sites=sites,
        shared_records=setup.shared_records,
        stages=stages,
        notes=_meaning(setup) + _stage_notes(setup, stages) + _sharing_notes(setup) + said,
        warnings=warnings + setup.cut + doubts,
        prospects=expected,
        server_noise=noise,
    )


def _labels(setup: Setup) -> dict[str, Sequence[str]]:
    spec, sites = setup.spec, setup.simulation.sites
    return {name: task_of(spec).supervised(site.datasets[spec.dataset]) for name, site in sites.items()}


def _not_hidden(setup: Setup) -> list[str]:
    spec, sites = setup.spec, setup.simulation.sites
    scoring = [name for name, site in sites.items() if score_policy(spec, site) != "none"]
    return not_hidden(
        spec, {name: site.datasets[spec.dataset].size for name, site in sites.items()}, _labels(setup), scoring
    )


def _guarantee(setup: Setup, name: str) -> Guarantee:
    job, unit = setup.job, setup.simulation.sites[name].datasets[setup.job.dataset].unit_name
    return mechanism_of(job).guarantee(job.privacy, unit, job.budget(name), setup.accounts[name])


def _meaning(setup: Setup) -> list[str]:
    said = weakest_meaning({name: _guarantee(setup, name) for name in setup.simulation.sites})
    return [said] if said else []


def _stage_notes(setup: Setup, stages: dict[Stage, StagePlan]) -> list[str]:
    if not stages:
        return []
    notes = [stages_in_words(stages)]
    if len(adapter_shares(setup.spec)) > 1:
        why = "enough for the adapters to pay" if "adapters" in stages else "too small for the adapters to help"
        notes.append(f"The sites' sizes and budgets are {why}. `stages.adapter_share` overrides that choice.")
    return notes


def _sharing_notes(setup: Setup) -> list[str]:
    """The condition, and the noise in the sum beside what `dp-sgd` would give, which for some labels is less."""
    spec, mechanism, labels = setup.spec, mechanism_of(setup.spec), _labels(setup)
    if not mechanism.shares_noise:
        return []
    shared = (len(labels) / mechanism.honest_sites(spec.privacy, len(labels))) ** 0.5
    notes = [
        str(mechanism.explain(mechanism.guarantee(spec.privacy, "", None, next(iter(setup.accounts.values())))).trust),
        f"The sum has {shared:.2f} times the noise that one site needs. With each site's own noise it would have "
        f"{len(labels) ** 0.5:.2f} times.",
    ]
    holders = Counter(label for held in labels.values() for label in held)
    if worse := [label for label in spec.outputs if holders[label] ** 0.5 < shared]:
        notes.append(
            f"So few sites supervise {listed(worse)} that with each site's own noise those rows of the head would have "
            f"less: {max(holders[label] for label in worse) ** 0.5:.2f} times, at most."
        )
    return notes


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
        batch_size=round(account.sample_rate * dataset.size)
        if account and spec.stages
        else spec.batch_size(dataset.size),
        events=list(account.stages.values()) if account else [],
        lifetime_share=account.lifetime_share if account and job.site(name).lifetime_epsilon else None,
        steps=spec.site_rounds * job.training.local_steps,
        guarantee=_guarantee(setup, name).statement,
        bytes_per_round=traffic,
        **{
            key: getattr(account, key, None)
            for key in (
                "epsilon",
                "delta",
                "sample_rate",
                "noise_multiplier",
                "score_noise",
                "order",
                "epsilon_if_all_collude",
            )
        },
    )
