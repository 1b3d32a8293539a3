"""The rows of a language model's output layer that score the label words."""

from collections.abc import Sequence

import torch
from torch.nn.functional import linear


class WordRows(torch.nn.Module):
    """Takes the output layer's place, so that no pass scores the rest of the vocabulary. It is never trained: the head
    is a change to these rows."""

    weight: torch.Tensor
    bias: torch.Tensor

    def __init__(self, output: torch.nn.Linear, words: Sequence[int], cap: float | None) -> None:
        """`cap` is the bound within which some models, such as Gemma 2, softly hold their logits."""
        super().__init__()
        rows = list(words)
        weight = output.weight[rows]
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weight.new_zeros(len(rows)) if output.bias is None else output.bias[rows])
        self._cap = cap

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """In the features' own type, and on their device."""
        return linear(features, self.weight.to(features), self.bias.to(features))

    def capped(self, scores: torch.Tensor) -> torch.Tensor:
        return self._cap * (scores / self._cap).tanh() if self._cap else scores

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """The derivative of `capped`, where it gave these logits."""
        return 1 - (logits / self._cap).square() if self._cap else 1.0
