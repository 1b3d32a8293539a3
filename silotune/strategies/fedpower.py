"""FedPower (Tran, Milanova and Patterson, arXiv 2605.08443): average the products, not the factors."""

from collections.abc import Sequence
from dataclasses import replace

from silotune.protocol.update import Update
from silotune.strategies.adapters import adapter, as_weights, head_of, layers, mean_product
from silotune.strategies.averaging import mean_update
from silotune.strategies.domain_dp import DomainDPFedAvg
from silotune.strategies.lowrank import truncate
from silotune.training.architecture import Weights


class FedPower(DomainDPFedAvg):
    """The exact mean of the sites' products `B A`, returned to the rank by subspace iteration.

    It adds no noise. After DP-SGD at the sites it is post-processing, so budgets, scales and feedback work as ever.
    """

    name = "fedpower"

    def combine(self, server_round: int, weights: Weights, updates: Sequence[Update]) -> Weights | None:
        return refactored_mean(weights, updates, self.spec.server.learning_rate or 1.0)


def refactored_mean(weights: Weights, updates: Sequence[Update], rate: float = 1.0) -> Weights:
    head = head_of(weights)
    moved = mean_update([replace(update, change=head_of(update.change)) for update in updates], head)
    result = {name: value + rate * moved[name] for name, value in head.items()}
    for layer in layers(weights):
        result |= as_weights(
            layer, truncate(mean_product(weights, updates, layer, rate), adapter(weights, layer).right)
        )
    return result
