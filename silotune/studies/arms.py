"""The arms of a comparison. Each is the job with some keys changed, so any of them can also be run by hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import ValidationError

from silotune.errors import InputError, nearest
from silotune.io.files import apply_overrides, describe
from silotune.schema.job import Job
from silotune.schema.metrics import NOT_FROM_SUMS
from silotune.schema.settings import FROZEN_A, Scales
from silotune.schema.staging import TURNS_A, without_stages
from silotune.server_app.jobs import as_document
from silotune.server_app.setup import Setup

Document = dict[str, Any]
Kind = Literal["untrained", "alone", "pooled", "federated"]

USUAL = ("base", "alone", "alone-non-private", "pooled", "non-private", "job")
ABLATIONS = ("uniform-budget", "static-noise", "uniform-scales")
_PLAIN = ("alone-non-private", "pooled", "non-private", "weight-noise")


@dataclass(frozen=True)
class ArmPlan:
    name: str
    description: str
    kind: Kind
    job: Job


@dataclass(frozen=True)
class _Change:
    description: str
    edits: Sequence[Callable[[Document], None]] = ()
    kind: Kind = "federated"
    tuned_like: str = "job"
    """The arm whose overrides this one takes, if it has none of its own."""


def plan_arms(setup: Setup, load: Callable[[Sequence[str]], Job]) -> tuple[list[ArmPlan], list[str]]:
    """The arms, and a note on each that is left out. `load` reads the job file with further overrides."""
    asked, known = setup.job.compare, _built_in(setup)
    names = list(asked.arms or (*USUAL, *asked.set))
    names += ABLATIONS if asked.ablations else ()
    for strategy in asked.strategies:
        known[strategy] = _Change(f"The job with the strategy {strategy}.", [partial(_strategy, strategy)])
        names.append(strategy)
    for epsilon in asked.epsilons:
        name = f"epsilon-{epsilon:g}"
        known[name] = _Change(f"The job with epsilon {epsilon:g} at every site.", [partial(_budget, epsilon)])
        names.append(name)
    if len({name.casefold() for name in names}) < len(set(names)):
        raise InputError("Two arms' names differ only in case. Rename one.")

    arms, notes = [], []
    for name in dict.fromkeys(names):
        if name not in known and name not in asked.set:
            guess = nearest(name, [*known, *asked.set])
            fix = (
                f"Did you mean '{guess}'?" if guess else f"Choose from {', '.join(known)}, or add it to [compare.set]."
            )
            raise InputError(f"There is no arm '{name}'. {fix}")
        arm = _arm(name, known.get(name, _Change("The job.", tuned_like=name)), asked.set, load)
        if (
            name != "job"
            and "job" in names
            and arm.kind == "federated"
            and arm.job == _arm("job", known["job"], asked.set, load).job
        ):
            notes.append(f"`{name}` is left out, because it would be the same as the job.")
        else:
            arms.append(arm)
    if untuned := [name for name in names if name in _PLAIN and not {name, "non-private"} & asked.set.keys()]:
        notes.append(
            f"These arms have the job's learning rates, which may not suit them: {', '.join(untuned)}. "
            "Tune them under [compare.set]."
        )
    return arms, notes


def alone_at(job: Job, site: str) -> Job:
    """The job at one site, without feedback if that needs scores which this site does not release."""
    feedback, given = job.feedback, job.site(site)
    if feedback and feedback.source == "sites":
        exact, grouped = given.release == "releasable", feedback.over == "groups"
        lacking = not exact and (given.release == "none" or grouped or feedback.metric in NOT_FROM_SUMS)
        if lacking or (grouped and not given.over(job.data).group):
            feedback = None
    return job.model_copy(update={"only_site": site, "feedback": feedback})


def _arm(name: str, change: _Change, sets: Mapping[str, list[str]], load: Callable[[Sequence[str]], Job]) -> ArmPlan:
    overrides = sets.get(name, sets.get(change.tuned_like, []))
    try:
        document = as_document(load(overrides))
        for edit in change.edits:
            edit(document)
        if change.kind == "pooled" and name in sets:
            apply_overrides(document, [each for each in overrides if each.startswith("training.batch_size")])
        job = Job.model_validate(document)
    except (InputError, ValidationError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else error
        raise InputError(f"The arm '{name}' is no valid job: {cause}") from None
    description = f"{change.description} With {', '.join(overrides)}." if overrides else change.description
    return ArmPlan(name, description, change.kind, job)


def _built_in(setup: Setup) -> dict[str, _Change]:
    spec = setup.spec
    batch = sum(spec.batch_size(site.datasets[spec.dataset].size) for site in setup.simulation.sites.values())
    strictest = min((epsilon for epsilon in spec.budgets.values() if epsilon), default=None)
    plain = "non-private"
    return {
        "base": _Change(
            "The model before training. A new classifier counts as giving the commonest answer.", (), "untrained"
        ),
        "alone": _Change("Each site trains by itself, with the job's privacy.", [_alone], "alone"),
        "alone-non-private": _Change("Each site trains by itself, with no privacy.", [_alone, _plain], "alone", plain),
        "pooled": _Change(
            "All records in one place with no privacy, and with the sites' batches put together.",
            [_alone, _plain, partial(_pooled, batch)],
            "pooled",
            plain,
        ),
        plain: _Change("Federated, with no privacy.", [_plain]),
        "weight-noise": _Change(
            "Federated, with noise on the trained weights.", [partial(_unaccounted, "weight-noise")], tuned_like=plain
        ),
        "job": _Change("The job as it is."),
        "own-noise": _Change("The job, with each site adding all the noise that it needs.", [_own_noise]),
        "head-only": _Change("The job with no adapters.", [_head_only]),
        "uniform-budget": _Change("Every site at the smallest of the budgets.", [partial(_budget, strictest)]),
        "static-noise": _Change("The job without utility feedback.", [_static]),
        "uniform-scales": _Change("The job with one noise scale for all adapters.", [_uniform_scales]),
    }


def _static(document: Document) -> None:
    document.pop("feedback", None)


def _plain(document: Document) -> None:
    _static(document)
    _unaccounted("none", document)


def _unaccounted(mechanism: str, document: Document) -> None:
    """With no budget to charge them to, noisy scores would not be released at all."""
    document["privacy"]["mechanism"] = mechanism
    document["privacy"].pop("powerdp", None)
    without_stages(document)
    for site in document.get("sites", {}).values():
        if site.get("release") == "noisy":
            site["release"] = "releasable"


def _alone(document: Document) -> None:
    document["server"].pop("quorum", None)
    _own_noise(document)
    document["server"]["secure_sum"] = False


def _own_noise(document: Document) -> None:
    if document["privacy"].pop("dishonest_sites", None):
        document["privacy"]["mechanism"], document["server"]["secure_sum"] = "dp-sgd", False


def _head_only(document: Document) -> None:
    document["training"]["mode"], document["strategy"] = "head", "domain-dp-fedavg"
    document.get("stages", {}).pop("adapter_share", None)


def _pooled(batch: int, document: Document) -> None:
    document["pooled"], document["training"]["batch_size"] = True, batch


def _uniform_scales(document: Document) -> None:
    document["privacy"]["scales"] = Scales(head=document["privacy"]["scales"]["head"]).model_dump()


def _strategy(strategy: str, document: Document) -> None:
    document["strategy"] = strategy
    if strategy == "fedavg":
        _static(document)
        _uniform_scales(document)
    if strategy in TURNS_A:
        document.get("stages", {}).pop("fit_a", None)
    if strategy in FROZEN_A:
        document["privacy"]["scales"].pop("a")


def _budget(epsilon: float | None, document: Document) -> None:
    budgets = [document["privacy"], *document["domains"].values(), *document.get("sites", {}).values()]
    if epsilon is None or {table["epsilon"] for table in budgets if "epsilon" in table} == {epsilon}:
        return
    for table in budgets:
        if "epsilon" in table:
            table["epsilon"] = epsilon
