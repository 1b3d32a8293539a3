"""Strategies under which the sites train only B. With one A for all, the mean of the Bs is the mean of the products."""

from collections.abc import Sequence

from silotune.protocol.update import Update
from silotune.strategies.adapters import adapter, as_weights, layers
from silotune.strategies.domain_dp import DomainDPFedAvg
from silotune.strategies.lowrank import singular_form
from silotune.training.architecture import Weights


class FFALoRA(DomainDPFedAvg):
    """FFA-LoRA (Sun et al., arXiv 2403.12313): A stays as it was drawn, and does not travel."""

    name = "ffa-lora"


class FedSVD(DomainDPFedAvg):
    """FedSVD (Lee et al., arXiv 2505.12805): after each round the server sets `B = U S` and `A = V^T`."""

    name = "fedsvd"

    def combine(self, server_round: int, weights: Weights, updates: Sequence[Update]) -> Weights | None:
        result = self._averaged(weights, updates)
        for layer in list(layers(result)):
            result |= as_weights(layer, singular_form(adapter(result, layer)))
        return result
