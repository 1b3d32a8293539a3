"""What a privacy officer reads: each job's plan before deciding, and what each run spent afterwards."""

import uuid
from typing import Literal

from silotune.errors import RefusalError
from silotune.io.logs import printable
from silotune.privacy.approvals import Application, Approvals, State
from silotune.privacy.budget import Budget, lifetime_of
from silotune.privacy.ledger import Ledger
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.policy import admit, score_policy
from silotune.schema.base import Strict
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

_SCORES = {
    "none": "",
    "noisy": " Noisy scores on the held-out file, within the same budget.",
    "releasable": " EXACT scores on the held-out file, {} times, which no guarantee covers.",
}


class JobRequest(Strict):
    format: Literal[1] = 1
    digest: str
    state: State
    asked: str
    plan: dict[str, str]
    """In words, by heading."""
    spec: JobSpec


class RunCost(Strict):
    run: str
    job: str | None
    population: str
    began: str
    mechanisms: list[str]
    steps: int
    epsilon: float | None
    """The run's guarantee, which is its budget."""
    lifetime_share: float | None
    """None where no bound holds."""


class Lifetime(Strict):
    unit: str
    epsilon: float
    delta: float
    used: float
    void: bool
    """Something was released with no guarantee, so the budget bounds nothing."""


class Statement(Strict):
    format: Literal[1] = 1
    paused: bool
    populations: dict[str, Lifetime]
    runs: list[RunCost]


def job_request(application: Application, site: Site, ledger: Ledger) -> JobRequest:
    spec = application.spec
    plan = {
        "Model": f"{spec.model}, for {spec.task}" + (f" into {spec.labels}" if spec.labels else ""),
        "Sites": ", ".join(spec.budgets),
        "Mechanism": spec.privacy.mechanism,
    }
    try:
        plan |= _terms(spec, site, ledger)
    except RefusalError as refusal:
        plan["Now refused"] = str(refusal)
    return JobRequest(
        digest=application.digest,
        state=application.state,
        asked=application.asked,
        plan={heading: printable(text)[:1000] for heading, text in plan.items()},
        spec=spec,
    )


def statement(site: Site, ledger: Ledger) -> Statement:
    approvals = Approvals(ledger)
    jobs = {run: each.digest for each in approvals.all() for run in each.runs}
    charged = ledger.populations()
    filters = {name: lifetime_of(ledger, site, name) for name in charged}
    with ledger.transaction() as db:
        rows = db.execute(
            "SELECT run, population, MIN(at), GROUP_CONCAT(DISTINCT mechanism), SUM(steps), "
            "MAX(noise_multiplier IS NULL) FROM events WHERE steps > 0 GROUP BY run, population ORDER BY MIN(id)"
        ).fetchall()
    runs = [
        RunCost(
            run=run,
            job=jobs.get(run),
            population=population,
            began=began,
            mechanisms=mechanisms.split(","),
            steps=steps,
            epsilon=limit.epsilon if (limit := ledger.job_filter(run)) else None,
            lifetime_share=None if unbounded else filters[population].used(ledger.events(population, run)),
        )
        for run, population, began, mechanisms, steps, unbounded in rows
    ]
    populations = {
        name: Lifetime(
            **population.model_dump(),
            used=filters[name].used(ledger.events(name)) if name in charged else 0.0,
            void=any(run.population == name and run.lifetime_share is None for run in runs),
        )
        for name, population in site.populations.items()
    }
    return Statement(paused=approvals.paused, populations=populations, runs=runs)


def _terms(spec: JobSpec, site: Site, ledger: Ledger) -> dict[str, str]:
    """For a run that began now."""
    dataset, mechanism = admit(spec, site), mechanism_of(spec)
    budget = Budget(ledger, site, spec, uuid.uuid4().hex) if mechanism.accounted else None
    account = budget.account() if budget else None
    stated = mechanism.guarantee(spec.privacy, dataset.unit_name, spec.budgets[site.name], account)
    steps, trusted = spec.site_rounds * spec.training.local_steps, mechanism.explain(stated).trusted_at_site
    if mechanism.isolates_rows and site.policy.arithmetic == "batched":
        trusted += " But the server is trusted not to craft its weights, since `arithmetic` is `batched`."
    trained = {"lora": f"LoRA of rank {spec.lora.rank}", "head": "The head alone", "full": "EVERY WEIGHT"}
    update = (
        "masked, though a server that feigns dropouts can isolate it"
        if spec.server.secure_sum
        else "which the server sees"
    )
    scores = _SCORES[score_policy(spec, site)].format(spec.evaluations)
    cost = "No bound. The lifetime budget would no longer hold."
    if budget and account:
        lifetime = lifetime_of(ledger, site, dataset.population)
        cost = (
            f"{account.lifetime_share:.1%} of the lifetime budget (epsilon {lifetime.epsilon:g}), of which "
            f"{lifetime.used(ledger.events(dataset.population)):.1%} is spent."
        )
        if spec.noise_floor < 1:
            cost += f" If feedback lowers the noise, at most {budget.most_of_lifetime():.1%}."
    return {
        "Data set": f"{spec.dataset}, of the population {dataset.population}",
        "Training": f"{trained[spec.training.mode]}: {steps:,} steps of about {spec.batch_size(dataset.size):,} units",
        "Guarantee": stated.statement,
        "Trusted": trusted,
        "Leaves": f"An update in each of {spec.site_rounds} rounds, {update}.{scores}",
        "Cost": cost,
    }
