"""A job's terms at one site, in words for the person who must decide on it."""

import math
from dataclasses import dataclass
from functools import cache

from silotune.data.cells import listed, loose
from silotune.data.readers.join import JOINED
from silotune.deploy.outline import outline
from silotune.errors import RefusalError
from silotune.privacy.accounting import Lifetime
from silotune.privacy.approvals import Application
from silotune.privacy.budget import account, lifetime_of, most_of_lifetime, propose_schedule
from silotune.privacy.lifetime import conditions, is_void
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.policy import admit, score_policy
from silotune.privacy.schedule import Schedule
from silotune.privacy.stages import adapter_shares
from silotune.privacy.statement import why_this_share
from silotune.schema.base import one_line
from silotune.schema.messages import Event
from silotune.schema.review import COST, REFUSED, WHY, Cost, JobRequest
from silotune.schema.site import Dataset, Site
from silotune.schema.spec import JobSpec

_MOST_OF_THE_REST = 0.5
_SCORES = {
    "none": "",
    "noisy": " Noisy scores on the held-out file, within the same budget.",
    "releasable": " EXACT scores on the held-out file, {} times, which no guarantee covers.",
}


@dataclass(frozen=True)
class _Standing:
    lifetime: Lifetime
    events: list[Event]
    spent: float
    rests_on: list[str]
    void: bool


class Reviewer:
    """It reads each population's spending once, however many jobs it is asked about."""

    def __init__(self, site: Site, outbound: OutboundLog) -> None:
        self._site, self._outbound, self._ledger = site, outbound, outbound.ledger
        self._standing = cache(self._read)

    def request(self, application: Application, *, as_run: bool = False) -> JobRequest:
        """For a run that began now. With `as_run`, a job that has run is described as its last run was planned."""
        request, spec = outline(application), application.spec
        held = self._ledger.schedule_of(application.runs[-1]) if as_run and application.runs else None
        try:
            terms, cost = self._terms(spec, held)
        except RefusalError as refusal:
            return request.model_copy(update={"plan": request.plan | {REFUSED: one_line(str(refusal))[:1000]}})
        concerns = []
        if cost and not held and (of_the_rest := cost.share / max(1 - cost.spent, 1e-9)) > _MOST_OF_THE_REST:
            concerns.append(f"It can take {min(1.0, of_the_rest):.0%} of what is left of the lifetime budget.")
        plan = request.plan | {heading: one_line(text) for heading, text in terms.items() if text}
        return request.model_copy(update={"plan": plan, "cost": cost, "concerns": concerns})

    def _read(self, name: str) -> _Standing:
        lifetime, events = lifetime_of(self._ledger, self._site, name), self._ledger.events(name)
        rests_on, void = conditions(self._site, self._outbound, name), is_void(self._outbound, name)
        return _Standing(lifetime, events, lifetime.used(events), rests_on, void)

    def _cost(
        self, spec: JobSpec, standing: _Standing, schedules: list[Schedule]
    ) -> tuple[dict[str, str], Cost | None]:
        """The operator chooses how far feedback may lower the noise, so the most that the job can take is its cost."""
        lifetime, limit = standing.lifetime, standing.lifetime.filter.epsilon
        if standing.void:
            return {COST: "The lifetime budget bounds nothing, because an earlier run had no guarantee."}, None
        if math.isinf(limit):
            return {COST: "This population has no lifetime budget, so nothing limits how many jobs may run."}, None
        planned = max(account(spec, schedule, lifetime, []).lifetime_share for schedule in schedules)
        most = max(planned, *(most_of_lifetime(spec, schedule, lifetime) for schedule in schedules))
        said = (
            f"It takes {'up to ' * (len(schedules) > 1 or most > planned)}{most:.1%} of the lifetime budget "
            f"(epsilon {limit:g}), of which {standing.spent:.1%} is spent."
        )
        why = why_this_share(schedules[0].epsilon, most, limit)
        if most > planned:
            why = f"As planned it takes {planned:.1%}, but the job lets the server lower the noise, which costs more."
        added = {
            "the lifetime budget holds only if the server is honest": mechanism_of(spec).trusts_server,
            "no budget covers anyone in the held-out file": score_policy(spec, self._site) == "releasable",
        }
        rests_on = [*standing.rests_on, *(f"Once it has run, {text}, for good." for text in added if added[text])]
        cost = Cost(lifetime_epsilon=limit, spent=standing.spent, share=most, conditions=rests_on)
        return {COST: " ".join([said, *rests_on]), WHY: why}, cost

    def _terms(self, spec: JobSpec, held: Schedule | None) -> tuple[dict[str, str], Cost | None]:
        """Where the server may divide the budget in several ways, the dearest counts."""
        site, mechanism = self._site, mechanism_of(spec)
        dataset, shares = admit(spec, site), adapter_shares(spec) if spec.stages else (None,)
        cost, weakest, said = None, None, {COST: "There is no bound, so the lifetime budget would no longer hold."}
        if mechanism.accounted:
            standing, renyi = self._standing(dataset.population), self._ledger.approved_with_more_noise(spec)
            lifetime, events = standing.lifetime, standing.events
            schedules = [held] if held else [propose_schedule(spec, site, lifetime, events, s, renyi) for s in shares]
            accounts = (account(spec, schedule, lifetime, []) for schedule in schedules)
            weakest = max(accounts, key=lambda each: each.epsilon_if_all_collude or 0)
            said, cost = self._cost(spec, standing, schedules)
        unit, column = site.populations[dataset.population].unit, dataset.unit_name
        named = column if column in ("row", unit) else f"{unit} (as named by {column})"
        stated = mechanism.guarantee(spec.privacy, named, spec.budgets[site.name], weakest)
        trusted = mechanism.explain(stated).trusted_at_site
        if mechanism.isolates_rows and site.policy.arithmetic == "batched":
            trusted += (
                " But `arithmetic` is `batched`, so the server is trusted not to send weights that magnify "
                "rounding errors."
            )
        terms = {
            "Data set": f"{spec.dataset}, of the population {dataset.population}. {_read_from(dataset, spec)}",
            "Training": _training(spec, spec.batch_size(dataset.size), shares[-1], f"{unit}s"),
            "Guarantee": stated.statement,
            "Meaning": mechanism.meaning(stated, unit),
            "Trusted": trusted,
            "Leaves": _leaves(spec, site),
        }
        return terms | said, cost


def _read_from(dataset: Dataset, spec: JobSpec) -> str:
    """From the site file alone. Filters that may name patients are not spelt out."""
    said, join, label = f"It is read from {dataset.train}.", dataset.join, dataset.label
    if not (label and "label" in spec.traits.targets):
        return said
    renamed = " The site file's `map` then renames its values." if loose(label) in map(loose, dataset.map) else ""
    if not (join and loose(label) == JOINED):
        return f"{said} The label is the column {label}.{renamed}"
    ids = {loose(column) for column in (dataset.unit or "", *join.on.values())}
    wanted = " and ".join(
        f"a listed {column}" if loose(column) in ids else f"{column} {listed(values, 5)}"
        for column, values in join.filter.items()
    )
    row = f"a row with {wanted}" if wanted else "any row"
    return f"{said} The label says whether {join.file} has {row} for the same {' and '.join(join.on)}.{renamed}"


def _leaves(spec: JobSpec, site: Site) -> str:
    update = "which the server sees"
    if spec.server.secure_sum:
        shared = mechanism_of(spec).shares_noise
        update = "masked" if shared else "masked, though a server that feigns dropouts can isolate it"
    if spec.statistics:
        return f"One list of noisy counts, {update}: of the labels, the usable rows and the texts' lengths."
    scores = _SCORES[score_policy(spec, site)].format(spec.evaluations)
    public = " The first may also carry values from the base model alone, and from no record." if spec.stages else ""
    if spec.stages and spec.stages.calibration_share:
        public += " The last round instead sends noisy totals of how sure and how right the model is."
    noisy = "A noisy" if mechanism_of(spec).clips_units else "An"
    return f"{noisy} update to the model in each of {spec.site_rounds} rounds, {update}.{public}{scores}"


def _training(spec: JobSpec, batch: int, largest_share: float | None, unit: str) -> str:
    if spec.statistics:
        return "None. The job only counts."
    head, lora = "The model's last layer (its head)", f"small additions to the model (LoRA of rank {spec.lora.rank})"
    trained = {"lora": lora[0].upper() + lora[1:], "head": head, "full": "EVERY WEIGHT of the model"}
    if largest_share in (None, 1):
        steps = spec.site_rounds * spec.training.local_steps
        return f"{trained[spec.training.mode]}, in {steps:,} steps on about {batch:,} {unit} each."
    adapters = f" If the sites have enough {unit} between them, so are {lora}, on about {batch:,} {unit} a step."
    return (
        f"{head} is trained on all {unit}.{adapters if largest_share else ''} There are {spec.rounds:,} steps in all."
    )
