"""What a privacy officer reads: each job's plan before deciding, and what each run spent afterwards."""

import uuid
from pathlib import Path
from typing import Literal

from silotune.deploy.rehearsal import Rehearsal, rehearse
from silotune.errors import RefusalError
from silotune.io.logs import printable
from silotune.privacy.approvals import Application, Approvals, State
from silotune.privacy.budget import Budget, epsilon_if_all_collude, lifetime_of
from silotune.privacy.lifetime import conditions
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.policy import admit, score_policy
from silotune.privacy.stages import adapter_shares
from silotune.schema.base import Strict
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

_MOST_OF_THE_REST = 0.5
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
    trial: Rehearsal | None = None
    """The job tried on the site's own data, where that was asked for."""
    concerns: list[str] = []
    """Why approving it needs a confirmation."""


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
    dishonest_sites: int | None = None
    """Under shared noise, the most dishonest sites that its epsilon allows for."""
    epsilon_if_all_collude: float | None = None


class Lifetime(Strict):
    unit: str
    epsilon: float | None
    """None where the site file sets no limit."""
    delta: float
    used: float
    void: bool
    """Something was released with no guarantee, so the budget bounds nothing."""
    conditions: list[str] = []
    """What the budget rests on, and what it leaves out."""


class Statement(Strict):
    format: Literal[1] = 1
    paused: bool
    populations: dict[str, Lifetime]
    runs: list[RunCost]


def job_request(application: Application, site: Site, outbound: OutboundLog, folder: Path | None = None) -> JobRequest:
    """Given the site's `folder`, the job is also tried on its data."""
    spec, trial, concerns = application.spec, None, list[str]()
    plan = {
        "Model": f"{spec.model}, for {spec.task}" + (f" into {spec.labels}" if spec.labels else ""),
        "Sites": ", ".join(spec.budgets),
        "Mechanism": spec.privacy.mechanism,
    }
    if spec.range:
        plan["Model"] += f" from {spec.range[0]:g} to {spec.range[1]:g}"
    if spec.label_words:
        plan["Prompt"] = f"{spec.label_words.prompt!r}, with the words {list(spec.label_words.words.values())}"
    try:
        terms, of_the_rest = _terms(spec, site, outbound)
        plan, trial = plan | terms, rehearse(spec, site, folder) if folder else None
        concerns += trial.concerns if trial and mechanism_of(spec).accounted else []
        if of_the_rest > _MOST_OF_THE_REST:
            concerns.append(f"It can take {of_the_rest:.0%} of what is left of the lifetime budget.")
    except RefusalError as refusal:
        plan["Now refused"] = str(refusal)
    return JobRequest(
        digest=application.digest,
        state=application.state,
        asked=application.asked,
        plan={heading: printable(text)[:1000] for heading, text in plan.items()},
        spec=spec,
        trial=trial,
        concerns=concerns,
    )


def statement(site: Site, outbound: OutboundLog) -> Statement:
    ledger = outbound.ledger
    approvals = Approvals(ledger)
    jobs = {run: each for each in approvals.all() for run in each.runs}
    charged = ledger.populations()
    filters = {name: lifetime_of(ledger, site, name) for name in charged}
    with ledger.transaction() as db:
        rows = db.execute(
            "SELECT run, population, MIN(at), GROUP_CONCAT(DISTINCT mechanism), SUM(steps), "
            "MAX(noise_multiplier IS NULL), MIN(dishonest_sites) FROM events WHERE steps > 0 GROUP BY run, population "
            "ORDER BY MIN(id)"
        ).fetchall()
    runs = [
        RunCost(
            run=run,
            job=jobs[run].digest if run in jobs else None,
            population=population,
            began=began,
            mechanisms=mechanisms.split(","),
            steps=steps,
            epsilon=limit.epsilon if (limit := ledger.schedule_of(run)) else None,
            lifetime_share=None if unbounded else filters[population].used(ledger.events(population, run)),
            dishonest_sites=dishonest,
            epsilon_if_all_collude=epsilon_if_all_collude(jobs[run].spec, limit) if limit and run in jobs else None,
        )
        for run, population, began, mechanisms, steps, unbounded, dishonest in rows
    ]
    populations = {
        name: Lifetime(
            unit=population.unit,
            epsilon=None if population.epsilon == "unlimited" else population.epsilon,
            delta=population.delta,
            conditions=conditions(site, outbound, name),
            used=filters[name].used(ledger.events(name)) if name in charged else 0.0,
            void=any(run.population == name and run.lifetime_share is None for run in runs),
        )
        for name, population in site.populations.items()
    }
    return Statement(paused=approvals.paused, populations=populations, runs=runs)


def _terms(spec: JobSpec, site: Site, outbound: OutboundLog) -> tuple[dict[str, str], float]:
    """For a run that began now, with the most that it can take of the budget that is left. Where the server may divide
    the budget in several ways, the dearest counts."""
    dataset, mechanism, ledger = admit(spec, site), mechanism_of(spec), outbound.ledger
    shares = adapter_shares(spec) if spec.stages else (None,)
    budgets = [Budget(ledger, site, spec, uuid.uuid4().hex, share) for share in shares if mechanism.accounted]
    accounts = [budget.account() for budget in budgets]
    weakest = max(accounts, key=lambda account: account.epsilon_if_all_collude or 0, default=None)
    stated = mechanism.guarantee(spec.privacy, dataset.unit_name, spec.budgets[site.name], weakest)
    trusted = mechanism.explain(stated).trusted_at_site
    if mechanism.isolates_rows and site.policy.arithmetic == "batched":
        trusted += " But the server is trusted not to craft its weights, since `arithmetic` is `batched`."
    update = "which the server sees"
    if spec.server.secure_sum:
        update = "masked" if mechanism.shares_noise else "masked, though a server that feigns dropouts can isolate it"
    scores = _SCORES[score_policy(spec, site)].format(spec.evaluations)
    cost, of_the_rest = "No bound. The lifetime budget would no longer hold.", 0.0
    if accounts:
        lifetime = lifetime_of(ledger, site, dataset.population)
        most, spent = max(each.lifetime_share for each in accounts), lifetime.used(ledger.events(dataset.population))
        of_the_rest = min(1.0, most / max(1 - spent, 1e-9))
        cost = (
            f"{'Up to ' * (len(shares) > 1)}{most:.1%} of the lifetime budget (epsilon {lifetime.filter.epsilon:g}), "
            f"of which {spent:.1%} is spent."
        )
        if spec.noise_floor < 1:
            cost += f" If feedback lowers the noise, at most {max(each.most_of_lifetime() for each in budgets):.1%}."
        cost = " ".join([cost, *conditions(site, outbound, dataset.population)])
    leaves = f"An update in each of {spec.site_rounds} rounds, {update}.{scores}"
    if spec.statistics:
        leaves = f"One list of noisy counts, {update}: of the labels, the usable rows and the texts' lengths."
    terms = {
        "Data set": f"{spec.dataset}, of the population {dataset.population}",
        "Training": _training(spec, spec.batch_size(dataset.size), shares[-1]),
        "Guarantee": stated.statement,
        "Trusted": trusted,
        "Leaves": leaves,
        "Cost": cost,
    }
    return terms, of_the_rest


def _training(spec: JobSpec, batch: int, largest_share: float | None) -> str:
    if spec.statistics:
        return "None. The job only counts."
    trained = {"lora": f"LoRA of rank {spec.lora.rank}", "head": "The head alone", "full": "EVERY WEIGHT"}
    if largest_share in (None, 1):
        steps = spec.site_rounds * spec.training.local_steps
        return f"{trained[spec.training.mode]}: {steps:,} steps of about {batch:,} units"
    adapters = f", and then perhaps {trained['lora']} on about {batch:,} units a step" if largest_share else ""
    return f"The head on all units{adapters}: {spec.rounds:,} steps in all"
