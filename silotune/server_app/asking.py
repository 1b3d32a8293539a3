"""Asking every site whether it would accept a job. No budget or approval is used."""

import uuid

from flwr.serverapp import Grid

from silotune.protocol.enrolment import conflict, exposed, is_undecided
from silotune.protocol.exchange import OFFLINE, Outcome
from silotune.protocol.records import Records
from silotune.protocol.roster import Roster
from silotune.schema.deployment import Answers, SiteAnswer
from silotune.schema.messages import Enrolled, Refused, Request
from silotune.schema.spec import JobSpec


def ask(grid: Grid, spec: JobSpec, records: Records) -> Answers:
    roster = Roster(spec, {})
    roster.records = records
    found = roster.query(grid, Request(run=uuid.uuid4().hex, spec=spec), list(spec.budgets))
    sites = {name: _answer(outcome) for name, outcome in found.items()}
    members = {name: site.enrolled for name, site in sites.items() if site.enrolled}
    warnings = exposed(spec, members) if len(members) == len(sites) else roster.strangers
    return Answers(job=spec.digest, sites=sites, conflict=conflict(members), warnings=warnings)


def _answer(outcome: Outcome) -> SiteAnswer:
    if isinstance(outcome.answer, Enrolled):
        return SiteAnswer(state="accepts", enrolled=outcome.answer)
    if is_undecided(outcome):
        return SiteAnswer(state="waiting for approval")
    if outcome is OFFLINE:
        return SiteAnswer(state="offline")
    return SiteAnswer(state="refuses" if isinstance(outcome.answer, Refused) else "failed", reason=outcome.fault)
