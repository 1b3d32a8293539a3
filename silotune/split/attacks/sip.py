"""SIP: a one-layer GRU, trained on public text, that reads tokens from hidden states."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from silotune.split.attacks.knowledge import Knowledge

_HIDDEN, _STEPS, _ROWS, _LENGTH, _RIVALS = 128, 80, 8, 32, 1024
_PRIOR_WEIGHTS = (0.0, 0.002, 0.005, 0.01, 0.02, 0.04)


class Inverter(nn.Module):
    """Its output layer is the table of where each token lands, so it also knows tokens that its text lacked.

    With `mixed`, it trains on messages as the defence makes them, to name the private source's tokens, and it sees
    how each message differs from the others of its row. Otherwise it trains on single texts, with any noise.
    """

    def __init__(self, knowledge: Knowledge, mixed: bool) -> None:
        super().__init__()
        self._knowledge, self._mixed, width = knowledge, mixed, knowledge.layers.width
        self.gru = nn.GRU(width, _HIDDEN, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * _HIDDEN, width, bias=False)
        self.contrast, self.sharpness = nn.Parameter(torch.zeros(())), nn.Parameter(torch.tensor(3.5))
        nn.init.zeros_(self.out.weight)
        self._prior_weight = 0.0
        self._fit()
        self.requires_grad_(False)

    @torch.no_grad()
    def read(self, hidden: torch.Tensor) -> torch.Tensor:
        """From one row's [messages, positions, width] to [messages, positions] tokens."""
        return self.read_even(self._knowledge.even(hidden))

    @torch.no_grad()
    def read_even(self, even: torch.Tensor) -> torch.Tensor:
        scores = self._knowledge.likeness(self(even[None])[0])
        scores[:, 1:].add_(self._knowledge.prior, alpha=self._prior_weight)
        return scores.argmax(-1)

    def forward(self, even: torch.Tensor) -> torch.Tensor:
        """[rows, messages, positions, width], to unit vectors of the same shape."""
        if self._mixed:
            even = even + self.contrast * (even - even.mean(1, keepdim=True))
        units = normalize(even, dim=-1)
        if units.shape[2] == 1:
            return units
        later = units[:, :, 1:].flatten(0, 1)
        later = later + 0.1 * self.out(self.gru(later * later.shape[-1] ** 0.5)[0])
        return torch.cat([units[:, :, :1], normalize(later, dim=-1).unflatten(0, units.shape[:2])], dim=2)

    def _fit(self) -> None:
        knowledge = self._knowledge
        ids = knowledge.guard.passages(_ROWS, _LENGTH)
        held = self._traffic(ids), ids
        untrained = (*self._tune_prior(*held), copy.deepcopy(self.state_dict()))
        adam = torch.optim.Adam([*self.gru.parameters(), self.out.weight], lr=3e-3, fused=True)
        adam.add_param_group({"params": [self.contrast, self.sharpness], "lr": 0.05})
        for _ in range(_STEPS):
            ids = knowledge.passages(_ROWS, _LENGTH)
            wanted = ids[:, 1:].flatten()
            rivals, places = torch.cat([wanted, torch.randint(knowledge.size, (_RIVALS,))]).unique(return_inverse=True)
            logits = self(self._traffic(ids))[:, :, 1:] @ knowledge.directions[rivals].T * self.sharpness.exp()
            targets = places[: len(wanted)].view(_ROWS, 1, -1).expand(logits.shape[:3])
            losses = cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none").view(targets.shape)
            # The attack needs only one of a row's messages to give the text away.
            losses.mean(2).amin(1).mean().backward()
            adam.step()
            adam.zero_grad()
        trained = (*self._tune_prior(*held), self.state_dict())
        _, self._prior_weight, state = max(trained, untrained, key=lambda result: result[0])
        self.load_state_dict(state)

    @torch.no_grad()
    def _traffic(self, ids: torch.Tensor) -> torch.Tensor:
        knowledge, guard = self._knowledge, self._knowledge.guard
        hidden = guard.noised(knowledge.front(ids))
        if self._mixed:
            return knowledge.even(guard.messages(hidden, guard.supports(ids), guard.mixture(len(ids)), knowledge.front))
        return knowledge.even(hidden[:, None])

    @torch.no_grad()
    def _tune_prior(self, even: torch.Tensor, ids: torch.Tensor) -> tuple[float, float]:
        """The best accuracy on held-out public text, and the weight of word frequency that gives it."""
        scores, prior = self._knowledge.likeness(self(even))[:, :, 1:], self._knowledge.prior

        def accuracy(weight: float) -> float:
            return float(
                (scores.add(prior, alpha=weight).argmax(-1) == ids[:, None, 1:]).float().mean(2).amax(1).mean()
            )

        return max(((accuracy(weight), weight) for weight in _PRIOR_WEIGHTS), key=lambda pair: pair[0])
