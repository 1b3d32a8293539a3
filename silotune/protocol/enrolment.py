"""Getting every site's consent before the first round."""

import logging
import time
from collections.abc import Callable, Mapping

from flwr.serverapp import Grid

from silotune.errors import InputError, RunError
from silotune.privacy.approvals import WAITING
from silotune.privacy.secure_sum import not_hidden
from silotune.protocol.exchange import OFFLINE, Outcome
from silotune.protocol.roster import Roster
from silotune.schema.messages import Enrolled, Refused, Request
from silotune.schema.spec import SHORT, JobSpec

log = logging.getLogger(__name__)

# A node that was killed cannot connect again for a minute.
_TO_RETURN = 90.0
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


def enrol(
    grid: Grid, roster: Roster, request: Request, known: Mapping[str, Enrolled], waiting: Callable[[str], None]
) -> dict[str, Enrolled]:
    """A job starts only with all of its sites. It resumes without some, since they are `known`."""
    spec = request.spec
    names, timeout = list(spec.budgets), spec.server.timeout
    if not roster.wait_for(grid, names, len(names), min(timeout, 5.0)):
        waiting(f"Waiting for {_absent(grid, roster, names)} to connect.")
        if known:
            roster.wait_for(grid, names, len(names), min(timeout, _TO_RETURN))
        else:
            _await_late_sites(grid, roster, request)

    members: dict[str, Enrolled] = {}
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    undecided: list[str] = []
    while True:
        for name, outcome in roster.query(grid, request, [name for name in names if name not in members]).items():
            if isinstance(outcome.answer, Enrolled):
                members[name] = outcome.answer
            elif name in known:
                log.warning("The run resumes without site '%s', for now: %s.", name, outcome.fault)
                members[name] = known[name]
            elif not (is_undecided(outcome) or (outcome is OFFLINE and name in undecided)):
                raise _declined(name, outcome, roster)
        before, undecided = undecided, [name for name in names if name not in members]
        if not undecided:
            break
        text = f"waiting for approval of the job {spec.digest[:SHORT]} at {', '.join(undecided)}"
        if time.monotonic() + pause > deadline:
            raise RunError(f"After {timeout:g} s the run is still {text}. Resume it once they have decided.")
        if undecided != before:
            waiting(f"The run is {text}.")
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 1.5)
    members = {name: members[name] for name in names}
    if reason := conflict(members):
        raise InputError(reason)
    if known and backbone_of(known) != backbone_of(members):
        raise InputError("The sites' base model has changed since the run began. Have them restore it.")
    return members


def is_undecided(outcome: Outcome) -> bool:
    return isinstance(outcome.answer, Refused) and outcome.answer.rule == WAITING


def backbone_of(members: Mapping[str, Enrolled]) -> str | None:
    return next((member.backbone for member in members.values()), None)


def conflict(members: Mapping[str, Enrolled]) -> str | None:
    """Why these sites cannot train together, if they cannot."""
    copies: dict[str | None, list[str]] = {}
    for name, member in members.items():
        copies.setdefault(member.backbone, []).append(name)
    if len(copies) > 1:
        held = "; ".join(f"{(digest or 'none')[:12]} at {', '.join(names)}" for digest, names in copies.items())
        return f"The sites hold different base models under one name: {held}. Have them use the same files."
    for name, member in members.items():
        if member.min_cohort and name not in member.roster:
            return f"Site '{name}' sent no roster key of its own. Have it run the same Silotune."
        for other in member.roster.keys() & members.keys():
            if member.roster[other] != members[other].roster.get(other):
                return f"Site '{name}' has pinned a roster key that '{other}' does not hold. Compare their cards."
    return None


def exposed(spec: JobSpec, members: Mapping[str, Enrolled]) -> list[str]:
    """What the job's secure sum, if it has one, does not hide."""
    if not (spec.server.secure_sum and members):
        return []
    sizes, labels = ({name: getattr(each, key) for name, each in members.items()} for key in ("size", "labels"))
    return not_hidden(spec, sizes, labels, [name for name, each in members.items() if each.evaluates])


def _await_late_sites(grid: Grid, roster: Roster, request: Request) -> None:
    """The others are asked meanwhile, so that they can already decide. They are asked again once all are there."""
    names, timeout = list(request.spec.budgets), request.spec.server.timeout
    deadline, asked = time.monotonic() + timeout, set[str]()
    while not roster.wait_for(grid, names, len(names), _FIRST_PAUSE):
        if time.monotonic() >= deadline:
            raise RunError(f"{_absent(grid, roster, names)} did not connect in {timeout:g} s. Start their nodes.")
        if arrived := roster.online(grid) - asked:
            for name, outcome in roster.query(grid, request, sorted(arrived)).items():
                if isinstance(outcome.answer, Refused) and not is_undecided(outcome):
                    raise _declined(name, outcome, roster)
            asked |= arrived


def _absent(grid: Grid, roster: Roster, names: list[str]) -> str:
    online = roster.online(grid)
    return ", ".join(name for name in names if name not in online)


def _declined(name: str, outcome: Outcome, roster: Roster) -> Exception:
    if isinstance(outcome.answer, Refused):
        return InputError(f"Site '{name}' will not take the job: {outcome.fault}.")
    if outcome is OFFLINE:
        return RunError(" ".join([f"No node answered for {name}.", *roster.strangers[:3]]))
    return RunError(f"Site '{name}' cannot take the job: {outcome.fault}.")
