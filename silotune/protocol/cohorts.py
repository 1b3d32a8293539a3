"""Who is in each attempt at a round's secure sum. The masks cancel only if all of them answer."""

from collections.abc import Mapping, Sequence

from flwr.serverapp import Grid

from silotune.errors import RunError
from silotune.privacy.mechanisms import mechanism_of
from silotune.protocol.exchange import OFFLINE, reasons
from silotune.protocol.roster import Roster
from silotune.schema.messages import Attempt, Enrolled, Request
from silotune.schema.run import SiteRound
from silotune.schema.spec import JobSpec


def willing(members: Mapping[str, Enrolled], names: Sequence[str]) -> list[str]:
    """The most of these sites that meet each other's minimum."""
    while len(fewer := [name for name in names if (members[name].min_cohort or 0) <= len(names)]) < len(names):
        names = fewer
    return fewer


class Cohorts:
    def __init__(self, spec: JobSpec, roster: Roster) -> None:
        self.attempt = Attempt(number=1, cohort={})
        self.left_out: dict[str, str] = {}
        """The round's sites that were not asked, each with the reason."""
        self._spec, self._roster = spec, roster
        self._members: Mapping[str, Enrolled] = {}
        self._dropped: set[str] = set()

    def first(self, grid: Grid, request: Request, names: Sequence[str], members: Mapping[str, Enrolled]) -> Attempt:
        """A site that dropped out is asked whether it is back, so that it cannot spoil round after round."""
        self._members, online = members, self._roster.online(grid)
        self.left_out = {name: OFFLINE.fault for name in names if name not in online}
        if returning := [name for name in names if name in self._dropped and name in online]:
            answers = self._roster.query(grid, request, returning)
            self.left_out |= {name: got.fault for name, got in answers.items() if not isinstance(got.answer, Enrolled)}
        present = [name for name in names if name not in self.left_out]
        cohort = willing(members, present)
        self.left_out |= {name: "the cohort is below its minimum" for name in present if name not in cohort}
        self._dropped -= {*cohort}
        if not cohort and present == list(names):
            # Those whose turn it is are too few because the others have retired, which is nobody's fault.
            self.left_out = {}
        return self._begin(1, cohort)

    def remaining(self, round_: int, answered: Sequence[str], sites: Mapping[str, SiteRound]) -> list[str]:
        """Who could repeat an attempt that only these have answered. Nobody if the round has to go without a sum."""
        self._dropped |= self.attempt.cohort.keys() - answered
        cohort = willing(self._members, answered)
        if not cohort and reasons(sites):
            raise RunError(f"Round {round_} has {len(answered)} sites, too few for a secure sum. {reasons(sites)}")
        return cohort if mechanism_of(self._spec).repeats_sums else []

    def may_repeat(self) -> bool:
        """A site that calls every label used must not make the others pay without end."""
        return mechanism_of(self._spec).repeats_sums and self.attempt.number <= len(self._members)

    def again(self, cohort: Sequence[str]) -> Attempt:
        return self._begin(self.attempt.number + 1, cohort)

    def _begin(self, number: int, cohort: Sequence[str]) -> Attempt:
        self.attempt = Attempt(number=number, cohort={name: self._members[name].roster[name] for name in cohort})
        return self.attempt
