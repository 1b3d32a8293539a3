"""A population's lifetime guarantee in words, with every condition that it has come to rest on."""

from collections.abc import Iterable

from silotune.privacy.ledger import EXACT_SCORES, RECOVERED, SCORES, Ledger
from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.mechanisms.base import Mechanism
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.statement import condition, shown
from silotune.schema.evidence import Sent
from silotune.schema.site import Site


def lifetime_statement(site: Site, outbound: OutboundLog, name: str) -> str:
    population = site.populations[name]
    if is_void(outbound, name):
        return "no bound holds, since a run had no guarantee."
    if population.epsilon == "unlimited":
        return "there is no lifetime budget, so only each run's own epsilon holds."
    bound = f"lifetime epsilon {shown(population.epsilon)}, delta {shown(population.delta)}"
    return " ".join([f"{bound}, for each {population.unit}.", *conditions(site, outbound, name)])


def is_void(outbound: OutboundLog, name: str) -> bool:
    """Whether something about this population has left with no guarantee."""
    return not all(mechanism.accounted for mechanism in _mechanisms(_charged(outbound, name)))


def conditions(site: Site, outbound: OutboundLog, name: str) -> list[str]:
    """Whole sentences. Each stays true for good, whatever the site file says later."""
    population, charged, found = site.populations[name], _charged(outbound, name), []
    with outbound.ledger.transaction() as db:
        rows = db.execute(
            "SELECT dishonest_sites FROM populations WHERE name = :name "
            "UNION SELECT dishonest_sites FROM events WHERE population = :name",
            {"name": name},
        ).fetchall()
    if assumed := [count for (count,) in (*rows, (population.dishonest_sites,)) if count]:
        second = population.epsilon_if_all_collude
        holds = f"{condition(min(assumed))}, and this site's roster key stays secret"
        otherwise = f"it is {shown(second)}" if second else "only each run's second, larger epsilon holds"
        found.append(f"The lifetime epsilon holds only if {holds}. Otherwise {otherwise}.")
    if any(mechanism.trusts_server for mechanism in _mechanisms(charged)):
        found.append("It holds only if the server was honest: under PowerDP it got updates with no noise.")
    if RECOVERED in charged:
        found.append("Some restored charges do not name their mechanism. If it was PowerDP, the server was trusted.")
    lines = outbound.verified(outbound.end())
    scored = (line for line in lines if b'"kind":"evaluated"' in line and b'"mechanism":' not in line)
    logged = unrecorded_exact_scores(site, outbound.ledger, map(Sent.model_validate_json, list(scored)))
    if EXACT_SCORES in charged or name in dict(logged):
        found.append("It does not cover anyone in the held-out file, on which exact scores have left.")
    return found


def _mechanisms(charged: set[str]) -> list[Mechanism]:
    return [mechanism_named(name) for name in charged - {SCORES, EXACT_SCORES, RECOVERED}]


def _charged(outbound: OutboundLog, name: str) -> set[str]:
    with outbound.ledger.transaction() as db:
        return {each for (each,) in db.execute("SELECT DISTINCT mechanism FROM events WHERE population = ?", (name,))}


def unrecorded_exact_scores(site: Site, ledger: Ledger, lines: Iterable[Sent]) -> set[tuple[str, str]]:
    """The population and run of each. A ledger of format 2 did not record them, but its log shows the replies, and
    scores were exact unless they had a budget."""
    with ledger.transaction() as db:
        noisy = {run for (run,) in db.execute("SELECT run FROM planned WHERE kind = 'scores'")}
        query = "SELECT run, json_extract(spec, '$.dataset') FROM runs JOIN approvals USING (digest)"
        datasets = {run: site.datasets.get(dataset) for run, dataset in db.execute(query)}
    found = set()
    for entry in lines:
        if (
            entry.kind == "evaluated"
            and entry.run
            and entry.run not in noisy
            and not (entry.spent and entry.spent.mechanism)
        ):
            where = entry.spent or datasets.get(entry.run)
            found |= {(name, entry.run) for name in ([where.population] if where else site.populations)}
    return found
