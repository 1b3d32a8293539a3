"""Private statistics before training: a job of one round, approved and charged like any other."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import MessageType
from flwr.serverapp import Grid
from pydantic import ValidationError

from silotune.data.inspect.lengths import Ruler
from silotune.errors import InputError, RunError
from silotune.eval import counting
from silotune.io.mistakes import describe
from silotune.privacy.mechanisms import mechanism_of, weakest_meaning
from silotune.privacy.mechanisms.base import RELEASE
from silotune.privacy.plan import GRID
from silotune.privacy.secure_sum import WORD
from silotune.protocol import enrolment
from silotune.protocol.cohorts import Cohorts
from silotune.protocol.exchange import Outcome, send
from silotune.protocol.masked import unmask_releases
from silotune.protocol.records import Records
from silotune.protocol.roster import Roster
from silotune.schema.job import Job
from silotune.schema.messages import Enrolled, Request, Trained
from silotune.schema.spec import CLAIMS, JobSpec
from silotune.schema.stats import TOTAL, Counts, Stats
from silotune.server_app.jobs import as_document

EPSILON = 0.3

_KEPT = {"model", "task", "labels", "range", "dataset", "data", "split", "holdout", "data_seed", "only_site", "compute"}
_LOPSIDED, _MOST_WEIGHT, _READ_WHOLE = 4.0, 10.0, 0.9


def stats_job(job: Job, epsilon: float) -> Job:
    """The job's sites and data, with one epsilon for all. A mechanism that sends no noisy sum gives way to `dp-sgd`."""
    document, mechanism = as_document(job), mechanism_of(job)
    privacy = job.privacy.model_dump(include={"delta", "max_rows_per_unit"}) | {"epsilon": epsilon}
    privacy |= job.privacy.model_dump(include={"mechanism", "dishonest_sites"}) if mechanism.site_sum else {}
    own: dict[str, Any] = {
        "rounds": 1,
        "stages": {},
        "privacy": privacy,
        "lora": {"rank": job.lora.rank},
        "training": job.training.model_dump(include={"max_length", "keep"}),
        "server": job.server.model_dump(include={"secure_sum", "timeout"}),
        "sites": {
            name: {key: value for key, value in site.items() if key not in ("epsilon", "domain", "release")}
            for name, site in document.get("sites", {}).items()
        },
    }
    try:
        return Job.model_validate({key: document[key] for key in document.keys() & {*_KEPT, *CLAIMS}} | own)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def counting_spec(spec: JobSpec) -> JobSpec:
    return spec.model_copy(update={"statistics": True})


def collect(grid: Grid, spec: JobSpec, records: Records, waiting: Callable[[str], None]) -> Stats:
    roster, request = Roster(spec, {}), Request(run=uuid.uuid4().hex, spec=spec, round=1)
    roster.records = records
    members = enrolment.enrol(grid, roster, request, {}, waiting)
    noise = {name: _planned_noise(name, member) for name, member in members.items()}
    names, summed = list(members), spec.server.secure_sum
    if summed:
        if max(noise.values()) > min(noise.values()) * 1.001:
            raise InputError(
                f"'{max(noise, key=noise.__getitem__)}' has too little budget left for this epsilon, and would count "
                "for less in the sum. Nothing was spent. Lower --epsilon, or leave that site out."
            )
        attempt = Cohorts(spec, roster).first(grid, request, names, members)
        request, names = request.model_copy(update={"attempt": attempt}), list(attempt.cohort)
    replies = roster.read(send(grid, roster.messages(grid, MessageType.TRAIN, request, names), spec.server.timeout))
    faults = {name: fault for name, outcome in replies.items() if (fault := _fault(spec, outcome))}
    missed = [
        f"Site '{name}' is not counted: {faults.get(name, 'it left')}."
        for name in members
        if name in faults or name not in names
    ]
    if len(missed) == len(members) or (summed and faults):
        raise RunError(f"There are no statistics. {' '.join(missed[:3])} The sites that answered have been charged.")
    releases = {name: outcome.tensors[RELEASE] for name, outcome in replies.items() if name not in faults}
    mechanism = mechanism_of(spec)
    scale = counting.unit_norm(spec) / mechanism.honest_sites(spec.privacy, len(names)) ** 0.5

    def counts(sites: Sequence[str]) -> Counts:
        if summed:
            total = unmask_releases([releases[name] for name in sites]) * noise[sites[0]]
        else:
            total = np.sum([releases[name].astype(float) * noise[name] for name in sites], axis=0)
        deviation = scale * math.hypot(*(noise[name] for name in sites))
        held = {label for name in sites for label in members[name].labels}
        return counting.estimates(spec, total * scale / GRID, deviation, held)

    found = ({} if summed else {name: counts([name]) for name in releases}) | {TOTAL: counts(list(releases))}
    guarantees = {
        name: mechanism.guarantee(spec.privacy, member.unit, spec.budgets[name], member.account)
        for name, member in members.items()
    }
    suggested = _class_weights(spec, found[TOTAL]) | _length(spec, found[TOTAL])
    notes = missed + _concerns(spec, found, members)
    stated = {name: each.statement for name, each in guarantees.items()}
    meaning = weakest_meaning(guarantees)
    return Stats(job=spec.digest, guarantees=stated, meaning=meaning, counts=found, suggested=suggested, notes=notes)


def _planned_noise(name: str, member: Enrolled) -> float:
    if not (member.account and "statistics" in member.account.stages):
        raise RunError(f"Site '{name}' has planned something other than statistics. Have it run the same Silotune.")
    return member.account.stages["statistics"].noise_multiplier


def _fault(spec: JobSpec, outcome: Outcome) -> str | None:
    if not isinstance(outcome.answer, Trained):
        return outcome.fault
    release, masked = outcome.tensors.get(RELEASE), spec.server.secure_sum
    if release is None or release.shape != (counting.size(spec) + masked,) or masked != (release.dtype == WORD):
        return "its counts have the wrong shape or type"
    if not outcome.answer.steps:
        return "its budget is spent"
    return None if np.isfinite(release).all() else "its counts are not finite"


def _class_weights(spec: JobSpec, counts: Counts) -> dict[str, Any]:
    """The root of how much rarer a label is, since a weight also costs signal. A count is taken at its upper end."""
    if not (spec.traits.classifies and counts.labels):
        return {}
    usual = max(each.low for each in counts.labels.values()) if spec.traits.exclusive else counts.usable.low / 2
    rarer = {label: usual / each.high for label, each in counts.labels.items() if each.low > 0}
    weights = {label: round(min(_MOST_WEIGHT, times**0.5), 1) for label, times in rarer.items() if times >= _LOPSIDED}
    return {"training.class_weights": weights} if weights else {}


def _length(spec: JobSpec, counts: Counts) -> dict[str, Any]:
    """The least length that holds nine texts in ten. A band that noise could explain counts as empty."""
    bands = np.array([each.value * (each.low > 0) for each in counts.lengths.values()])
    if not bands.any() or not spec.cuts_texts:
        return {}
    needed = [*counting.LENGTHS, 2 * counting.LENGTHS[-1]][np.searchsorted(bands.cumsum(), _READ_WHOLE * bands.sum())]
    if (limit := Ruler(needed, spec.model).limit) < needed and spec.traits.pools:
        return {"training.keep": "all"}
    return {} if limit == spec.training.max_length else {"training.max_length": limit}


def _concerns(spec: JobSpec, found: Mapping[str, Counts], members: Mapping[str, Enrolled]) -> list[str]:
    concerns = []
    for name, counts in found.items():
        declared = members[name].size if name in members else sum(member.size for member in members.values())
        if counts.usable.high < declared / 2:
            concerns.append(
                f"At {name}, at most {max(counts.usable.high, 0):,.0f} of the {declared:,} declared units are usable. "
                "Check that the files spell the job's labels, and the declared sizes."
            )
    unseen = [label for label, count in found[TOTAL].labels.items() if count.low <= 0]
    if unseen and spec.labels:
        concerns.append(
            f"For {len(unseen):,} of the {len(spec.labels):,} labels, the noise hides whether anyone has it."
        )
    return concerns
