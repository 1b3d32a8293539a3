"""SIP with nothing added: a one-layer GRU and a linear layer, trained from scratch on public text."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from silotune.split.attacks.knowledge import Knowledge

_HIDDEN, _TOKENS, _LENGTH, _ROWS, _EPOCHS, _LEAST_STEPS = 256, 65536, 32, 16, 3, 100


class PlainInverter(nn.Module):
    """The weaker attacker that published figures are compared with. Unlike `Inverter`, it has no table of where each
    token lands, so it can name only tokens that its text holds, and it knows nothing of the defence."""

    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__()
        passages = knowledge.public[: len(knowledge.public) // _LENGTH * _LENGTH].view(-1, _LENGTH)
        ids = passages[torch.randperm(len(passages))[: _TOKENS // _LENGTH]]
        hidden = torch.cat([knowledge.front(part) for part in ids.split(_ROWS)])
        # The first position is many times larger than the rest, so it is standardised by itself.
        self._means = torch.stack([hidden[:, 0].mean(0), hidden[:, 1:].mean((0, 1))])
        self._spreads = torch.stack([hidden[:, 0].std(0), hidden[:, 1:].std((0, 1))]) + 1e-6
        self._tokens, targets = ids.unique(return_inverse=True)
        self._halved = knowledge.layers.dtype == torch.bfloat16
        self.gru = nn.GRU(knowledge.layers.width, _HIDDEN, batch_first=True)
        self.out = nn.Linear(_HIDDEN, len(self._tokens))
        self._fit(hidden, targets)
        self.requires_grad_(False)

    def read(self, hidden: torch.Tensor) -> torch.Tensor:
        """From [texts, positions, width] to [texts, positions] tokens."""
        return self._tokens[self(hidden).argmax(-1)]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        kind = torch.arange(hidden.shape[1]).clamp(max=1)
        states = self.gru((hidden - self._means[kind]) / self._spreads[kind])[0]
        with torch.autocast("cpu", torch.bfloat16, enabled=self._halved):
            return self.out(states)

    def _fit(self, hidden: torch.Tensor, targets: torch.Tensor) -> None:
        batches: list[torch.Tensor] = []
        while len(batches) < max(_LEAST_STEPS, _EPOCHS * len(hidden) / _ROWS):
            batches += torch.randperm(len(hidden)).split(_ROWS)
        adam = torch.optim.Adam(self.parameters(), 4e-3, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.1, len(batches))
        for batch in batches:
            cross_entropy(self(hidden[batch]).flatten(0, 1), targets[batch].flatten()).backward()
            adam.step()
            adam.zero_grad()
            schedule.step()
