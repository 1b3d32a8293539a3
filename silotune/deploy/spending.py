"""What each run has spent of a site's budgets, and what is left."""

import math
from collections import defaultdict

from silotune.deploy.activity import specs_of
from silotune.privacy.accounting import Lifetime as Filters
from silotune.privacy.accounting import lifetime_filter
from silotune.privacy.approvals import Approvals
from silotune.privacy.budget import account, epsilon_if_all_collude, lifetime_of
from silotune.privacy.exact import total_precision
from silotune.privacy.ledger import Ledger
from silotune.privacy.lifetime import conditions
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.statement import odds, shown, taking_part, why_this_share
from silotune.schema.messages import Event
from silotune.schema.review import Lifetime, RunCost, Statement
from silotune.schema.site import Population, Site

_RELEASE = "sample_rate, noise_multiplier, dishonest_sites, own_noise_multiplier"
_RULES_OUT_LITTLE = 4.5


def statement(site: Site, outbound: OutboundLog) -> Statement:
    """With each run's second epsilon, which is slow to compute."""
    found, ledger = spending(site, outbound)[0], outbound.ledger
    specs = {run: each.spec for each in Approvals(ledger).all() for run in each.runs}
    runs = [
        run.model_copy(update={"epsilon_if_all_collude": epsilon_if_all_collude(specs[run.run], limit)})
        if run.run in specs and specs[run.run].privacy.dishonest_sites and (limit := ledger.schedule_of(run.run))
        else run
        for run in found.runs
    ]
    return found.model_copy(update={"runs": runs})


def spending(site: Site, outbound: OutboundLog) -> tuple[Statement, dict[str, list[tuple[str, float]]]]:
    """Also, for each population, when each run began and the share that was used with it and all before it."""
    ledger = outbound.ledger
    events = defaultdict[tuple[str, str], list[Event]](list)
    with ledger.transaction() as db:
        rows = db.execute(
            "SELECT run, population, began, mechanisms, steps, unbounded, dishonest, runs.digest, jobs.epsilon FROM ("
            "SELECT run, population, MIN(at) began, GROUP_CONCAT(DISTINCT mechanism) mechanisms, SUM(steps) steps, "
            "MAX(noise_multiplier IS NULL) unbounded, MIN(dishonest_sites) dishonest, MIN(id) first FROM events "
            "WHERE steps > 0 GROUP BY run, population) LEFT JOIN runs USING (run) "
            "LEFT JOIN (SELECT run, epsilon FROM jobs) jobs USING (run) ORDER BY first"
        ).fetchall()
        for run, population, steps, *release in db.execute(
            f"SELECT run, population, SUM(steps), {_RELEASE} FROM events WHERE noise_multiplier IS NOT NULL "
            f"GROUP BY run, population, {_RELEASE}"
        ):
            events[run, population].append(Event(steps=steps, **dict(zip(_RELEASE.split(", "), release, strict=True))))
    filters = {name: lifetime_of(ledger, site, name) for name in {row[1] for row in rows}}
    runs, totals = [], {name: [0.0, 0.0] for name in filters}
    over_time: dict[str, list[tuple[str, float]]] = {name: [] for name in site.populations}
    for run, population, began, mechanisms, steps, unbounded, dishonest, job, epsilon in rows:
        shares = filters[population].shares(events[run, population])
        totals[population] = [total + share for total, share in zip(totals[population], shares, strict=False)]
        over_time[population].append((began, max(totals[population])))
        runs.append(
            RunCost(
                run=run,
                job=job or None,
                population=population,
                began=began,
                mechanisms=mechanisms.split(","),
                steps=steps,
                epsilon=epsilon,
                lifetime_share=None if unbounded else max(shares),
                dishonest_sites=dishonest,
            )
        )
    populations = {
        name: Lifetime(
            unit=population.unit,
            epsilon=None if population.epsilon == "unlimited" else population.epsilon,
            delta=population.delta,
            conditions=conditions(site, outbound, name),
            used=max(totals.get(name, [0.0])),
            void=any(run.population == name and run.lifetime_share is None for run in runs),
        )
        for name, population in site.populations.items()
    }
    return Statement(paused=Approvals(ledger).paused, populations=populations, runs=runs), over_time


def lifetime_meaning(lifetime: Lifetime) -> str:
    """Empty where no bound holds."""
    if lifetime.epsilon is None or lifetime.void:
        return ""
    said = odds(lifetime.epsilon, lifetime.delta, taking_part(lifetime.unit), "Once all of it is spent, someone")
    if lifetime.epsilon > _RULES_OUT_LITTLE:
        said += " That is weak protection, so treat it as a ceiling, and keep each job's epsilon far below it."
    return f"{said} All of this rests on the conditions below." if lifetime.conditions else said


def room_for_jobs(site: Site, ledger: Ledger, name: str, found: Statement) -> list[tuple[str, float, int]]:
    """Kinds of job in words, each with its share of a population's budget and how many more of it fit."""
    filters, shares = lifetime_of(ledger, site, name), {}
    for run in [each for each in found.runs if each.population == name][-1:]:
        if (spec := specs_of(ledger, [run.run]).get(run.run)) and (planned := ledger.schedule_of(run.run)):
            kind = f"Like the latest, at epsilon {shown(planned.epsilon)}"
            shares[kind] = account(spec, planned, filters, []).lifetime_share
    for part in (1 / 8, 1 / 4, 1 / 2):
        epsilon = part * filters.filter.epsilon
        shares[f"A typical one at epsilon {epsilon:.3g}"] = typical_share(filters, epsilon)
    left = 1 - found.populations[name].used
    return [(kind, share, max(0, math.floor(left / share))) for kind, share in shares.items()]


def typical_share(filters: Filters, epsilon: float) -> float:
    """That of a job which uses all the units in each step, and adds its own noise."""
    noise = total_precision(epsilon, filters.filter.delta) ** -0.5
    return filters.used([Event(sample_rate=1.0, noise_multiplier=noise, steps=1)])


def new_budget_in_words(population: Population) -> list[str]:
    epsilon, delta, unit = population.lifetime_epsilon, population.delta, population.unit
    if math.isinf(epsilon):
        return ["There is no lifetime budget, so nothing limits how many jobs may run."]
    job = epsilon / 4
    share = typical_share(Filters(lifetime_filter(epsilon, delta)), job)
    return [
        f"The lifetime budget is epsilon {shown(epsilon)}, delta {shown(delta)}, for each {unit}, over all jobs ever. "
        "The first charge fixes it for good. Until then you can change `epsilon` under [populations] in the site file.",
        lifetime_meaning(Lifetime(unit=unit, epsilon=epsilon, delta=delta, used=0.0, void=False)),
        f"It has room for about {int(1 / share):,} jobs at epsilon {job:g}. {why_this_share(job, share, epsilon)}",
    ]
