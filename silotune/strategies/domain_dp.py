"""FedMentor (Sarwar and Dipta, arXiv 2509.14275), rebuilt on DP-SGD at the sites."""

import logging
from collections.abc import Mapping
from typing import ClassVar

from silotune.errors import InputError
from silotune.eval.fairness import by_group, spreads
from silotune.schema.metrics import Scores, signed
from silotune.schema.settings import Feedback, Strategy
from silotune.schema.spec import JobSpec
from silotune.strategies.fedavg import SiteFedAvg

log = logging.getLogger(__name__)


class DomainDPFedAvg(SiteFedAvg):
    """Federated averaging with a budget for each domain, noise scales by layer, and utility feedback.

    The budgets and scales are in `spec`, and each site enforces its own. Feedback lowers the noise of later rounds,
    which spends the budgets faster and never raises them: a site whose budget is gone retires, and the rest go on.
    With `feedback.source = "validation"`, call `observe` with each round's scores on public data.
    """

    name: ClassVar[Strategy] = "domain-dp-fedavg"

    def __init__(
        self,
        spec: JobSpec,
        feedback: Feedback | None = None,
        *,
        run: str | None = None,
        simulated: Mapping[str, str] | None = None,
    ) -> None:
        if feedback and feedback.floor < spec.noise_floor:
            raise InputError(
                f"The feedback's floor is {feedback.floor:g}, but the sites plan their noise for {spec.noise_floor:g}. "
                "Put the [feedback] table in the job from which the spec is made."
            )
        super().__init__(spec, run=run, simulated=simulated)
        self.feedback = feedback

    def observe(self, validation: Scores) -> None:
        if self.feedback and self.feedback.source == "validation":
            self._react(self.feedback, {"validation": validation})

    def observe_sites(self, scores: Mapping[str, Scores]) -> None:
        if self.feedback and self.feedback.source == "sites":
            self._react(self.feedback, scores)

    def _react(self, feedback: Feedback, scores: Mapping[str, Scores]) -> None:
        if self.stages and self._round and self.stages.stage(self._round) == "centre":
            # Nothing has been trained yet.
            return
        found = spreads(by_group(scores) if feedback.over == "groups" else scores).get(feedback.metric)
        if found is None:
            log.warning("Feedback has no %s over %s, so the noise stays as it is.", feedback.metric, feedback.over)
            return
        margin = getattr(found, feedback.statistic) - feedback.threshold
        if margin > 0 if feedback.statistic == "spread" else signed(margin, feedback.metric) < 0:
            self.noise_factor = max(feedback.floor, self.noise_factor * feedback.factor)
