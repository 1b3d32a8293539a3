"""The fast path: forward passes over packed rows, for the model families that Silotune knows.

Each uses the modules of the transformers model, and is checked against that model's own forward pass on loading.
"""

from typing import Any, Protocol

import torch

from silotune.training.packing import MicroBatch
from silotune.training.stacks.bert import ENCODERS, BertStack
from silotune.training.stacks.deberta import DebertaStack
from silotune.training.stacks.general import GeneralStack


class Stack(Protocol):
    depth: int

    def embed(self, batch: MicroBatch) -> torch.Tensor:
        """[tokens, hidden]."""

    def block(self, index: int, hidden: torch.Tensor, batch: MicroBatch, pool: bool) -> torch.Tensor:
        """One layer. With `pool`, only the one position of each row that the classifier reads is computed."""

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last layer's output to the input of the final linear layer."""


def stack_for(model: Any, mean_pooling: bool, fills_masks: bool, per_token: bool = False) -> Stack | None:
    if model.config.model_type in ENCODERS:
        return BertStack(model, mean_pooling, fills_masks, per_token)
    if DebertaStack.suits(model.config):
        return DebertaStack(model, fills_masks, per_token)
    return GeneralStack(model, fills_masks or per_token) if GeneralStack.suits(model.config) else None
