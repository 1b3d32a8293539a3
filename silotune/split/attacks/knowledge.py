"""What a server can work out from the public first layers: where each token lands, and how far context moves it."""

from functools import cached_property

import torch
from torch.nn.functional import normalize

from silotune.privacy.stream import SecureStream
from silotune.schema.split import SplitJob
from silotune.split.guard import Guard, public_tokens
from silotune.split.layers import Layers, trunk_of
from silotune.training.hub import load_tokenizer

_SAMPLED_TOKENS = 6144


class Knowledge:
    """`even` maps hidden states to coordinates in which context and noise are small and the same in all directions.

    The map is affine, and a mixture's weights sum to 1, so mixing and `even` commute.
    """

    @torch.no_grad()
    def __init__(self, job: SplitJob, longest: int) -> None:
        self.job, self.tokenizer, self.trunk = job, load_tokenizer(job.model), trunk_of(job.model, job.cut)
        self.depth = self.trunk.stop + job.cut.back
        whole = job.traits.generates or bool(job.defence.activation_noise)
        held = range(self.depth if whole else job.cut.front)
        self.layers = Layers(job.model, held, job.compute, ends=True, vocabulary=whole)
        self.public = public_tokens(job.data.public, self.tokenizer)
        # An attacker keeps no secrets, and a fixed key makes its figures repeatable.
        stream = SecureStream(bytes(32))
        self.guard = Guard(job.defence, self.public, self.tokenizer, self.layers.positions, self.front, stream)
        self.size = min(len(self.tokenizer), len(self.layers.embeddings))
        self.longest = max(longest, min(32, self.layers.positions))

        order = torch.randperm(self.size)
        pairs = torch.cat([self.front(ids) for ids in torch.stack([torch.arange(self.size), order], 1).split(512)])
        first, later = pairs[:, 0], pairs[order.argsort(), 1]
        ids = self.passages(max(16, _SAMPLED_TOKENS // self.longest), self.longest)
        hidden = torch.cat([self.front(part) for part in ids.split(8)])
        moved = hidden - later[ids]
        first_mean, later_mean, drift = first.mean(0), later.mean(0), moved.mean(0)
        self.centres = torch.cat([first_mean[None], later_mean + drift[1:]])
        # The noise is the same in every direction, which a sample of this size would not show.
        noise = (self.guard.noised(hidden) - hidden).square().mean((0, 2))
        self._first_map = _whitening(first[order[:_SAMPLED_TOKENS]] - first_mean, float(noise[0]))
        self._later_map = _whitening((moved - drift)[:, 1:].flatten(0, 1), float(noise[1:].mean()))
        self._spread_map = _whitening((hidden - self.centres)[:, 1:].flatten(0, 1), float(noise[1:].mean()))
        self._first = normalize((first - first_mean) @ self._first_map, dim=1).to(self.layers.dtype)
        self.table = (later - later_mean) @ self._later_map
        """[vocabulary, width]: each token at a later position, in even coordinates."""
        self.directions = normalize(self.table, dim=1)
        self._quick = self.directions.to(self.layers.dtype)

    def front(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers.run(range(self.job.cut.front), self.layers.embed(ids)).float().cpu()

    def passages(self, rows: int, length: int) -> torch.Tensor:
        """Public text with a random token here and there, since it holds only a part of the vocabulary."""
        ids = self.guard.passages(rows, length)
        return ids.where(torch.rand(ids.shape) > 0.15, torch.randint(self.size, ids.shape))

    def even(self, hidden: torch.Tensor) -> torch.Tensor:
        """[..., positions, width]."""
        centred = hidden - self.centres[: hidden.shape[-2]]
        even = _times(centred, self._later_map)
        even[..., 0, :] = _times(centred[..., 0, :], self._first_map)
        return even

    def weight_sums(self, messages: torch.Tensor) -> torch.Tensor:
        """An estimate of what each message's weights sum to: how much it holds of the mean that all texts share."""
        both = torch.cat([self.centres[None, : messages.shape[1]], messages])
        white = torch.cat([both[:, 0] @ self._first_map, _times(both[:, 1:], self._spread_map).flatten(1)], dim=1)
        return white[1:] @ white[0] / white[0].square().sum()

    def likeness(self, units: torch.Tensor) -> torch.Tensor:
        """The cosine of each unit vector of [..., positions, width] with every token at that position."""
        scores = _times(units.to(self._quick.dtype), self._quick.T).float()
        scores[..., 0, :] = _times(units[..., 0, :].to(self._first.dtype), self._first.T)
        return scores

    def vectors(self, ids: torch.Tensor) -> torch.Tensor:
        """The directions of [positions, ...] tokens."""
        return torch.cat([self._first[ids[:1]].float(), self.directions[ids[1:]]])

    def agreement(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """For each position, the cosine between what these tokens would give and what was seen."""
        return torch.cosine_similarity(self.even(self.front(ids)), self.even(hidden), dim=-1)

    @cached_property
    def half_squares(self) -> torch.Tensor:
        return self.table.square().sum(1) / 2

    @cached_property
    def prior(self) -> torch.Tensor:
        """The logarithm of each token's count in the public text."""
        return (torch.bincount(self.public, minlength=self.size)[: self.size] + 0.3).log()


def _whitening(samples: torch.Tensor, noise: float) -> torch.Tensor:
    values, vectors = torch.linalg.eigh((samples.T @ samples).double() / len(samples))
    return (vectors / (values + noise + 0.2 * values.median() + 1e-5 * values.mean() + 1e-12).sqrt()).float()


def _times(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Given a strided batch, a product would copy the matrix for each of its entries."""
    return rows.contiguous() @ matrix
