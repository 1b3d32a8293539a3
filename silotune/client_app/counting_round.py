"""The one round of `silotune stats` at a site."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from silotune.data.inspect.lengths import Ruler
from silotune.data.record import Record
from silotune.eval import counting
from silotune.privacy.budget import Budget
from silotune.privacy.plan import Plan
from silotune.schema.spec import JobSpec


@dataclass(frozen=True)
class CountingRound:
    spec: JobSpec
    records: Sequence[Record]
    unusable: Sequence[str]
    """The unit of each row that is no record."""
    ruler: Ruler
    budget: Budget
    cohort: int

    def charge(self) -> Plan | None:
        return self.budget.charge(1, 1.0, "statistics", counting.unit_norm(self.spec), self.cohort)

    def clipped_total(self, plan: Plan) -> torch.Tensor:
        return counting.clipped_total(self.spec, self.records, self.unusable, self.ruler.tokens, plan)

    def trained_here(self) -> torch.Tensor:
        return torch.ones(counting.size(self.spec), dtype=torch.bool)
